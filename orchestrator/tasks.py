"""Every task on the host is AnyIO's, and lives in a block that waits for it.

A cancellation stays in force until its block ends, so each later `await` raises it again. Clean-up
that must wait for something does that inside `shielded`.
"""

import fcntl
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import IO, ParamSpec, TypeVar, cast

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

log = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")

_SLICE_SECONDS = 0.001


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Raises the first failure as itself, so that callers can catch it by its class."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        # Whoever awaits a task that has failed fails too, and that is not the cause.
        first = min(group.exceptions, key=lambda error: isinstance(error, anyio.TaskFailed))
    try:
        raise first
    finally:
        del first  # or its traceback would keep it, and all that its frames hold, in a cycle


@asynccontextmanager
async def background(*jobs: Callable[[], Awaitable[object]]) -> AsyncIterator[TaskGroup]:
    """These jobs, and any that are added, run beside the block and are cancelled at its end."""
    async with task_group() as tasks:
        for job in jobs:
            tasks.create_task(_run(job))
        yield tasks
        tasks.cancel()


async def first_of(*jobs: Callable[[], Awaitable[T]]) -> T:
    """What the first to end returns. The others are cancelled."""
    results: list[T] = []

    async def race(job: Callable[[], Awaitable[T]]) -> None:
        results.append(await job())
        tasks.cancel()

    async with background(*(partial(race, job) for job in jobs)) as tasks:
        await anyio.sleep_forever()
    return results[0]


def shielded(seconds: float = math.inf) -> anyio.CancelScope:
    """A block that no cancellation from outside cuts short. It is given up after `seconds`."""
    return anyio.move_on_after(seconds, shield=True)


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Once `work` has begun, a cancellation waits for it."""
    return await anyio.to_thread.run_sync(partial(work, *args, **kwargs))


async def paced(steps: Generator[None, None, T]) -> T:
    """Do long work on the loop a little at a time, and short work with no pause.

    A thread would be worse: after each system call, the loop would wait 5 ms for Python's lock.
    """
    with closing(steps):
        while True:
            until = time.monotonic() + _SLICE_SECONDS
            try:
                while time.monotonic() < until:
                    next(steps)
            except StopIteration as end:
                return cast(T, end.value)
            await checkpoint()


async def lock(file: IO[bytes], on_wait: Callable[[], object] = lambda: None) -> None:
    """Wait for the file's lock, which lasts until it is closed. A thread could not be cancelled."""
    for attempt in itertools.count():
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        if not attempt:
            on_wait()
        await anyio.sleep(0.05)


def stage(name: str) -> None:
    """Say that a step of a start begins. In the debug log these show where a slow one waits."""
    log.debug("Stage: %s", name, extra={"stage": name})


class Signal:
    """Wakes whoever waits for some state to change. It holds no state of its own."""

    def __init__(self) -> None:
        self._next: anyio.Event | None = None

    def notify(self) -> None:
        if self._next:
            self._next.set()
            self._next = None

    async def wait(self) -> None:
        self._next = self._next or anyio.Event()
        await self._next.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


async def _run(job: Callable[[], Awaitable[object]]) -> None:
    # The task ends either way. A cancellation that left it would keep its frames in a cycle.
    with suppress(anyio.get_cancelled_exc_class()):
        await job()
