"""The agent process as a source and sink of JSON messages, each of a bounded size."""

import logging
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, suppress

import anyio
from anyio.lowlevel import checkpoint

from orchestrator.agent.outbox import Watched
from orchestrator.errors import LimitError, OrchestratorError
from orchestrator.guard import long_json
from orchestrator.guard.gate.protocol import Json, table
from orchestrator.tasks import paced
from orchestrator.wire.memory import Allocation
from orchestrator.wire.process import Process

log = logging.getLogger(__name__)

_STDERR_TAIL = 2000  # enough for a stack trace's last frames
_STDERR_LINE = 2**16
_WORTH_MEASURING = 2**18
_LONGEST_REWORDED = 4096  # the binary's are a few sentences; rewording must not multiply a forgery
_STREAM_ENDED = (anyio.BrokenResourceError, anyio.ClosedResourceError)

StderrCallback = Callable[[str], Awaitable[object] | None]


class AgentExited(OrchestratorError):
    """The agent process ended with an error, or before it had given a result."""

    def __init__(self, message: str, exit_code: int, stderr: str) -> None:
        super().__init__(f"{message} Its stderr ended: {stderr}" if stderr else message)
        self.summary = message
        self.exit_code = exit_code
        self.stderr = stderr


class AgentProcess:
    def __init__(
        self,
        process: Process,
        max_message: int,
        on_stderr: StderrCallback,
        reword: Callable[[str], str] = str,
    ) -> None:
        """`reword` is given the text of each report that a model request has failed for good."""
        self._process = process
        self._reword = reword
        self._max_message = max_message
        self._on_stderr = on_stderr
        self._tail = b""
        self._writing = anyio.Lock(fast_acquire=True)
        self._stderr_over = anyio.Event()

    async def send(self, message: Json) -> None:
        """A failure to write is left for the reader to explain."""
        async with self._writing:
            with suppress(*_STREAM_ENDED):
                for number, piece in enumerate(long_json.line(message)):
                    if number:
                        await checkpoint()
                    await self._process.stdio.send(piece)

    async def end_input(self) -> None:
        async with self._writing:
            await self._process.stdio.send_eof()

    async def messages(self) -> AsyncGenerator[tuple[Json, int], None]:
        """Each message with its weight in memory, until the output ends."""
        line = bytearray()
        with suppress(*_STREAM_ENDED), ExitStack() as ending:
            room = ending.enter_context(Allocation(self._process.memory))
            ending.callback(line.clear)  # or an error's traceback would keep it
            async for data in self._process.stdio:
                for number, piece in enumerate(data.split(b"\n")):
                    if number:
                        if line.startswith(b"{"):  # the SDK too skips stray lines of text
                            yield await self._parse(line, room)
                        line.clear()
                    line += piece
                    if len(line) > self._max_message:
                        raise LimitError(
                            f"The agent sent a message of more than {self._max_message:,} bytes. "
                            "Raise limits.message, or max_buffer_size if you set that."
                        )
                await room.resize(len(line))

    async def stderr_tail(self) -> str:
        with anyio.move_on_after(1):
            await self._stderr_over.wait()
        return self._tail.decode(errors="replace").strip()

    async def read_stderr(self) -> None:
        rest = b""
        with suppress(*_STREAM_ENDED):
            async for data in self._process.stderr:
                self._tail = (self._tail + data)[-_STDERR_TAIL:]
                *lines, rest = (rest + data).split(b"\n")
                if len(rest) > _STDERR_LINE:
                    lines, rest = [*lines, rest], b""
                await self._report(lines)
        await self._report([rest])
        self._stderr_over.set()

    async def _report(self, lines: list[bytes]) -> None:
        for line in filter(bytes.strip, lines):
            try:
                if pending := self._on_stderr(line.decode(errors="replace").rstrip()):
                    await pending
            except Exception:
                log.debug("The stderr callback raised.", exc_info=True)

    async def _parse(self, line: bytearray, lines_room: Allocation) -> tuple[Json, int]:
        """The message counts against the sandbox, in place of its line, while anyone keeps it."""
        message, room = Watched(), Allocation(self._process.memory)
        weakref.finalize(message, room.shrink, 0)
        await room.resize(heft := await paced(long_json.weight(line)))
        try:
            message.update(await paced(long_json.parse_object(line)))
        except ValueError as error:
            reason = f"The agent sent a message that cannot be read: {error}."
            raise OrchestratorError(reason) from None
        line.clear()
        lines_room.shrink(0)
        if heft > _WORTH_MEASURING:
            room.shrink(heft := await paced(long_json.size(message)))
        self._reword_api_error(message)
        return message, heft

    def _reword_api_error(self, message: Json) -> None:
        """In place. What the model itself wrote is never changed."""
        match message:
            case {"type": "result", "terminal_reason": "api_error"}:
                place, key = message, "result"
            case {"type": "assistant", "message": {"content": [first, *_]}} if message.get("error"):
                place, key = table(first), "text"
            case _:
                return
        if isinstance(text := place.get(key), str) and len(text) <= _LONGEST_REWORDED:
            place[key] = self._reword(text)
