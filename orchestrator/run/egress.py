"""A run's ways out: the model gateway, the proxy, forwards, services and published ports."""

import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from anyio.abc import ByteStream

from orchestrator.config import SandboxConfig
from orchestrator.config.hosts import Target
from orchestrator.egress import offline
from orchestrator.environment import services
from orchestrator.gateway.server import Gateway
from orchestrator.layout import GATEWAY_PORT, PROXY_PORT
from orchestrator.records.run import Run
from orchestrator.run.container import BootedContainer
from orchestrator.run.lifecycle import Lifecycle
from orchestrator.run.plan import Plan
from orchestrator.tasks import shielded
from orchestrator.wire.guest import Guest

if TYPE_CHECKING:
    from orchestrator.proxy.proxy import Proxy
    from orchestrator.proxy.setup import Setup

log = logging.getLogger(__name__)

_BY_NAME = re.compile(r"--allow-host \S+\.(?!localhost\b)[a-z][\w-]*(:\d+)?")


@asynccontextmanager
async def open_egress(
    plan: Plan, record: Run, container: BootedContainer, life: Lifecycle
) -> AsyncIterator["Egress"]:
    """They are open for this block, with the run's principal, budget and audit trail."""
    guest = container.guest
    guest.memory.stop_with(life.stop)
    async with (
        Gateway(plan.config, record, life.stop, guest.memory) as gateway,
        aclosing(Egress(plan.config, record, container, gateway)) as egress,
        AsyncExitStack() as ports,
    ):
        try:
            await _open_ports(ports, plan.config, record, guest, life)
            for forward in plan.config.network.forwards:
                guest.listen(forward.port, partial(egress.forward, Target.parse(forward.to)))
            guest.listen(PROXY_PORT, egress.serve_proxy)
            guest.listen(GATEWAY_PORT, gateway.serve)
            yield egress
        finally:
            guest.hang_up()


async def _open_ports(
    stack: AsyncExitStack, config: SandboxConfig, record: Run, guest: Guest, life: Lifecycle
) -> None:
    if config.environment.services:
        await stack.enter_async_context(services.running(config, record, guest, life.stop))
    for pair in config.network.publish:
        from orchestrator.proxy.publish import published  # most runs do not wait for this import

        outside, inside = map(int, pair.split(":"))
        most = config.limits.streams
        await stack.enter_async_context(published(guest, record.trail, outside, inside, most))


class Egress:
    def __init__(
        self, config: SandboxConfig, record: Run, container: BootedContainer, gateway: Gateway
    ) -> None:
        self.gateway = gateway
        self._config, self._record, self._guest = config, record, container.guest
        self._proxy = self._open_proxy(container.proxy) if container.proxy else None
        self._hints = None if container.proxy else offline.Hints()

    async def use_model_settings(self, variables: Mapping[str, str]) -> None:
        """Take the key and base URL that a program gave. Raises if there is no key at all."""
        await self.gateway.check(variables)
        if (self._proxy or self._config.network.forwards) and "ANTHROPIC_BASE_URL" in variables:
            self._any_proxy().reserve(variables["ANTHROPIC_BASE_URL"])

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
        if self._proxy:
            with shielded():
                await self._proxy.aclose()

    def _open_proxy(self, setup: "Setup") -> "Proxy":
        from orchestrator.proxy.proxy import Proxy

        return Proxy(self._config, self._record, setup, self._guest)

    async def serve_proxy(self, stream: ByteStream) -> None:
        await self._any_proxy().serve(stream)

    async def forward(self, target: Target, stream: ByteStream) -> None:
        await self._any_proxy().forward(target, stream)

    def _any_proxy(self) -> "Proxy":
        if not self._proxy:  # the network is off, and most such runs never come here
            from orchestrator.proxy.setup import prepare_offline

            self._proxy = self._open_proxy(prepare_offline())
        return self._proxy
