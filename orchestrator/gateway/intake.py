"""Reads request bodies, so that one run never has more than two of the largest in host memory.

A request past that, or past the room that the process has, waits unread.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator.egress.http import Exchange
from orchestrator.gateway.refusal import Refusal
from orchestrator.wire.memory import Allocation, MemoryShare

MAX_IN_FLIGHT = 64  # and so the most connections that one run has open to the provider
_COPIES = 2  # the body as it came, and as it is sent


class Intake:
    def __init__(self, limit: int, memory: MemoryShare) -> None:
        self._limit = limit
        self._memory = memory
        self._free = 2 * limit
        self._least = -(-self._free // MAX_IN_FLIGHT)
        self._turn = asyncio.Lock()  # first come, first served
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def body(self, exchange: Exchange) -> AsyncIterator[bytes]:
        """The whole body, which counts against the run until the block ends."""
        length = exchange.length
        share = self._limit if length is None else max(self._checked(length), self._least)
        async with self._turn:
            while self._free < share:
                self._freed.clear()
                await self._freed.wait()
            self._free -= share
        try:
            with Allocation(self._memory) as hold:
                # All at once, or many bodies would each be half read, and none could be sent.
                await hold.resize(_COPIES * (self._limit if length is None else length))
                data = await self._read(exchange)
                hold.shrink(_COPIES * len(data))
                needed = max(len(data), self._least)
                self._release(share - needed)
                share = needed
                yield data
        finally:
            self._release(share)

    async def _read(self, exchange: Exchange) -> bytes:
        data = bytearray()
        async for piece in exchange.body():
            self._checked(len(data) + len(piece))
            data += piece
        return bytes(data)

    def _checked(self, size: int) -> int:
        if size > self._limit:
            reason = f"the request is larger than gateway.request_size, {self._limit:,} bytes."
            raise Refusal(reason, 413)
        return size

    def _release(self, share: int) -> None:
        self._free += share
        self._freed.set()
