"""Keeps untrusted words from acting on GitHub, on GitLab or on git, while they read as before.

Whatever would act is broken by a zero-width space. A description also holds the words as code.
That alone would not do: GitLab looks for closing keywords in the raw text, code blocks included,
and a squash merge copies the raw text into a commit message, where a fence means nothing.
"""

import json
import re
from collections.abc import Sequence

from orchestrator.text import one_line, printable

BREAK = "\u200b"
START = "<!-- sandbox-orchestrator: each push replaces what follows -->"
END = "<!-- sandbox-orchestrator: end -->"
MAX_FACT_BYTES = 2000

# The break goes after each match.
_ACTIVE = [
    re.compile(pattern, re.ASCII | re.IGNORECASE | re.MULTILINE)
    for pattern in (
        r"(?<![a-z0-9])@(?=[^\s\u200b])",  # a mention, but not an e-mail address
        r"@(?=\d+[dhms])",  # time spent, on GitLab
        r"[#!&](?=\d)",  # an issue, a merge request, an epic
        r"(?<![a-z0-9])g[hl]-(?=\d)",
        r"\[(?=(?:issue|work_item|epic|vulnerability):)",
        # Every link, for there are many ways to spell the address of an issue.
        r"https?(?=:)|\bwww(?=\.)",
        r"/(?:issues|pull|discussions|merge_requests|work_items|epics)/(?=\d)",
        r"&(?=#?\w+;)",  # an entity, which could spell any of these
        # A key of Jira's looks like UTF-8, so it is broken only where it would be closed.
        r"(?:clos|fix|resolv|implement)[a-z]{0,3}(?=:?\s+(?:issues?\s+)?[a-z]\w+-\d)",
        r"\[(?=skip[\s_-]|no[\s_-]+ci\]|[\w-]{1,20}[\s_-]+skip\])|\*(?=NO_CI\*)",
        # These trailers anywhere, since a squash merge may wrap the lines anew.
        r"(?:-by|-checks|on-behalf-of|sandbox-run)(?=[ \t]*:)",
        r"^[ \t]*(?:\w++-[\w-]++|changelog|breaking change|cc)(?=[ \t]*:)",
        # Orders to `git rebase --autosquash`, and the marks of a draft.
        r"^[ \t]*(?:fixup|squash|amend)(?=!)",
        r"^[ \t]*(?:draft|wip)(?=:|[ \t]+-|[ \t]*$)|[\[(](?=(?:draft|wip)[\])])",
        # To `git am`: a patch, a cut, the next mail, or a header that replaces the author.
        r"^[ \t]*(?:-(?=--)|diff(?= -)|(?:index|from|subject|date)(?=:)|\[(?=PATCH))",
        r"^from(?= .*\d:\d\d:\d\d)",
        r"(?:>(?=[8%])|[8%](?=<))(?=.[ \t]*-)|-[ \t]*(?:>(?=[8%])|[8%](?=<))",
        r"^[ \t]*/(?=[\w-]+(?!\S))|:(?=:include\{)",  # a quick action, an include
    )
]
# What could end our fence, one that a note left open, or our part of the description.
_STRUCTURE = re.compile(r"`(?=`)|~(?=~~)|<(?=!--)")
_LONG_LINE = re.compile(r"(?=.{101})(.{1,100}) ")  # a code block does not wrap


def defused(text: str) -> str:
    """Fit for a commit message or a title. Call it last: joining or trimming lines can undo it."""
    text = printable(text.replace("\r\n", "\n"))
    for pattern in _ACTIVE:
        text = pattern.sub(rf"\g<0>{BREAK}", text)
    return text


def description(
    note: str, summary: str, facts: Sequence[tuple[str, str]], receipt: str, limit: int
) -> str:
    """Our part of a description, in `limit` bytes. Only `note` and the labels are trusted.

    Room goes first to the facts, then to the note, the summary and the receipt.
    """
    room = limit - _size(START + END) - 2

    def take(block: str) -> str:
        nonlocal room
        if _size(block) > room:
            return ""
        room -= _size(block)
        return block

    listed = "".join(take(f"- **{label}:** {_span(value)}\n") for label, value in facts)
    listed += take("\n") if listed else ""
    if note := note.replace(START, "").replace(END, "").strip("\n"):
        note = take(f"{_cut(note, room - 2)}\n\n")
    if summary := summary[:limit].replace("\r\n", "\n").strip():
        frame = "The agent's own summary:\n\n```text\n{}\n```\n\n"
        wrapped = _as_code(_LONG_LINE.sub("\\1\n", summary))
        summary = take(frame.format(_cut(wrapped, room - len(frame))))
    if receipt:
        frame = "<details><summary>Receipt</summary>\n\n```json\n{}\n```\n\n</details>\n\n"
        receipt = take(frame.format(_as_json(receipt)))
    return f"{START}\n\n{note}{listed}{summary}{receipt}{END}"


def around_ours(existing: str) -> tuple[str, str]:
    """What people wrote before and after our part. With no such part, ours goes last."""
    rest, end, after = existing.rpartition(END)
    before, start, _ = rest.rpartition(START)
    if start and end:
        return before, after
    return (f"{existing}\n\n" if existing else ""), ""


def _as_code(text: str) -> str:
    return _STRUCTURE.sub(rf"\g<0>{BREAK}", defused(text))


def _span(value: str) -> str:
    code = _cut(_as_code(one_line(value, MAX_FACT_BYTES)), MAX_FACT_BYTES)
    return f"`` {code} ``" if "`" in code else f"`{code or ' '}`"


def _as_json(receipt: str) -> str:
    """The same JSON value, so that its signature holds: an escape stands in for each break."""
    plain = re.sub(r"[^ -~]", lambda found: json.dumps(found[0])[1:-1], receipt.strip())
    plain = plain.replace("<", r"\u003c")  # or the 8 that ends an escape could start an 8<
    return re.sub(f"(.){BREAK}", lambda found: f"\\u{ord(found[1]):04x}", _as_code(plain))


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _cut(text: str, size: int) -> str:
    data = text.encode(errors="replace")
    if len(data) <= size:
        return data.decode()
    return data[: max(size - _size("…"), 0)].decode(errors="ignore") + "…"
