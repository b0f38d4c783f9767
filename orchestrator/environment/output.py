"""Follows what a command prints into its run's log, and shows it as it comes."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from orchestrator.records import logs
from orchestrator.records.run import Run
from orchestrator.tasks import Signal, background, in_thread, shielded, task_group
from orchestrator.wire.pipe import Stream
from orchestrator.wire.process import Process

shown = logging.getLogger("orchestrator.output")

_BRIEF = 8000
_LONGEST_LINE = 2**16
_WRITE_SECONDS = 0.5


def shell(command: str) -> list[str]:
    """With one stream, the order of its lines is kept."""
    return ["/bin/sh", "-c", f"exec 2>&1\n{command}"]


class Output:
    def __init__(self, run: Run, name: str, limit: int) -> None:
        self.brief = ""
        """The start and the end, once the block of `kept` has ended."""
        self._log, self._name = logs.Log(run, name, limit), name
        self._room_to_show = limit // 2
        self._unwritten, self._changed = False, Signal()

    def stop_showing(self) -> None:
        self._room_to_show = 0

    @asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        """However the block ends, the log has all that came."""
        try:
            async with background(self._keep_writing):
                yield
        finally:
            with shielded():
                text = await in_thread(self._log.write, self._log.snapshot())
            self.brief = logs.in_brief(text, _BRIEF)

    async def follow(self, process: Process) -> int:
        """Its exit code. Use this in the block of `kept`."""
        with suppress(anyio.BrokenResourceError):
            await process.stdio.send_eof()
        async with task_group() as readers:
            for stream in (process.stdio, process.stderr):
                readers.start_soon(self._read, stream)
        return await process.wait()

    async def _read(self, stream: Stream) -> None:
        rest = b""
        with suppress(anyio.BrokenResourceError):
            async for data in stream:
                self._log.add(data)
                self._unwritten = True
                self._changed.notify()
                if self._room_to_show > 0:
                    # Whole lines, so that a secret is whole too.
                    lines, end, rest = (rest + data).rpartition(b"\n")
                    await self._show(lines + end)
                    rest = rest[:_LONGEST_LINE]
        await self._show(rest)

    async def _show(self, data: bytes) -> None:
        def say() -> None:
            for line in self._log.text(data).splitlines():
                shown.info("  | %s", line.expandtabs())

        if data and self._room_to_show > 0 and shown.isEnabledFor(logging.INFO):
            self._room_to_show -= len(data)
            await anyio.to_thread.run_sync(say, abandon_on_cancel=True)  # stderr may be stuck
            if self._room_to_show <= 0:
                shown.info("  `orchestrator logs` has more of %s.", self._name)

    async def _keep_writing(self) -> None:
        while True:
            await self._changed.until(lambda: self._unwritten)
            self._unwritten = False
            await in_thread(self._log.write, self._log.snapshot())
            await anyio.sleep(_WRITE_SECONDS)
