"""What all the model requests of one run share."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

from orchestrator.config.root import SandboxConfig
from orchestrator.gateway.purse import Purse
from orchestrator.gateway.trouble import Trouble
from orchestrator.gateway.upstream import Upstream
from orchestrator.guard.model.prefixes import Prefixes
from orchestrator.guard.model.prices import Prices
from orchestrator.records.run import Run

log = logging.getLogger(__name__)

Result = TypeVar("Result")

INLINE_BYTES = 128 * 1024  # up to here a body is read in about the time that a thread takes to wake
MAX_WARNINGS = 16

_parser: RunVar[anyio.CapacityLimiter] = RunVar("parser")  # one for all the runs on a loop


class Shared:
    def __init__(self, config: SandboxConfig, run: Run) -> None:
        self.settings = config.gateway
        self.trail = run.trail
        self.prices = Prices(config.budget.prices)
        self.prefixes = Prefixes()
        self.purse = Purse(config.budget, run)
        self.upstream = Upstream(config.gateway, run.trail.conceal)
        self.trouble = Trouble(self.upstream, run.id)
        self._parsing = asyncio.Lock()
        self._warned: set[str] = set()

    async def parse(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        """Large bodies go to a thread, one at a time: parsed, they take far more memory."""
        if len(body) <= INLINE_BYTES:
            return work(body)
        _parser.set(turn := _parser.get(None) or anyio.CapacityLimiter(1))
        async with self._parsing:  # so each run has one place in the queue
            return await anyio.to_thread.run_sync(work, body, limiter=turn)

    def warn(self, message: str) -> None:
        """The agent retries, and a hostile one floods, so each thing is said once."""
        if message not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)

    async def aclose(self) -> None:
        await self.purse.aclose()
        await self.upstream.aclose()
