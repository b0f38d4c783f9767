"""Replaces secrets in text. Every match is found in the original, so overlaps leave nothing behind.

Patterns run on RE2, which does not backtrack: the agent chooses the text that they are run on.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Self
from urllib.parse import quote

import re2

from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import nearest, tidy
from orchestrator.errors import ConfigError

MARK = "[redacted]"
MIN_SECRET = 4  # a shorter value is found in ordinary words, and its gaps would spell it out
MAX_MATCHES = 100_000  # in one text; with more it goes whole, which bounds time and memory
_LONGEST_MATCH = 16_384  # how far past a cut a pattern's match is followed: an RSA key is 3,300
VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")


class Redactor:
    """The configured secrets and patterns. Raises ConfigError if a secret cannot be read."""

    def __init__(self, settings: PolicySettings, environ: Mapping[str, str] | None = None) -> None:
        """`environ` is the host's variables, in which those of `redact.env` are looked up."""
        wanted = settings.redact
        secrets = [_variable(written, environ or {}) for written in wanted.env]
        secrets += [value.get_secret_value() for value in wanted.values]
        if any(len(secret.strip()) < MIN_SECRET for secret in secrets):
            raise ConfigError(
                f"policy.redact has a value that is shorter than {MIN_SECRET} characters. "
                "Take it off the list."
            )
        self._spellings = frozenset[str]().union(*map(_spellings, [*secrets, *map(tidy, secrets)]))
        self._patterns = [re2.compile(each.encode()) for each in wanted.expressions]

    @property
    def active(self) -> bool:
        return bool(self._spellings or self._patterns)

    @property
    def spellings(self) -> frozenset[str]:
        """Each way in which a known value may be written. Patterns are not among them."""
        return self._spellings

    def including(self, secret: str) -> Self:
        """A redactor that also knows `secret`."""
        wider = copy.copy(self)
        wider._spellings |= _spellings(secret)
        return wider

    def redact(self, value: Any) -> Any:
        """A JSON value of the same shape, without the secrets."""
        if isinstance(value, str):
            return self.excerpt(value, len(value))
        if isinstance(value, dict):
            return {self.redact(key): self.redact(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(item) for item in value]
        return MARK if type(value) is int and str(value) in self._spellings else value

    def excerpt(self, text: str, length: int) -> str:
        """The first `length` characters, redacted. A secret that the cut would split goes whole."""
        window = text[: length + max(_LONGEST_MATCH, *map(len, self._spellings), 0)]
        if not (self._patterns or any(map(window.__contains__, self._spellings))):
            return text[:length]
        spans = sorted(islice(self._spans(window), MAX_MATCHES + 1))
        if len(spans) > MAX_MATCHES:
            return MARK
        pieces, done = [], 0
        for start, end in spans:
            if start >= length:
                break
            if start >= done:
                pieces += [text[done:start], MARK]
            done = max(done, end)
        return "".join([*pieces, text[done:length]])

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for spelling in self._spellings:
            start = text.find(spelling)
            while start >= 0:
                yield start, start + len(spelling)
                start = text.find(spelling, start + 1)
        if not self._patterns:
            return
        data = text.encode(errors="replace")  # a lone surrogate becomes one "?": offsets hold
        for pattern in self._patterns:
            done = position = 0  # the same place, in bytes and in characters
            for found in pattern.finditer(data):
                first, last = found.span()
                start = position + len(data[done:first].decode(errors="ignore"))
                done, position = last, start + len(data[first:last].decode(errors="ignore"))
                if position > start:
                    yield start, position


def _variable(written: str, environ: Mapping[str, str]) -> str:
    name = VARIABLE.sub(r"\1", written)
    if len((secret := environ.get(name, "")).strip()) < MIN_SECRET:
        near = name not in environ and nearest(name, environ, 0.85)
        raise ConfigError(
            f"policy.redact has the variable {name} that is unset or shorter than {MIN_SECRET} "
            "characters. "
            + (f"Did you mean {near}?" if near else "Set it, or take it off the list.")
        )
    return secret


def _spellings(secret: str) -> frozenset[str]:
    """The secret as it is, and as it appears inside JSON text and URLs."""
    secret = secret.strip()
    if len(secret) < MIN_SECRET:
        return frozenset()
    in_json = (json.dumps(secret, ensure_ascii=escape)[1:-1] for escape in (True, False))
    return frozenset({secret, *in_json, quote(secret, safe="", errors="replace")})
