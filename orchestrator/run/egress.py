"""A run's ways out: the model gateway and the proxy, which with the network off only says so."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from anyio.abc import ByteStream

from orchestrator.egress import offline
from orchestrator.errors import LimitError
from orchestrator.gateway.server import Gateway
from orchestrator.layout import GATEWAY_PORT, PROXY_PORT
from orchestrator.records.run import Run
from orchestrator.run.cell import Cell

if TYPE_CHECKING:
    from orchestrator.proxy.proxy import Proxy
    from orchestrator.proxy.setup import Setup

log = logging.getLogger(__name__)

_BY_NAME = re.compile(r"--allow-host \S+\.(?!localhost\b)[a-z][\w-]*(:\d+)?")


class Egress:
    """Opens them for this run, with its principal, budget and audit trail."""

    def __init__(self, cell: Cell, run: Run, on_limit: Callable[[LimitError], None]) -> None:
        cell.guest.memory.on_stop = on_limit
        self.gateway = Gateway(cell.config, run, on_limit, cell.guest.memory)
        self._closing = asyncio.Event()
        self._serving = asyncio.create_task(self._keep_gateway())
        self._cell, self._run = cell, run
        self._proxy = self._open_proxy(cell.proxy) if cell.proxy else None
        self._hints = None if cell.proxy else offline.Hints()
        cell.guest.listen(PROXY_PORT, self._serve_proxy)
        cell.guest.listen(GATEWAY_PORT, self.gateway.serve)

    async def use_model_settings(self, variables: Mapping[str, str]) -> None:
        """Take the key and base URL that a program gave. Raises if there is no key at all."""
        await self.gateway.check(variables)
        if self._proxy and "ANTHROPIC_BASE_URL" in variables:
            self._proxy.reserve(variables["ANTHROPIC_BASE_URL"])

    def note_output(self, text: str) -> None:
        """What a command or a tool printed."""
        if self._hints:
            self._hints.note_output(text)

    def report_blocked(self) -> None:
        """Each refusal was logged as it came. This is the reminder at the end of the run."""
        blocked = self._proxy.blocked() if self._proxy else []
        # An address may be the host's own or its network's, and is not to be pasted unread.
        flags = dict.fromkeys(each.mend for each in blocked if _BY_NAME.fullmatch(each.mend))
        if blocked:
            log.warning(
                "Requests blocked in this run: %d.%s",
                sum(each.count for each in blocked),
                f" To allow their hosts: {' '.join(flags)}" if flags else "",
            )

    async def aclose(self) -> None:
        self._cell.cut_off()
        self._cell.guest.drop_connections()
        try:
            self._closing.set()
            await asyncio.shield(self._serving)
        finally:
            if self._proxy:
                await self._proxy.aclose()

    async def _keep_gateway(self) -> None:
        async with self.gateway:
            await self._closing.wait()

    def _open_proxy(self, setup: "Setup") -> "Proxy":
        from orchestrator.proxy.proxy import Proxy

        return Proxy(self._cell.config, self._run, setup, self._cell.guest)

    async def _serve_proxy(self, stream: ByteStream) -> None:
        if not self._proxy:  # the network is off, and most such runs never come here
            from orchestrator.proxy.setup import prepare_offline

            self._proxy = self._open_proxy(prepare_offline())
        await self._proxy.serve(stream)
