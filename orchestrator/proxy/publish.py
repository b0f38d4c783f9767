"""Offers a port of a sandbox on the host's loopback. Each connection is a stream on the pipe."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio.abc import SocketAttribute, SocketStream

from orchestrator.errors import ConfigError
from orchestrator.proxy.tunnel import splice
from orchestrator.records.audit import AuditTrail
from orchestrator.tasks import background
from orchestrator.wire.guest import Guest

log = logging.getLogger(__name__)


@asynccontextmanager
async def published(
    guest: Guest, trail: AuditTrail, host_port: int, port: int, most: int
) -> AsyncIterator[int]:
    """Yields the host's port, which for 0 is a free one. Past `most`, connections wait."""
    room = anyio.Semaphore(most)

    async def relay(client: SocketStream) -> None:
        async with client, room, guest.connect(port) as server:
            if server:
                await splice(client, server)

    try:
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=host_port)
    except OSError as error:
        raise ConfigError(
            f"Cannot publish on port {host_port} of the host: {error.strerror}. "
            f'Choose another, or "0:{port}" for a free one.'
        ) from None
    async with listener:
        host_port = listener.extra(SocketAttribute.local_port)
        trail.record("port.published", port=port, host_port=host_port)
        log.info("Port %d of the sandbox is at http://127.0.0.1:%d.", port, host_port)
        async with background(partial(listener.serve, relay)):
            yield host_port
