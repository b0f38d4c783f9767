"""The audit trail's format, version 1, and whether a trail is what the host wrote.

Each line holds the hash of the line before it, so the last line's hash stands for them all.
The head signs that hash. It is kept apart and overwritten at every event: were signatures kept
with the events, every prefix of a trail would be a valid trail, and a cut could not be seen.

An event's `prev` is the SHA-256 of the line before, newline included, or 64 zeros in the first.
The head has two lines. The first is JSON with the fields of `Head`. The second is the Ed25519
signature, in hex, of `_PURPOSE` followed by the first line and its newline.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from orchestrator.guard.verdict import Denied, Verdict

VERSION = 1
TRAIL_FILE, HEAD_FILE = "audit.jsonl", "audit.head"
START = "0" * 64  # what the first event has for a previous hash
MAX_LINE_BYTES = 4 * 2**20
HEAD_BYTES = 512  # always the same, and one disk sector, so that one write replaces it whole

_PURPOSE = b"sandbox-orchestrator audit head\n"  # a signature made here means nothing elsewhere
_EVENT_SHAPE = {"seq": int, "time": str, "kind": str, "source": str, "data": dict}

Event = dict[str, Any]


def encode(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def digest(line: bytes) -> str:
    """The hash of a line as it is stored, newline included."""
    return hashlib.sha256(line).hexdigest()


def parse(line: bytes) -> Event | None:
    """The event, if the line is shaped like one. Whether it is true is for `judge` to say."""
    try:
        event: Event = json.loads(line)
        shaped = all(isinstance(event[name], kind) for name, kind in _EVENT_SHAPE.items())
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return event if shaped else None


@dataclass(frozen=True)
class Head:
    """What the host vouches for."""

    run: str
    events: int = 0
    hash: str = START
    pending: str | None = None
    """The hash of a line that is being written, which a crash may leave absent, torn or whole."""
    sealed: bool = False
    v: int = VERSION

    def signed(self, sign: Callable[[bytes], bytes]) -> bytes:
        """Two lines: this head as JSON, then its signature in hex, padded with spaces."""
        statement = encode(vars(self))
        signature = sign(_PURPOSE + statement).hex().encode()
        return (statement + signature).ljust(HEAD_BYTES - 1) + b"\n"

    @classmethod
    def read(cls, data: bytes, is_genuine: Callable[[bytes, bytes], bool]) -> Self | None:
        """The head, if `is_genuine(signature, message)`. Nothing unsigned is parsed."""
        statement, newline, in_hex = data.partition(b"\n")
        try:
            signature = bytes.fromhex(in_hex.decode())
        except ValueError:
            return None
        if not is_genuine(signature, _PURPOSE + statement + newline):
            return None
        fields = json.loads(statement)
        if fields["v"] != VERSION:
            raise Denied(f"has format {fields['v']}, from a newer release", by="version")
        return cls(**fields)


def judge(
    head: Head | None,
    lines: Iterable[bytes],
    *,
    live: bool = False,
    run: str | None = None,
    last_hash: str | None = None,
) -> tuple[Verdict, Head | None]:
    """Whether `lines` are what the writer of `head` can have left and, if so, where they end.

    The verdict is by "complete", "running", "crashed" or "tampered". `live` says that the writer
    still is. `run` and `last_hash` are what the run store remembers, if it was asked.
    """
    try:
        if head is None:
            raise Denied("The head is missing, was changed, or is signed by another key.")
        if run not in (None, head.run):
            raise Denied(f"This is the trail of another run, {head.run}.")
        if last_hash is not None and (last_hash, True) != (head.hash, head.sealed):
            raise Denied("The run store saw this trail end later. It was rolled back.")
        rest = iter(lines)
        _follow_chain(head, rest)
        if live and not head.sealed:
            return Verdict("allow", "The run is still writing.", "running"), head
        return _judge_end(head, rest)
    except Denied as denial:
        return replace(denial.verdict, by="tampered"), None


def _follow_chain(head: Head, lines: Iterator[bytes]) -> None:
    """Take the lines that `head` counts. They must lead from the start to its hash."""
    last = START
    for number in range(1, head.events + 1):
        if (line := next(lines, None)) is None:
            raise Denied(f"The trail stops after {number - 1} of {head.events} signed events.")
        if (event := parse(line)) is None:
            raise Denied(f"Line {number} is not an event.")
        if event["seq"] != number:
            raise Denied(f"Line {number} holds event {event['seq']}: lines were moved or lost.")
        if event.get("prev") != last:
            raise Denied(f"Line {number} does not follow the one before: one was changed.")
        last = digest(line)
    if last != head.hash:
        raise Denied("The last event is not the one that was signed: events were changed.")


def _judge_end(head: Head, rest: Iterator[bytes]) -> tuple[Verdict, Head]:
    """Only the line that `head` announced may follow those that it counts."""
    extra, torn = next(rest, None), ""
    if extra is not None and (pending := head.pending) is not None:
        if digest(extra) == pending:
            head, extra = replace(head, events=head.events + 1, hash=pending), next(rest, None)
        elif _may_be_torn(extra, pending):
            extra, torn = next(rest, None), " Its half-written last line is not vouched for."
    if extra is not None:
        raise Denied(f"Lines were added after the {head.events} events that were signed.")
    if head.sealed:
        return Verdict("allow", "The run ended and sealed it.", "complete"), head
    reason = f"The host stopped before the run ended. Nothing that it signed is missing.{torn}"
    return Verdict("allow", reason, "crashed"), head


def _may_be_torn(line: bytes, pending: str) -> bool:
    """The only part of a line that reads as an event, and so is shown, is all but its newline."""
    if line.endswith(b"\n"):
        return False
    return parse(line) is None or digest(line + b"\n") == pending
