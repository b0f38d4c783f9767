"""Reads a trail's two files, which anyone may have edited, and has `guard.trail` judge them."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from orchestrator.errors import ConfigError
from orchestrator.guard import trail
from orchestrator.guard.verdict import Denied, Verdict
from orchestrator.records.audit import has_writer
from orchestrator.records.keys import is_genuine, known_keys

_HEAD_READS = 3  # a live writer may be replacing the head just as it is read


def verify(
    folder: Path, *keys: Ed25519PublicKey, run: str | None = None, last_hash: str | None = None
) -> tuple[Verdict, trail.Head | None]:
    """As `trail.judge`, for the trail in `folder`. With no `keys`, this host's are tried."""
    keys = keys or known_keys()
    live = has_writer(folder)  # asked first: a writer that has gone cannot come back
    heads = (signed_head(folder, *keys) for _ in range(_HEAD_READS if live else 1))
    head = next(filter(None, heads), None)
    return trail.judge(head, _lines(folder), live=live, run=run, last_hash=last_hash)


def signed_head(folder: Path, *keys: Ed25519PublicKey) -> trail.Head | None:
    try:
        with _open(folder / trail.HEAD_FILE) as file:
            return trail.Head.read(file.read(trail.HEAD_BYTES + 1), partial(is_genuine, keys))
    except Denied as why:
        raise ConfigError(
            f"The audit trail in {folder} {why}. Upgrade sandbox-orchestrator."
        ) from None


def read_events(folder: Path, *kinds: str) -> Iterator[trail.Event]:
    """The lines that are shaped like events. Whether they are true is for `verify` to say.

    Given the starts of some `kinds`, it does not parse a line that names none of them.
    """
    wanted = re.compile("|".join(re.escape(f'"kind":"{kind}') for kind in kinds).encode())
    return filter(None, map(trail.parse, filter(wanted.search, _lines(folder))))


def has_trail(folder: Path) -> bool:
    return (folder / trail.TRAIL_FILE).exists() or (folder / trail.HEAD_FILE).exists()


def _lines(folder: Path) -> Iterator[bytes]:
    with _open(folder / trail.TRAIL_FILE) as file:
        while line := file.readline(trail.MAX_LINE_BYTES):
            yield line


def _open(file: Path) -> io.BufferedIOBase:
    """A file that was removed reads as one that was emptied."""
    try:
        return file.open("rb")
    except FileNotFoundError:
        return io.BytesIO()
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
