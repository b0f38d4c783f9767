"""Talks to a program in the sandbox from a thread, so that hashing and disks never hold the loop.

We send marshalled values, which only the guest ever unmarshals. What comes back is read as plain
bytes, in amounts that the caller chooses, and it must keep coming.
"""

import asyncio
import contextlib
import io
import marshal
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import anyio

from orchestrator.errors import LimitError, SandboxError
from orchestrator.text import one_line
from orchestrator.wire.guest import Guest
from orchestrator.wire.memory import Allocation
from orchestrator.wire.process import Process

T = TypeVar("T")

PATIENCE = 60.0
"""Seconds that we wait for the sandbox in all, besides the time that it earns by moving data."""
_SLOWEST = 2**18  # bytes a second; a drip earns no time
_SENT_AT_ONCE = 2**14
_MARSHAL_VERSION = 4


class Forged(SandboxError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The sandbox sent {what}, which our own program there never does. "
            "Its reply was dropped; the last save stands."
        )


class Conversation(io.RawIOBase):
    def __init__(self, process: Process) -> None:
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._patience = PATIENCE
        self._kept = 0
        self._unsent = b""
        self.hold = Allocation(process.memory)
        self.abandoned = False
        self.replies = io.BufferedReader(self, 2**18)

    def allow(self, seconds: float) -> None:
        """Wait this much longer, because we have asked for slow work."""
        self._patience += seconds

    def keep(self, size: int) -> None:
        """Wait for room in the host's memory for this much more, a MiB at a time."""
        self._kept += size
        if self._kept % 2**20 < size:
            self._wait(lambda: self.hold.resize(self._kept))

    def check(self) -> None:
        """For long work between two replies: give up once nobody waits for its outcome."""
        if self.abandoned:
            raise EOFError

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
            async with asyncio.timeout(self._patience):
                return await action()

        started = time.monotonic()
        try:
            return asyncio.run_coroutine_threadsafe(act(), self._loop).result()
        except TimeoutError:
            raise SandboxError(
                "The sandbox stopped answering while files were copied. "
                "It may be short of CPU: see limits.cpus."
            ) from None
        except (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            raise EOFError from None
        finally:
            self._patience -= time.monotonic() - started


async def converse(guest: Guest, program: str, root: str, talk: Callable[[Conversation], T]) -> T:
    """Run `talk` against a new process. Its thread has ended by the time that this does."""
    async with await guest.spawn_program(program, root) as process:
        return await talk_to(process, talk)


async def talk_to(process: Process, talk: Callable[[Conversation], T]) -> T:
    """If `talk` fails or is cancelled, the process is closed: it may be in mid-sentence."""
    # Not the loop's shared threads: a stalled sandbox must not hold up the others.
    thread = ThreadPoolExecutor(1, "workspace")
    conversation = Conversation(process)
    talking = asyncio.wrap_future(thread.submit(talk, conversation))
    talking.add_done_callback(lambda _: conversation.hold.shrink(0))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(talking)
    except EOFError:
        raise await _why_it_ended(process) from None
    finally:
        if not talking.done() or talking.exception():
            conversation.abandoned = True
            process.close()
            with anyio.CancelScope(shield=True), contextlib.suppress(Exception, CancelledError):
                await asyncio.shield(talking)


async def _why_it_ended(process: Process) -> SandboxError | LimitError:
    complaint, code = b"", None
    with anyio.move_on_after(5):
        code = await process.wait()
        with contextlib.suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            complaint = await process.stderr.receive(4096)
    reason = one_line(complaint.decode(errors="replace").strip().rpartition("\n")[2], 300)
    if "No space left" in reason:
        return LimitError("The files do not fit in the sandbox. Raise limits.disk.")
    if code == 137:
        reason = "it was killed, perhaps for want of memory (see limits.memory)"
    return SandboxError(f"Copying files failed in the sandbox: {reason or 'it ended early'}.")
