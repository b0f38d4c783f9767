"""Joins a process in the sandbox to this command's stdin, stdout and stderr."""

import codecs
import os
from contextlib import suppress
from functools import partial

import anyio

from orchestrator.cli.loop import read_stdin, write
from orchestrator.cli.stdio import READER_GONE
from orchestrator.egress.offline import TAIL
from orchestrator.tasks import background, task_group
from orchestrator.text import printable
from orchestrator.wire.pipe import Stream
from orchestrator.wire.process import Process, too_much_output


class Attendant:
    """A pipe or a file gets the exact bytes. A terminal gets text that cannot act on it."""

    def __init__(self, limit: int, *, capture: bool) -> None:
        self.fed = False
        """Whether the process was given any input."""
        self.stderr_tail = b""
        self._limit = limit
        self._size = 0
        self._captured = {1: bytearray(), 2: bytearray()} if capture else {}

    async def attend(self, process: Process) -> int:
        try:
            async with background(partial(self._feed, process)):
                async with task_group() as readers:
                    readers.start_soon(self._show, process.stdio, 1)
                    readers.start_soon(self._show, process.stderr, 2)
                return await process.wait()
        except BrokenPipeError:  # as in `orchestrator exec -- yes | head`
            return READER_GONE

    def captured(self) -> dict[str, str]:
        stdout, stderr = (data.decode(errors="replace") for data in self._captured.values())
        return {"stdout": stdout, "stderr": stderr}

    async def _feed(self, process: Process) -> None:
        with suppress(anyio.BrokenResourceError):
            async for data in read_stdin():
                self.fed = True
                await process.stdio.send(data)
            await process.stdio.send_eof()

    async def _show(self, stream: Stream, descriptor: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        terminal = os.isatty(descriptor)
        async for data in stream:
            self._size += len(data)
            if self._size > self._limit:
                raise too_much_output(self._limit)
            if descriptor == 2:
                self.stderr_tail = (self.stderr_tail + data)[-TAIL:]
            if self._captured:
                self._captured[descriptor] += data
            else:
                shown = printable(decoder.decode(data)).encode() if terminal else data
                await write(descriptor, shown)
