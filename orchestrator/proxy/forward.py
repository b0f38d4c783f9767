"""Carries one allowed request to its server and the reply back, a piece at a time.

The server gets a request written afresh, with our Host and our framing. Redirects are passed to
the client and never followed, so each hop is judged as a request of its own.
"""

import contextlib

import anyio
import h11

from orchestrator.egress.echo import Mask
from orchestrator.egress.http import ClientGone, Exchange, Headers, end_to_end
from orchestrator.guard.network.request import Request
from orchestrator.proxy.injection import Injection
from orchestrator.proxy.link import Link
from orchestrator.proxy.refusal import Refusal, Unreachable
from orchestrator.proxy.tunnel import splice

_FRAMING = (b"content-length", b"transfer-encoding", b"expect")
_WEBSOCKET = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
# Web frameworks let these stand in for the method, path or host that was judged.
_OVERRIDES = (
    b"forwarded",
    b"x-forwarded-",
    b"x-host",
    b"x-http-",
    b"x-method-override",
    b"x-original-",
    b"x-rewrite-url",
)


def as_judged(request: Request, headers: Headers) -> Headers:
    """The client's headers, less all that could send the request somewhere else."""
    kept = [
        (name, value)
        for name, value in end_to_end(headers)
        if name != b"host" and not name.replace(b"_", b"-").startswith(_OVERRIDES)
    ]
    return [(b"host", request.origin.authority.encode()), *kept]


def framed(request: Request, headers: Headers, length: int | None) -> Headers:
    """With our framing in place of the client's. `length` is None for a chunked body."""
    kept = [pair for pair in headers if pair[0].replace(b"_", b"-") not in _FRAMING]
    if length is None:
        kept.append((b"transfer-encoding", b"chunked"))
    elif length or request.method not in ("GET", "HEAD"):
        kept.append((b"content-length", b"%d" % length))
    if request.has_body:
        # A server that leaves a body unread would take it for the start of our next request, and
        # that request's credential for one of its headers. So there is no next request.
        kept.append((b"connection", b"close"))
    elif request.websocket:
        kept += _WEBSOCKET
    return kept


async def forward(
    exchange: Exchange, request: Request, headers: Headers, link: Link, injection: Injection
) -> None:
    """Raises Refusal if the reply fails or is withheld, and ClientGone if the client leaves."""
    headers = injection.request_headers(framed(request, headers, exchange.length))
    await link.send(h11.Request(method=request.method, target=request.resource, headers=headers))
    outcome: Exception | Headers | None = ClientGone()  # unless the reply ends first

    async def upload() -> None:
        # Beside the reply, because a server may answer without reading the whole body.
        with contextlib.suppress(Unreachable):
            with contextlib.suppress(ClientGone):
                async for piece in exchange.body():
                    await link.send(h11.Data(piece))
                await link.send(h11.EndOfMessage())
                await exchange.disconnected()
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(upload)
        try:
            outcome = await _download(exchange, link, injection)
        except (Refusal, ClientGone) as error:
            outcome = error
        tasks.cancel_scope.cancel()
    if isinstance(outcome, Exception):
        raise outcome
    if outcome:
        await splice(await exchange.upgrade(outcome), link.switched())


async def _download(exchange: Exchange, link: Link, injection: Injection) -> Headers | None:
    """Pass the reply on. If it opens a WebSocket, return its headers instead."""
    reply = await link.response()
    received = list(reply.headers)
    if reply.status_code == 401 and injection.credential:
        injection.credential.rejected()
    if refusal := injection.check_reply(reply.status_code, received):
        raise refusal
    mask = Mask(injection.secrets | link.secrets)
    headers = [
        (mask.whole(name), mask.whole(value))
        for name, value in injection.reply_headers(end_to_end(received))
    ]
    if reply.status_code == 101:
        return headers + _WEBSOCKET
    if any(name == b"transfer-encoding" for name, _ in received):  # then the length is void
        headers = [(name, value) for name, value in headers if name != b"content-length"]
    await exchange.start(reply.status_code, headers, mask.whole(reply.reason).decode("latin-1"))
    while (piece := await link.read()) is not None:
        await exchange.send(mask.feed(piece))
    await exchange.send(mask.flush())
    await exchange.end()
    return None
