"""Passes the provider's reply to the container as it comes, unchanged but for any secret in it."""

import asyncio
from collections.abc import Awaitable, Callable

import anyio
import httpx2

from orchestrator.egress.http import ClientGone, Exchange, end_to_end
from orchestrator.gateway.trouble import Attempt
from orchestrator.gateway.upstream import Upstream
from orchestrator.guard.model.meter import Meter

# A container that stops reading must not keep room under a shared cap for the rest of its run.
STALL_SECONDS = 120.0

# The body is decoded and framed anew, and a cookie could be a credential.
_DROPPED = frozenset({b"content-encoding", b"content-length", b"set-cookie"})


async def relay(
    reply: httpx2.Response,
    exchange: Exchange,
    upstream: Upstream,
    meter: Meter,
    attempt: Attempt,
    *,
    left: asyncio.Task[None],
    to_the_end: bool,
) -> None:
    """If the client has `left`, hang up on the provider too, or read on `to_the_end` unheard."""
    client, mask = _Client(), upstream.mask()
    headers = [
        (mask.whole(name), mask.whole(value))
        for name, value in end_to_end(reply.headers.raw)
        if name not in _DROPPED
    ]
    mask = upstream.mask(model_output=reply.is_success)
    meter.begin(reply.headers.get("content-type", ""))
    attempt.heard(reply.status_code, meter)
    await client.tell(exchange.start, reply.status_code, headers)
    watcher: asyncio.Task[None] | None = None
    with anyio.CancelScope() as listening:
        try:
            attempt.listen()
            async for chunk in reply.aiter_bytes():
                meter.feed(chunk)
                attempt.heard(reply.status_code, meter)
                await client.tell(exchange.send, mask.feed(chunk))
                attempt.listen()
                if to_the_end:
                    continue
                if client.gone:
                    raise ClientGone
                # Not before the first event, which gives the exact price of the input.
                watcher = watcher or asyncio.create_task(_cancel_after(left, listening))
        finally:
            if watcher:
                watcher.cancel()
        meter.end()
        attempt.heard(reply.status_code, meter, ended=True)
        await client.tell(exchange.send, mask.flush())
        await client.tell(exchange.end)
    if client.gone or listening.cancel_called:
        raise ClientGone


class _Client:
    gone = False

    async def tell(self, send: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            if not self.gone:
                async with asyncio.timeout(STALL_SECONDS):
                    await send(*arguments)
        except (ClientGone, TimeoutError):
            self.gone = True


async def _cancel_after(left: asyncio.Task[None], scope: anyio.CancelScope) -> None:
    await left
    scope.cancel()
