"""An exec session as a byte stream.

Nothing is read from the socket until the caller asks, and `send` waits while the socket is full,
so back pressure reaches the process in both directions and memory stays bounded.

The node drops unread output when the session's process ends, and still reports success. None is
lost here because that process is the guest, which stays until the host closes the pipe.
"""

import socket
from contextlib import suppress

import aiohttp
import anyio
from anyio.abc import ByteStream

from orchestrator.tasks import shielded

# Each message of v5.channel.k8s.io begins with one of these.
_STDIN, _STDOUT, _STDERR, _EXIT, _CLOSE = b"\x00", b"\x01", b"\x02", b"\x03", b"\xff"

_MESSAGE_BYTES = 2**16
_STDERR_BYTES = 2000
_KEEPALIVE_SECONDS = 25  # load balancers drop a silent connection after as little as a minute

_BROKEN = (aiohttp.ClientError, OSError)


class ExecPipe(ByteStream):
    def __init__(self, session: aiohttp.ClientWebSocketResponse) -> None:
        self.stderr = b""
        """The end of what the process has written there."""
        self.ended = False
        self._session = session
        self._unread = b""
        self._exited = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._unread:
            self._unread = await self._next()
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def receive_line(self, max_bytes: int) -> bytes:
        """The next line, cut at `max_bytes`. What follows it stays for `receive`."""
        line = b""
        while len(line) < max_bytes and not line.endswith(b"\n"):
            line += await self.receive(1)
        return line

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), _MESSAGE_BYTES):
            await self._send(_STDIN + item[start : start + _MESSAGE_BYTES])

    async def send_eof(self) -> None:
        await self._send(_CLOSE + _STDIN)

    async def keep_alive(self) -> None:
        """Empty messages, not pings: under back pressure a pong would wait behind the data."""
        with suppress(anyio.BrokenResourceError):
            while True:
                await anyio.sleep(_KEEPALIVE_SECONDS)
                await self._send(_STDIN)

    async def aclose(self) -> None:
        """Cut the connection. A polite close would wait on a process that may never read."""
        if connection := self._session.get_extra_info("socket"):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with shielded(1):
            await self._session.close()

    async def _next(self) -> bytes:
        try:
            message = await self._session.receive()
        except _BROKEN as error:  # from answering a ping
            self.ended = True
            raise anyio.BrokenResourceError from error
        if message.type is not aiohttp.WSMsgType.BINARY:
            self.ended = True
            raise anyio.EndOfStream if self._exited else anyio.BrokenResourceError
        data: bytes = message.data
        self._exited |= data.startswith(_EXIT) and len(data) > 1
        if data.startswith(_STDERR):
            self.stderr = (self.stderr + data[1:])[-_STDERR_BYTES:]
        return data[1:] if data.startswith(_STDOUT) else b""

    async def _send(self, message: bytes) -> None:
        try:
            await self._session.send_bytes(message)
        except _BROKEN as error:
            raise anyio.BrokenResourceError from error
