"""Copies bytes both ways. Each side is read only as fast as the other takes them."""

import math
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute

from orchestrator.egress.http import STREAM_ERRORS
from orchestrator.proxy.link import CHUNK

# Once one side has finished, a silent peer may keep one of the sandbox's streams this long.
HALF_OPEN_SECONDS = 60


async def splice(client: ByteStream, server: ByteStream) -> None:
    """Return when both directions have ended, or either has broken."""
    patience = math.inf

    async def pump(source: ByteStream, sink: ByteStream) -> None:
        nonlocal patience
        with suppress(*STREAM_ERRORS):
            with suppress(anyio.EndOfStream):
                while True:
                    await sink.send(await source.receive(CHUNK))
                    if patience < math.inf:
                        scope.deadline = anyio.current_time() + patience
            # TLS, as to a company's proxy, has no half-close.
            if not sink.extra(TLSAttribute.ssl_object, None):
                patience = HALF_OPEN_SECONDS
                scope.deadline = anyio.current_time() + patience
                await sink.send_eof()
                return
        scope.cancel()

    async with anyio.create_task_group() as tasks:
        scope = tasks.cancel_scope
        tasks.start_soon(pump, client, server)
        tasks.start_soon(pump, server, client)
