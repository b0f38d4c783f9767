"""The event loop on which a program's runs live: one for the process, on a thread of its own.

A program's own loop is no safe home for a run. When `asyncio.run` returns, it cancels every task
at once, the pipe's too, and the work could no longer be saved. That loop may also be Trio's, be
blocked by a hook, or stop for good. So the program's loop only asks, and waits for the answer.
"""

import asyncio
import concurrent.futures.thread
import functools
import logging
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import sniffio

from orchestrator.errors import ConfigError

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Coroutine[Any, Any, T]

_calls: set[asyncio.Task[Any]] = set()
_endings: dict[object, Callable[[], Work[None]]] = {}  # how to end each thing that is kept
_watches: dict[object, AsyncGenerator[None, None]] = {}
_starting = threading.Lock()


def loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start(os.getpid())  # a forked child has the loop, but not its thread


async def call(work: Work[T], on: asyncio.AbstractEventLoop | None = None) -> T:
    """Do `work` on the runs' loop. A cancellation is passed on, and waits for `work` to end."""
    home = on or loop()
    if sniffio.current_async_library() == "asyncio" and asyncio.get_running_loop() is home:
        return await work
    if home is not loop():
        work.close()
        raise ConfigError("This sandbox was opened before a fork. Open one in each process.")
    post, ended = _poster(), anyio.Event()
    started: list[asyncio.Task[T]] = []

    def start() -> None:
        sniffio.current_async_library_cvar.set("asyncio")  # in a copy of the caller's context
        started.append(task := home.create_task(work))
        _calls.add(task)
        task.add_done_callback(_calls.discard)
        task.add_done_callback(lambda _: post(ended.set))

    interruptions = _interruptions()
    home.call_soon_threadsafe(start)
    try:
        await ended.wait()
    except interruptions:
        # One turn later, so that `work` has begun and its `finally` blocks count.
        home.call_soon_threadsafe(home.call_soon, lambda: started[0].cancel())
        with anyio.CancelScope(shield=True):
            while not ended.is_set():
                with suppress(asyncio.CancelledError):
                    await ended.wait()
        if not started[0].cancelled():
            started[0].exception()  # the cancellation is what the caller hears of
        raise
    return started.pop().result()


async def keep(opening: Work[T], abandon: Callable[[T], Work[None]]) -> T:
    """Open something on the runs' loop, and `abandon` it if the program never calls `release`.

    That happens when the caller's loop ends or, failing that, when the process exits.
    """
    opened: list[T] = []

    async def open_it() -> None:
        opened.append(thing := await opening)
        _endings[thing] = lambda: abandon(thing)

    interruptions = _interruptions()
    try:
        await call(open_it())
    except interruptions:
        if opened:  # the cancellation came too late to stop it
            await call(_abandon(opened[0]))
        raise
    _watches[opened[0]] = _watch(opened[0])
    await anext(_watches[opened[0]])
    return opened[0]


async def release(thing: object) -> None:
    """The program has ended `thing` itself."""
    if watch := forget(thing):
        await watch.aclose()


def forget(thing: object) -> AsyncGenerator[None, None] | None:
    """`thing` has ended by itself. Unlike `release`, this may be called on any thread."""
    _endings.pop(thing, None)
    return _watches.pop(thing, None)


def handing_back(callback: Callable[[T], object]) -> Callable[[T], Awaitable[object]]:
    """A program's callback, made callable from the runs' loop. It still runs on the program's."""
    post = _poster()

    def hand_back(value: T) -> Awaitable[object]:
        outcome: concurrent.futures.Future[object] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(callback(value))
            except Exception as error:
                outcome.set_exception(error)

        post(run)
        return asyncio.wrap_future(outcome)

    return hand_back


async def _watch(thing: object) -> AsyncGenerator[None, None]:
    """Both asyncio and Trio close the generators that are still open when they end."""
    try:
        yield
    finally:
        if _watches.pop(thing, None):
            await call(_abandon(thing))


async def _abandon(thing: object) -> None:
    try:
        if ending := _endings.get(thing):
            await ending()
    except Exception as error:  # there is nobody left to raise it to
        log.warning("%s", error)
    finally:
        _endings.pop(thing, None)


def _interruptions() -> tuple[type[BaseException], ...]:
    return anyio.get_cancelled_exc_class(), KeyboardInterrupt  # Trio raises that in the main task


def _poster() -> Callable[[Callable[[], object]], None]:
    """Has the loop that is running now call a function, from any thread."""
    schedule: Callable[[Callable[[], object]], object]
    if sniffio.current_async_library() == "trio":
        import trio

        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        schedule = asyncio.get_running_loop().call_soon_threadsafe

    def post(function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # that loop has ended
            schedule(function)

    return post


@functools.cache
def _start(process: int) -> asyncio.AbstractEventLoop:
    home = asyncio.new_event_loop()
    for inherited in (_calls, _endings):
        inherited.clear()
    forever = home.create_task(asyncio.Event().wait())

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # raised by `on_event`, they end a task
                home.run_until_complete(forever)

    async def end_all() -> None:
        for task in (unfinished := [task for task in _calls if task.get_loop() is home]):
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await asyncio.gather(*map(_abandon, list(_endings)))

    def at_exit() -> None:
        if os.getpid() == process:
            asyncio.run_coroutine_threadsafe(end_all(), home).result()

    threading.Thread(target=serve, name="orchestrator", daemon=True).start()
    # Saving needs thread pools, which refuse work by the time that `atexit` calls anything.
    threading._register_atexit(at_exit)  # type: ignore[attr-defined]
    return home
