"""A fixture ends in another task than it began in, and a block with a task group cannot."""

import asyncio
from contextlib import asynccontextmanager

import anyio


@asynccontextmanager
async def in_own_task(block):
    started, scope = asyncio.Future(), anyio.CancelScope()

    async def keep():
        with scope:
            async with block as thing:
                started.set_result(thing)
                await anyio.sleep_forever()

    task = asyncio.create_task(keep())
    try:
        await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
        yield started.result() if started.done() else task.result()
    finally:
        scope.cancel()
        await task
