"""Carries allowed requests to one server and its replies back, a piece at a time.

The server gets a request written afresh, with our Host and our framing. Redirects are passed to
the client and never followed, so each is judged as a request of its own.

httpcore2 is not used, because a server may be hostile. It gives h11 lines that stall the loop (see
egress/http.py), quotes replies in its errors and its debug log, where a credential would be
unmasked, and reads no reply until the whole body is sent.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream

from orchestrator.egress.echo import Mask
from orchestrator.egress.http import ClientGone, Exchange, Headers, HttpStream, end_to_end
from orchestrator.guard.network.injection import Injection
from orchestrator.guard.network.request import WEBSOCKET, ProxyRequest
from orchestrator.proxy.tunnel import CHUNK, splice
from orchestrator.tasks import background

# Below any common server's keep-alive time (gunicorn's is 2 s), so none closes as we send.
IDLE_SECONDS = 1.5


class NetworkFailure(Exception):
    """The request was allowed, but the network or the server failed. It quotes no reply."""

    def __init__(self, reason: str, mend: str = "") -> None:
        super().__init__(reason)
        self.mend = mend


class Link:
    secrets: frozenset[bytes] = frozenset()
    """What this link itself adds to requests, and no reply may repeat."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self._server = HttpStream(stream, h11.CLIENT, anyio.BrokenResourceError, CHUNK)

    async def forward(
        self,
        exchange: Exchange,
        request: ProxyRequest,
        headers: Headers,
        injection: Injection,
        on_401: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises NetworkFailure, Denied if the reply is withheld, or ClientGone."""

        async def upload() -> None:
            # Beside the reply, because a server may answer without reading the whole body.
            with suppress(NetworkFailure):
                async for piece in exchange.body():
                    await self._send(h11.Data(piece))
                await self._send(h11.EndOfMessage())
                await exchange.disconnected()
                raise ClientGone

        headers = injection.request_headers(request.framed(headers))
        await self.begin(request.method, request.resource, headers)
        mask = Mask(injection.secrets | self.secrets)
        async with background(upload):
            reply = await self.response()
            if reply.status_code == 401:
                on_401()
            received = injection.reply_headers(reply.status_code, list(reply.headers))
            headers = [(mask.whole(key), mask.whole(value)) for key, value in end_to_end(received)]
            if reply.status_code != 101:
                if b"transfer-encoding" in dict(received):  # then the length is void
                    headers = [pair for pair in headers if pair[0] != b"content-length"]
                phrase = mask.whole(reply.reason).decode("latin-1")
                await exchange.start(reply.status_code, headers, phrase)
                while isinstance(piece := await self._receive(), h11.Data):  # trailers are dropped
                    await exchange.send(mask.feed(bytes(piece.data)))
                await exchange.send(mask.flush())
                await exchange.end()
                return
        await splice(await exchange.upgrade(headers + WEBSOCKET), self._server.switched())

    async def begin(self, method: str, target: str, headers: Headers) -> None:
        await self._send(h11.Request(method=method, target=target, headers=headers))

    async def response(self) -> h11.Response | h11.InformationalResponse:
        """The head of the final response, or of the 101 that an Upgrade asked for."""
        while True:
            event = await self._receive()
            if isinstance(event, h11.Response) or (
                isinstance(event, h11.InformationalResponse) and event.status_code == 101
            ):
                return event

    def recycle(self) -> bool:
        """Make ready for another request, if the last one ended cleanly a moment ago."""
        quiet = self._server.parser.trailing_data == (b"", False)
        fresh = time.monotonic() - self._server.last_heard < IDLE_SECONDS
        return quiet and fresh and self._server.next_cycle()

    async def _send(self, event: h11.Event) -> None:
        try:
            await self._server.send(event)
        except (h11.ProtocolError, anyio.BrokenResourceError):
            raise NetworkFailure("the server stopped taking the request") from None

    async def _receive(self) -> object:
        try:
            return await self._server.receive()
        except (h11.ProtocolError, anyio.BrokenResourceError):
            raise NetworkFailure("the server broke off or did not answer in HTTP/1.1") from None
