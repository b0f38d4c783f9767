"""The client's side of HTTP/1.1 on one connection to a server.

Every failure is an Unreachable. h11's own errors quote what the server sent, and that may
be a credential.
"""

import time

import anyio
import h11
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

from orchestrator.egress.http import MAX_HEAD, STREAM_ERRORS, unread
from orchestrator.proxy.refusal import Unreachable

CHUNK = 256 * 1024  # the most that asyncio reads from a socket at once
# Below any common server's keep-alive time (gunicorn's is 2 s), so none closes as we send.
IDLE_SECONDS = 1.5


class Link:
    secrets: frozenset[bytes] = frozenset()
    """What this link itself adds to requests, and no reply may repeat."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self._parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)
        self._last_heard = time.monotonic()

    async def send(self, event: h11.Event) -> None:
        try:
            if data := self._parser.send(event):
                await self.stream.send(data)
        except (h11.ProtocolError, *STREAM_ERRORS):
            raise Unreachable("the server stopped taking the request") from None

    async def response(self) -> h11.Response | h11.InformationalResponse:
        """The head of the final response, or of the 101 that an Upgrade asked for."""
        while True:
            event = await self._next()
            if isinstance(event, h11.Response) or (
                isinstance(event, h11.InformationalResponse) and event.status_code == 101
            ):
                return event

    def switched(self) -> ByteStream:
        """What follows a 101."""
        return unread(self.stream, self._parser)

    async def read(self) -> bytes | None:
        """The next piece of the body, or None once it is whole. Trailers are dropped."""
        event = await self._next()
        return bytes(event.data) if isinstance(event, h11.Data) else None

    def recycle(self) -> bool:
        """Make ready for another request, if the last one ended cleanly a moment ago."""
        done = self._parser.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
        quiet = self._parser.trailing_data == (b"", False)
        if not (done and quiet and time.monotonic() - self._last_heard < IDLE_SECONDS):
            return False
        self._parser.start_next_cycle()
        return True

    async def _next(self) -> object:
        await checkpoint()  # a flood of tiny chunks must not keep the loop to itself
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                try:
                    self._parser.receive_data(await self.stream.receive(CHUNK))
                except anyio.EndOfStream:
                    self._parser.receive_data(b"")
                self._last_heard = time.monotonic()
        except (h11.ProtocolError, *STREAM_ERRORS):
            raise Unreachable("the server broke off or did not answer in HTTP/1.1") from None
        return event
