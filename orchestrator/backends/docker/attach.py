"""A container's stdin and stdout as one byte stream.

Nothing is read until the caller asks, so a slow reader slows the container and costs no memory.
The engine sends stdout and stderr as frames on one connection; only the end of stderr is kept.
"""

import struct

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream
from httpcore2 import AsyncNetworkStream

_HEADER = struct.Struct(">BxxxI")  # which stream, and how many bytes of it follow
_STDOUT = 1
_STDERR_KEPT = 4096
_READ = 256 * 1024


class Frames:
    """Separates stdout from stderr, however the connection cuts them up. It does no I/O."""

    def __init__(self) -> None:
        self.stderr = b""
        self._header = b""
        self._kind = _STDOUT
        self._remaining = 0

    def feed(self, data: bytes) -> bytes:
        """The part of `data` that is stdout."""
        stdout = []
        rest = memoryview(data)
        while rest:
            wanted = self._remaining or _HEADER.size - len(self._header)
            piece, rest = rest[:wanted], rest[wanted:]
            if not self._remaining:
                self._header += piece
                if len(self._header) == _HEADER.size:
                    self._kind, self._remaining = _HEADER.unpack(self._header)
                    self._header = b""
                continue
            self._remaining -= len(piece)
            if self._kind == _STDOUT:
                stdout.append(piece)
            else:
                self.stderr = (self.stderr + piece)[-_STDERR_KEPT:]
        return b"".join(stdout)


class Attachment(ByteStream):
    def __init__(self, connection: ByteStream, upgraded: AsyncNetworkStream) -> None:
        self._connection, self._upgraded = connection, upgraded
        self._frames = Frames()
        self._stdout = b""
        self.ended = False

    @property
    def stderr(self) -> bytes:
        return self._frames.stderr

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._stdout:
            try:
                self._stdout = self._frames.feed(await self._upgraded.read(_READ))
            except (anyio.EndOfStream, anyio.BrokenResourceError, OSError):
                self.ended = True  # a reset is how the engine ends it when stdin is unread
                raise anyio.EndOfStream from None
        data, self._stdout = self._stdout[:max_bytes], self._stdout[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        try:
            await self._connection.send(item)
        except (OSError, anyio.EndOfStream) as error:  # as TLS reports a closed connection
            raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        connection = self._connection
        plain = connection.transport_stream if isinstance(connection, TLSStream) else connection
        await plain.send_eof()

    async def aclose(self) -> None:
        await anyio.aclose_forcefully(self._connection)
