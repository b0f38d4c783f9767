"""A process inside the container, as the host sees it."""

import signal
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import anyio

from orchestrator.errors import LimitError, SandboxError
from orchestrator.tasks import background, task_group
from orchestrator.wire import frames
from orchestrator.wire.memory import Allocation
from orchestrator.wire.pipe import Pipe, Stream


class PipeEnded(SandboxError):
    """The container is out of reach. Its back end may know why."""

    def __init__(self, breach: str | None = None) -> None:
        super().__init__(
            f"The sandbox was stopped because it broke the wire protocol: it sent {breach}."
            if breach
            else "The connection to the sandbox was lost. `orchestrator doctor` checks the engine."
        )


class NoRoom(LimitError):
    def __init__(self) -> None:
        super().__init__(
            "The sandbox is full of processes, so no other can start. "
            "If that many are meant to run, raise limits.processes."
        )


def too_much_output(limit: int) -> LimitError:
    return LimitError(
        f"A command printed more than {limit:,} bytes and was stopped. "
        "Send its output to a file, or raise limits.output."
    )


class Window(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class Completed:
    exit_code: int
    stdout: bytes
    stderr: bytes


class Process:
    """Leaving `async with` kills the process and its group if it is still running."""

    def __init__(self, pipe: Pipe, number: int) -> None:
        self.stdio = pipe.open(number)
        self.stderr = pipe.open(frames.stderr_of(number))
        self.exit_code: int | None = None
        self.memory = pipe.memory
        self._pipe = pipe
        self._over = anyio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.kill()
        self.stdio.close()
        self.stderr.close()

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self._over.is_set():
            self._pipe.post(frames.encode_number(frames.SIGNAL, self.stdio.number, number))

    def resize(self, window: Window) -> None:
        """For one that has a terminal."""
        size = frames.encode_size(*window)
        self._pipe.post(frames.encode(frames.RESIZE, self.stdio.number, size))

    def mark_over(self, exit_code: int | None) -> None:
        """It has exited, or with None, the pipe has ended and we will never know."""
        self.exit_code = exit_code
        self._over.set()

    async def wait(self) -> int:
        """The exit code; 128 plus the signal's number if a signal ended it."""
        await self._over.wait()
        if self.exit_code is None:
            raise PipeEnded(self._pipe.breach)
        if self.exit_code == frames.NO_ROOM:
            raise NoRoom
        return self.exit_code

    async def communicate(self, stdin: bytes = b"", *, limit: int) -> Completed:
        """Give it `stdin`, and collect up to `limit` bytes of output until it exits."""
        stdout, stderr = bytearray(), bytearray()

        async def feed() -> None:
            with suppress(anyio.BrokenResourceError):
                await self.stdio.send(stdin)
                await self.stdio.send_eof()

        async def collect(stream: Stream, output: bytearray, room: Allocation) -> None:
            async for data in stream:
                output += data
                if len(stdout) + len(stderr) > limit:
                    raise too_much_output(limit)
                await room.resize(len(output))

        with closing(self), Allocation(self.memory) as out, Allocation(self.memory) as errors:
            try:
                async with background(feed):
                    async with task_group() as readers:
                        readers.start_soon(collect, self.stdio, stdout, out)
                        readers.start_soon(collect, self.stderr, stderr, errors)
                    return Completed(await self.wait(), bytes(stdout), bytes(stderr))
            except anyio.BrokenResourceError:
                raise PipeEnded(self._pipe.breach) from None
