"""The event loop on which a program's runs live: one for the process, on a thread of its own.

A program's own loop is no safe home for a run. When `asyncio.run` returns, it cancels every task
at once, the pipe's too, and the work could no longer be saved. That loop may also be Trio's, be
blocked by a hook, or stop for good. So the program's loop only asks, and waits for the answer.

Every task here descends from one task group, and is cancelled only through its cancel scope.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401 (imported first, its pools are shut after `at_exit`)
import functools
import inspect
import logging
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import anyio
import sniffio
from anyio.abc import TaskGroup, TaskStatus

from orchestrator.tasks import shielded, task_group

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Coroutine[Any, Any, T]


class _Home(NamedTuple):
    loop: asyncio.AbstractEventLoop
    thread: threading.Thread
    tasks: TaskGroup


_calls: dict[Work[Any], anyio.TaskHandle[None]] = {}
_endings: dict[object, Callable[[], Work[None]]] = {}  # how to end each thing that is kept
_watches: dict[object, AsyncGenerator[None, None]] = {}
_starting = threading.Lock()


def home() -> _Home:
    with _starting:
        return _make_home(os.getpid())  # a forked child has the loop, but not its thread


async def call(work: Work[T]) -> T:
    """Do `work` on the runs' loop. A cancellation is passed on, and waits for `work` to end."""
    loop, thread, tasks = home()
    if threading.current_thread() is thread:
        return await work
    post, ended, outcomes = _poster(), anyio.Event(), [Future[T]()]

    async def attend() -> None:
        try:
            outcomes[0].set_result(await work)
        except BaseException as error:  # all of it is the caller's, and none is the other runs'
            outcomes[0].set_exception(error)
        del _calls[work]
        post(ended.set)

    def begin() -> None:
        sniffio.current_async_library_cvar.set("asyncio")  # in a copy of the caller's context
        _calls[work] = tasks.start_soon(attend)

    def cancel() -> None:
        if work in _calls:
            _calls[work].cancel()

    interruptions = _interruptions()
    loop.call_soon_threadsafe(begin)
    try:
        await ended.wait()
    except interruptions:
        loop.call_soon_threadsafe(cancel)
        with shielded():
            while not ended.is_set():
                with suppress(asyncio.CancelledError):  # a program's `Task.cancel` knows no shield
                    await ended.wait()
        outcomes.clear()
        raise
    return outcomes.pop().result()  # if it stayed, an error's traceback would keep the error


async def start(life: Callable[..., Work[None]]) -> Any:
    """As `TaskGroup.start`, for a task that outlives its caller. Await this on the runs' loop."""

    async def apart(*, task_status: TaskStatus[Any]) -> None:
        started = []
        try:
            async with task_group() as own:
                started.append(await own.start(life))
                task_status.started(started[0])
        except Exception:
            if not started:
                raise
            log.exception("A sandbox's task failed.")  # which must not end the others

    return await home().tasks.start(apart)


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

    async def hand_back(value: T) -> object:
        post_home, done, outcome = _poster(), anyio.Event(), Future[object]()

        def run() -> None:
            try:
                outcome.set_result(callback(value))
            except Exception as error:
                outcome.set_exception(error)
            post_home(done.set)

        post(run)
        await done.wait()
        return outcome.result()

    return hand_back


def asking_back(callback: Callable[..., object]) -> Callable[..., Awaitable[object]]:
    """For one that may be slow. An async one runs on the program's loop, any other on a thread."""
    post, token = _poster(), anyio.lowlevel.current_token()

    async def ask(*arguments: object) -> object:
        scopes: list[anyio.CancelScope] = []
        own = anyio.CapacityLimiter(1)  # waiting for people must not use up the runs' threads

        def withdraw() -> None:
            for scope in scopes:
                scope.cancel()

        async def there(answer: Awaitable[object]) -> object:
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                return await answer
            return None

        def in_worker() -> object:
            if inspect.isawaitable(answer := callback(*arguments)):
                return anyio.from_thread.run(there, answer, token=token)
            return answer

        try:
            return await anyio.to_thread.run_sync(in_worker, abandon_on_cancel=True, limiter=own)
        finally:
            post(withdraw)

    return ask


def cancelling() -> bool:
    """Whether asyncio is cancelling the program's task."""
    task = asyncio.current_task() if sniffio.current_async_library() == "asyncio" else None
    return bool(task and task.cancelling())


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


async def _end_all() -> None:
    for handle in (unfinished := list(_calls.values())):
        handle.cancel()
    for handle in unfinished:
        await handle.wait()
    async with task_group() as tasks:
        for thing in list(_endings):
            tasks.start_soon(_abandon, thing)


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
def _make_home(process: int) -> _Home:
    _calls.clear()
    _endings.clear()
    ready = Future[_Home]()

    async def root() -> None:
        async with anyio.create_task_group() as tasks:
            ready.set_result(_Home(asyncio.get_running_loop(), threading.current_thread(), tasks))
            await anyio.sleep_forever()

    def at_exit() -> None:
        if os.getpid() == process:
            asyncio.run_coroutine_threadsafe(_end_all(), ready.result().loop).result()

    # Its worker threads are daemons too, so none that waits for stdin keeps the process alive.
    threading.Thread(target=asyncio.run, args=[root()], name="orchestrator", daemon=True).start()
    # By the time that `atexit` calls anything, saving could no longer start a thread.
    threading._register_atexit(at_exit)  # type: ignore[attr-defined]
    return ready.result()
