"""Takes stock of what this process holds, so that a test or the soak can see what a run left."""

import asyncio
import contextlib
import json
import os
import threading
import time
from pathlib import Path
from urllib.parse import quote

from orchestrator.backends import ownership
from orchestrator.backends.docker.address import find
from orchestrator.backends.docker.engine import describe
from orchestrator.run import runloop

# Pools that outlive a run on purpose, and do not grow with the number of runs.
_POOLED_THREADS = ("asyncio_", "AnyIO worker")
_DATABASE_FILES = (".db", ".db-wal", ".db-shm")


async def on_engine(pid=None):
    """The containers and volumes of a process, alive or dead. Others may share the engine."""
    engine, filters = await describe(find()), quote(json.dumps({"label": [ownership.OWNER]}))
    containers = await engine.call("GET", f"/containers/json?all=1&filters={filters}")
    volumes = (await engine.call("GET", f"/volumes?filters={filters}"))["Volumes"] or []
    return {
        f"{kind} {item[key]}"
        for kind, key, items in [("container", "Id", containers), ("volume", "Name", volumes)]
        for item in items
        if item["Labels"][ownership.OWNER].split(":")[2:3] == [str(pid or os.getpid())]
    }


def in_process():
    tasks = asyncio.all_tasks() | asyncio.all_tasks(runloop.home().loop)
    threads = [t for t in threading.enumerate() if not t.name.startswith(_POOLED_THREADS)]
    held = {f"thread {thread.name} {thread.ident}" for thread in threads}
    held |= {f"task {task.get_name()} {task.get_coro()}" for task in tasks}
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(entry.path)
            if not target.endswith((*_DATABASE_FILES, f"/proc/{os.getpid()}/fd")):
                held.add(f"descriptor {entry.name} {target}")
    for children in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            held |= {f"child {pid}" for pid in children.read_text().split()}
    return held


async def stock():
    return in_process() | await on_engine()


async def left_since(before, take_stock=stock, seconds=10):
    """What is held now and was not before, once it has had a moment to go."""
    deadline = time.monotonic() + seconds
    while (left := await take_stock() - before) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return left


@contextlib.asynccontextmanager
async def nothing_left(children=True):
    async def take_stock():
        return {item for item in await stock() if children or not item.startswith("child")}

    before = await take_stock()
    yield
    assert not (left := await left_since(before, take_stock)), left
