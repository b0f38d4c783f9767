"""Gets a container with a project's files and set-up in it, by the quickest way that there is.

Most projects are small and have no set-up, so their container starts while the folder is read. If
the files then turn out to need the disk, it is given up for another.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass

from orchestrator.agent.options.command import Command
from orchestrator.config import SandboxConfig
from orchestrator.environment.boot import Placement
from orchestrator.records.run import Run
from orchestrator.run.container import BootedContainer
from orchestrator.workspace.inbound.source import Source


@dataclass(frozen=True)
class Order:
    config: SandboxConfig
    tenant: str | None
    source: Callable[[], Awaitable[Source]]
    record: Callable[[], Awaitable[Run]]
    """For set-up's trail and logs."""
    command: Command | None = None
    """An agent to start meanwhile."""
    idle_seconds: float = 0


@asynccontextmanager
async def furnished(
    order: Order,
    spare: Callable[[], AbstractAsyncContextManager[BootedContainer] | None] = lambda: None,
) -> AsyncIterator[BootedContainer]:
    """`spare` may have an empty container that is running already."""
    config, plain = order.config, Placement.plain(order.config)

    async def start(placement: Placement) -> BootedContainer:
        await stack.aclose()
        running = spare() if placement == plain else None
        container = await stack.enter_async_context(
            running or BootedContainer.start(config, placement, order.idle_seconds)
        )
        if order.command and not config.environment.setup:  # else its home folder is yet to come
            await container.start_agent_ahead(order.command)
        return container

    async with AsyncExitStack() as stack:
        container = None if config.environment.setup else await start(plain)
        source, prepared = await order.source(), None
        with ExitStack() as uses:
            if config.environment.setup:
                from orchestrator.environment.setup import prepare  # with the proxy, it is slow

                prepared = await prepare(config, order.tenant, source, order.record, uses)
            result = prepared.result if prepared else None
            placement = await Placement.choose(config, source.size, result)
            if container is None or placement != plain:
                container = await start(placement)
            await container.load(source, prepared)
        yield container
