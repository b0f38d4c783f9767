"""Decides what counts as a secret in a changed file: a token of a known form, or a host's value.

This stops accidents. A sandbox that means to smuggle a value out can encode it.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import re2

KNOWN = "a secret that the host knows"
UNSCANNED = "the search for secrets in it did not finish"
MIN_KNOWN = 12
WINDOW, OVERLAP = 2**20, 2**15  # a secret is no longer than the overlap

# The scanner's rules that count, by how their names begin. Its others guess from nearby words, or
# find what is often public, such as a JWT or a browser's key.
KINDS = {
    "private-key": "a private key",
    "age-secret-key": "a private key",
    "1password-service": "a 1Password token",
    "anthropic": "an Anthropic key",
    "aws": "an AWS key",
    "azure": "an Azure key",
    "databricks": "a Databricks token",
    "digitalocean": "a DigitalOcean token",
    "dockerhub": "a Docker Hub token",
    "github": "a GitHub token",
    "gitlab": "a GitLab token",
    "hashicorp": "a Terraform token",
    "huggingface": "a Hugging Face token",
    "npm": "an npm token",
    "openai": "an OpenAI key",
    "pypi": "a PyPI token",
    "rubygems": "a RubyGems token",
    "sendgrid": "a SendGrid key",
    "slack": "a Slack token",
    "stripe": "a Stripe key",
}
_LONG_WORD = re2.compile(rb"[\w+/-]{20}")
_KEY_MATERIAL = re2.compile(rb"[A-Za-z0-9+/]{40}")
# The scanner knows Anthropic's API keys, but not the tokens of a Claude login.
_ANTHROPIC = re2.compile(rb"sk-ant-[a-z]{3,5}\d\d-[\w-]{80,200}")
_FILLER = re.compile(
    r"placeholder|change.?me|example|dummy|fake|mock|test(ing)?|unused|not.?(a.?)?(real|used|needed)"
    r"|your|here|anthropic|git(hub|lab)|sk-ant|api|key|token|secret|password|0?1234\d*|[\W_]",
    re.IGNORECASE,
)


class Finding(NamedTuple):
    line: int
    kind: str
    value: bytes

    @property
    def identity(self) -> bytes:
        """The same for a key that has been indented, or given other line endings."""
        return b"".join(self.value.split())

    @property
    def reason(self) -> str:
        return f"line {self.line} adds {self.kind}"


class Window(NamedTuple):
    """Part of a file. What starts at `end` or later is left to the next part, which has it all."""

    data: bytes
    end: int
    lines_before: int


def telling(values: Iterable[str]) -> frozenset[bytes]:
    """Without short values and placeholders, which ordinary files hold by chance."""
    return frozenset(
        value.encode(errors="surrogateescape")
        for value in values
        if len(value) >= MIN_KNOWN and len(set(_FILLER.sub("", value))) > 5
    )


def windows(pieces: Iterable[bytes]) -> Iterator[Window]:
    """So that a file of any size is searched in little memory."""
    data, lines = b"", 0
    for piece in pieces:
        data += piece
        while len(data) > WINDOW + OVERLAP:
            yield Window(data[: WINDOW + OVERLAP], WINDOW, lines)
            data, lines = data[WINDOW:], lines + data.count(b"\n", 0, WINDOW)
    yield Window(data, len(data), lines)


def may_hold_a_token(data: bytes) -> bool:
    """If not, the scanner need not be loaded. UTF-16 has a zero beside each letter."""
    return bool(_LONG_WORD.search(data.replace(b"\0", b"")))


def kind_of(rule: str, value: bytes) -> str | None:
    """What one of the scanner's findings is called, if it counts."""
    name = rule.partition(".")[2]
    if name == "private-key" and not _KEY_MATERIAL.search(value):
        return None  # code that reads keys, or a manual, has the first and last lines alone
    return next((kind for start, kind in KINDS.items() if name.startswith(start)), None)


def own_findings(window: Window, known: Collection[bytes]) -> Iterator[Finding]:
    """What the scanner cannot know. Of a known value, only the first place."""
    data, end, lines = window
    for value in sorted(known):
        if 0 <= (start := data.find(value)) < end:
            yield Finding(lines + data.count(b"\n", 0, start) + 1, KNOWN, value)
    done = 0
    for found in _ANTHROPIC.finditer(data):
        start, stop = found.span()
        done, lines = start, lines + data.count(b"\n", done, start)
        if start < end and len(set(token := data[start:stop])) > 20:  # not a row of x's
            yield Finding(lines + 1, KINDS["anthropic"], token)
