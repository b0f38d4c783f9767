"""Reads an audit trail, and checks it with nothing but its two files and the public key."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from orchestrator.errors import ConfigError
from orchestrator.records import chain
from orchestrator.records.audit import Event, has_writer

_EVENT_SHAPE = {"seq": int, "time": str, "kind": str, "source": str, "data": dict}
_HEAD_READS = 3  # a live writer may be replacing the head just as it is read


@dataclass(frozen=True)
class Finding:
    state: Literal["complete", "running", "crashed", "tampered"]
    detail: str
    events: int = 0
    """How many events the host's signature vouches for."""
    run: str | None = None
    hash: str | None = None


def verify(
    folder: Path, *keys: Ed25519PublicKey, run: str | None = None, last_hash: str | None = None
) -> Finding:
    """Check the trail in `folder`. `run` and `last_hash` are what the run store says, if known."""
    live = has_writer(folder)  # asked first: a writer that has gone cannot come back
    heads = (signed_head(folder, *keys) for _ in range(_HEAD_READS if live else 1))
    head = next(filter(None, heads), None)
    if head is None:
        return Finding("tampered", "The head is missing, was changed, or is signed by another key.")
    if run not in (None, head.run):
        return Finding("tampered", f"This is the trail of another run, {head.run}.")
    if last_hash is not None and (last_hash, True) != (head.hash, head.sealed):
        return Finding("tampered", "The run store saw this trail end later. It was rolled back.")
    return judge(head, _lines(folder), live=live)


def judge(head: chain.Head, lines: Iterable[bytes], *, live: bool = False) -> Finding:
    """Whether `lines` are what the writer of `head` can have left. Pure."""
    rest, last = iter(lines), chain.START
    for number in range(1, head.events + 1):
        line = next(rest, None)
        if line is None:
            return _tampered(f"The trail stops after {number - 1} of {head.events} signed events.")
        event = _parse(line)
        if event is None:
            return _tampered(f"Line {number} is not an event.")
        if event["seq"] != number:
            return _tampered(f"Line {number} holds event {event['seq']}: lines were moved or lost.")
        if event.get("prev") != last:
            return _tampered(f"Line {number} does not follow the one before: one was changed.")
        last = chain.digest(line)
    if last != head.hash:
        return _tampered("The last event is not the one that was signed: events were changed.")
    if live and not head.sealed:
        return Finding("running", "The run is still writing.", head.events, head.run, last)

    count, extra, torn = head.events, next(rest, None), ""
    if extra is not None and head.pending is not None:
        if chain.digest(extra) == head.pending:
            count, last, extra = count + 1, head.pending, next(rest, None)
        elif _may_be_torn(extra, head.pending):
            extra, torn = next(rest, None), " Its half-written last line is not vouched for."
    if extra is not None:
        return _tampered(f"Lines were added after the {count} events that were signed.")
    if head.sealed:
        return Finding("complete", "The run ended and sealed it.", count, head.run, last)
    detail = f"The host stopped before the run ended. Nothing that it signed is missing.{torn}"
    return Finding("crashed", detail, count, head.run, last)


def signed_head(folder: Path, *keys: Ed25519PublicKey) -> chain.Head | None:
    return next(filter(None, (_read_head(folder, key) for key in keys)), None)


def read_events(folder: Path, *kinds: str) -> Iterator[Event]:
    """The lines that are shaped like events. Whether they are true is for `verify` to say.

    Given the starts of some `kinds`, it does not parse a line that names none of them.
    """
    wanted = re.compile("|".join(re.escape(f'"kind":"{kind}') for kind in kinds).encode())
    return filter(None, map(_parse, filter(wanted.search, _lines(folder))))


def _may_be_torn(line: bytes, pending: str) -> bool:
    """The only part of a line that reads as an event, and so is shown, is all but its newline."""
    if line.endswith(b"\n"):
        return False
    return _parse(line) is None or chain.digest(line + b"\n") == pending


def _tampered(detail: str) -> Finding:
    return Finding("tampered", detail)


def _parse(line: bytes) -> Event | None:
    try:
        event: Event = json.loads(line)
        shaped = all(isinstance(event[name], kind) for name, kind in _EVENT_SHAPE.items())
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return event if shaped else None


def _read_head(folder: Path, key: Ed25519PublicKey) -> chain.Head | None:
    with _open(folder / chain.HEAD_FILE) as file:
        signed = file.read(chain.HEAD_BYTES + 1)
    try:
        return chain.Head.from_signed(signed, key)
    except NotImplementedError as version:
        raise ConfigError(
            f"The audit trail in {folder} has format {version}, from a newer release. "
            "Upgrade sandbox-orchestrator."
        ) from None


def _lines(folder: Path) -> Iterator[bytes]:
    with _open(folder / chain.TRAIL_FILE) as file:
        while line := file.readline(chain.MAX_LINE_BYTES):
            yield line


def _open(file: Path) -> io.BufferedIOBase:
    """A file that was removed reads as one that was emptied."""
    try:
        return file.open("rb")
    except FileNotFoundError:
        return io.BytesIO()
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
