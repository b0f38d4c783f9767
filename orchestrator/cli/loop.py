"""Runs a command's coroutine so that signals end it in good order, and gives it stdio."""

import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import anyio

from orchestrator.cli import stdio
from orchestrator.run import runloop
from orchestrator.tasks import background

T = TypeVar("T")


def until_interrupted(work: Coroutine[Any, Any, T]) -> T:
    """SIGINT, SIGTERM and SIGHUP cancel `work`, and raise KeyboardInterrupt once it has ended.

    A second signal ends the process at once. The closed pipe then removes the container.
    """
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)

    async def main() -> list[T]:
        async def interrupt() -> None:
            await anext(received)
            for number in signals:
                signal.signal(number, signal.SIG_DFL)
            tasks.cancel()

        with anyio.open_signal_receiver(*signals) as received:
            async with background(interrupt) as tasks:
                return [await runloop.call(work)]
        return []

    if outcome := anyio.run(main):
        return outcome[0]
    raise KeyboardInterrupt


async def blocking(call: Callable[[], T]) -> T:
    """A call that never returns holds up neither a cancellation nor the end of the process."""
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True)


async def read_stdin() -> AsyncIterator[bytes]:
    with contextlib.suppress(OSError):  # as under nohup, it may not be open for reading
        while data := await blocking(lambda: stdio.read(0, 2**18)):
            yield data


async def write(descriptor: int, data: bytes) -> None:
    await blocking(lambda: stdio.write(descriptor, data))
