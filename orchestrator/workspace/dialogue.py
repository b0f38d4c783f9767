"""Talks to a program in the sandbox from a thread, so that hashing and disks never stall the loop.

We send marshalled values, which only the guest ever unmarshals. What comes back is read as plain
bytes, in amounts that the caller chooses, and it must keep coming.
"""

import io
import marshal
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from orchestrator.errors import LimitError, SandboxError
from orchestrator.text import one_line
from orchestrator.wire.memory import Allocation
from orchestrator.wire.process import Process

T = TypeVar("T")

PATIENCE = 60.0
"""Seconds that we wait for the sandbox in all, besides the time that it earns by moving data."""
_SLOWEST = 2**18  # bytes a second; a drip earns no time
_SENT_AT_ONCE = 2**14
_MARSHAL_VERSION = 4


class Dialogue(io.RawIOBase):
    """The thread's end. Each method blocks, and gives up once the task that waits is cancelled."""

    def __init__(self, process: Process, memory: Allocation) -> None:
        self._process, self._memory = process, memory
        self._patience = PATIENCE
        self._reserved = 0
        self._unsent = b""
        self.replies = io.BufferedReader(self, 2**18)

    def allow(self, seconds: float) -> None:
        """Wait this much longer, because we have asked for slow work."""
        self._patience += seconds

    def reserve(self, size: int) -> None:
        """Wait for room in the host's memory for this much more, a MiB at a time."""
        self._reserved += size
        if self._reserved % 2**20 < size:
            self._wait(partial(self._memory.resize, self._reserved))

    def say(self, value: Any) -> None:
        data = marshal.dumps(value, _MARSHAL_VERSION)
        self.send(len(data).to_bytes(8) + data)

    def send(self, data: bytes) -> None:
        """A little goes with the next read, as each step costs a turn of the shared loop."""
        self.allow(len(data) / _SLOWEST)
        self._unsent += data
        if len(self._unsent) > _SENT_AT_ONCE:
            self._wait(self._flush)

    def take(self, size: int) -> bytes:
        data = self.replies.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        async def exchange() -> bytes:
            await self._flush()
            return await self._process.stdio.receive(len(buffer))

        data = self._wait(exchange)
        self.allow(len(data) / _SLOWEST)
        buffer[: len(data)] = data
        return len(data)

    async def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data:
            await self._process.stdio.send(data)

    def _wait(self, action: Callable[[], Awaitable[T]]) -> T:
        async def act() -> T:
            # AnyIO does not wake a call from a thread for a cancellation that came before it.
            cancelled = anyio.current_effective_deadline() == -math.inf
            with anyio.fail_after(0 if cancelled else self._patience):
                return await action()

        anyio.from_thread.check_cancelled()  # even if the sandbox never makes us wait
        started = time.monotonic()
        try:
            return anyio.from_thread.run(act)
        except TimeoutError:
            raise SandboxError(
                "The sandbox stopped answering while files were copied. "
                "It may be short of CPU: see limits.cpus."
            ) from None
        except (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            raise EOFError from None
        finally:
            self._patience -= time.monotonic() - started


async def talk_to(process: Process, talk: Callable[[Dialogue], T]) -> T:
    """`talk` has ended by the time that this does. If it failed, perhaps in mid-sentence, or was
    cancelled, the process is closed."""
    own_thread = anyio.CapacityLimiter(1)  # a stalled sandbox must not keep the others waiting
    with Allocation(process.memory) as memory, ExitStack() as unless_done:
        unless_done.callback(process.close)
        try:
            said = await anyio.to_thread.run_sync(
                talk, Dialogue(process, memory), limiter=own_thread
            )
        except EOFError:
            raise await _why_it_ended(process) from None
        unless_done.pop_all()
    return said


async def _why_it_ended(process: Process) -> SandboxError | LimitError:
    complaint, code = b"", None
    with anyio.move_on_after(5):
        code = await process.wait()
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            complaint = await process.stderr.receive(4096)
    reason = one_line(complaint.decode(errors="replace").strip().rpartition("\n")[2], 300)
    if "No space left" in reason:
        return LimitError("The files do not fit in the sandbox. Raise limits.disk.")
    if code == 137:
        reason = "it was killed, perhaps for want of memory (see limits.memory)"
    return SandboxError(f"Copying files failed in the sandbox: {reason or 'it ended early'}.")
