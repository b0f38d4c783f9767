"""Writes a run's audit trail. When `record` returns, the event is in the file and signed.

The signed head announces each line before it is written and confirms it after. Wherever the
process dies, the head says exactly which trails are honest. The writer holds a lock on the file,
which the kernel drops with the process: that is how others tell a live run from a crashed one.
"""

from __future__ import annotations

import fcntl
import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.errors import LimitError, SandboxError, Status
from orchestrator.guard import trail
from orchestrator.guard.trail import Event
from orchestrator.principal import Principal
from orchestrator.records.excerpt import ROOM, Excerpt
from orchestrator.records.keys import signing_key

if TYPE_CHECKING:  # a trail can be read without the policy
    from orchestrator.guard.policy.redaction import Redactor

log = logging.getLogger(__name__)

Source = Literal["host", "container"]


class TrailFull(SandboxError, LimitError):
    """The trail has reached `records.audit_size`."""


class AuditTrail:
    """The trail of the run that `folder` is named for. Thread-safe."""

    def __init__(
        self,
        folder: Path,
        principal: Principal,
        *,
        redactor: Redactor,
        max_bytes: int,
        observers: Sequence[Callable[[Event], None]] = (),
    ) -> None:
        self._who = {"user": principal.user, "tenant": principal.tenant}
        self._redactor = redactor
        self._max_bytes = max_bytes
        self._observers = observers
        self._key = signing_key()
        self._lock = threading.RLock()
        self._head = trail.Head(run=folder.name)
        self._size = 0
        self._full = False
        self._refused = 0
        self._lines = open(folder / trail.TRAIL_FILE, "xb", 0, opener=_private)  # noqa: SIM115
        fcntl.flock(self._lines, fcntl.LOCK_EX)
        self._signed = open(folder / trail.HEAD_FILE, "xb", 0, opener=_private)  # noqa: SIM115

    @property
    def redactor(self) -> Redactor:
        """Knows all that has been concealed so far."""
        return self._redactor

    def conceal(self, secret: str) -> None:
        """From now on, this value reaches neither the trail nor its observers."""
        with self._lock:
            self._redactor = self._redactor.including(secret)

    def excerpt(self, value: object, room: int = ROOM) -> Any:
        """`value` as the trail would keep it, for those who store it elsewhere."""
        return Excerpt(value, self._redactor, room).value

    def record(self, kind: str, /, *, source: Source = "host", **data: object) -> None:
        """Write an event, or raise SandboxError: the action must then not go ahead."""
        with self._lock:
            event = self._event(kind, source, data)
            line = trail.encode(event)
            self._full |= self._size + len(line) > self._max_bytes
            try:
                if self._full:
                    raise TrailFull(
                        f"The audit trail has reached its {self._max_bytes:,} bytes, so nothing "
                        "more is allowed. Raise records.audit_size.",
                        Status.LIMIT_REACHED,
                    )
                self._append(line)
            except SandboxError:
                self._refused += 1
                raise
            self._announce(event)

    def seal(self, kind: str, /, **data: object) -> str:
        """Write the last event, even to a full trail, and flush to disk. Returns the last hash."""
        with self._lock:
            event = self._event(kind, "host", {**data, "unrecorded": self._refused})
            try:
                self._append(trail.encode(event), last=True)
            finally:
                self._announce(event)
            return self._head.hash

    def close(self) -> None:
        with self._lock:
            self._signed.close()
            self._lines.close()

    def _event(self, kind: str, source: Source, data: dict[str, object]) -> Event:
        fields = {name: Excerpt(value, self._redactor) for name, value in data.items()}
        # The host's own hashes hide nothing, and a pattern for hex tokens would destroy them.
        hashes = {k: v for k, v in data.items() if k.endswith("sha256") and source == "host"}
        cut = [name for name, field in fields.items() if field.cut]
        return {
            "v": trail.VERSION,
            "seq": self._head.events + 1,
            "time": datetime.now(UTC).isoformat(timespec="microseconds"),
            "run": self._head.run,
            "principal": self._who,
            "kind": kind,
            "source": source,
            "data": {name: field.value for name, field in fields.items()} | hashes,
            **({"cut": cut} if cut else {}),
            "prev": self._head.hash,
        }

    def _append(self, line: bytes, *, last: bool = False) -> None:
        before = self._head
        if before.sealed or self._lines.closed:
            raise SandboxError(f"Run {before.run} has ended, and its audit trail is closed.")
        if len(line) > trail.MAX_LINE_BYTES:
            raise SandboxError("An event is larger than the 4 MiB that the audit format allows.")
        after = trail.Head(before.run, before.events + 1, trail.digest(line), sealed=last)
        try:
            if os.fstat(self._lines.fileno()).st_nlink == 0:
                raise OSError(0, "its file was removed")
            self._sign(replace(before, pending=after.hash))
            written = 0
            while written < len(line):
                written += os.pwrite(self._lines.fileno(), line[written:], self._size + written)
            if last:
                os.fsync(self._lines.fileno())
            self._sign(after)
            if last or not before.events:  # a power cut must leave some head, however old
                os.fsync(self._signed.fileno())
        except OSError as error:
            with suppress(OSError):
                self._lines.truncate(self._size)
                self._sign(before)
            raise SandboxError(
                f"Cannot write the audit trail of run {before.run}: {error.strerror}. "
                "Check the disk that holds ORCHESTRATOR_HOME."
            ) from None
        self._head = after
        self._size += len(line)

    def _sign(self, head: trail.Head) -> None:
        os.pwrite(self._signed.fileno(), head.signed(self._key.sign), 0)

    def _announce(self, event: Event) -> None:
        for observer in self._observers:
            try:
                observer(event)
            # Not even `sys.exit` may end the thread that all runs share.
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                log.warning("on_event raised %s for %s.", type(error).__name__, event["kind"])


def has_writer(folder: Path) -> bool:
    """Whether a living process still has this run's trail open."""
    try:
        with (folder / trail.TRAIL_FILE).open("rb") as lines:
            fcntl.flock(lines, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
