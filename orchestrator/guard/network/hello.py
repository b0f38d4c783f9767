"""Reads the server name from a TLS ClientHello (RFC 8446, 4.1.2), and nothing else.

A hello in which a server could find another name than we do is refused. OpenSSL's own parser is
not used: Python prints a traceback for each name it cannot decode, and these bytes are hostile.
"""

from orchestrator.config.hosts import Target, address_of, canonical_host
from orchestrator.proxy.refusal import Refusal

HANDSHAKE = b"\x16"
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a record with that fatal alert
MAX_HELLO = 16 * 1024  # a hello with post-quantum keys takes 2 KiB
MAX_RECORDS = 32  # enough for that many bytes in the smallest records that TLS can ask for

_CLIENT_HELLO = 1
_SERVER_NAME = 0
_HOST_NAME = 0


class Incomplete(Exception):
    """The bytes so far are only the start of a hello."""


def check_hello(target: Target, data: bytes) -> Refusal | None:
    """Whether the hello at the start of `data` is meant for `target`. May raise Incomplete."""
    try:
        name = server_name(data)
        if name is None and address_of(target.host):  # TLS has no server name for an address
            return None
        if name is None:
            return Refusal(f"the TLS hello names no server, and must name {target.host}")
        if (host := canonical_host(name)) != target.host:
            return Refusal(f"the TLS server name {host} is not the CONNECT target {target.host}")
    except ValueError as error:
        return Refusal(f"the TLS hello is malformed: {error}")
    return None


def server_name(data: bytes) -> str | None:
    """The name in the hello at the start of `data`. Raises Incomplete or ValueError."""
    hello = _Reader(_first_message(data))
    hello.take(2 + 32)  # version, random
    hello.vector(1), hello.vector(2), hello.vector(1)  # session, cipher suites, compression
    extensions = hello.vector(2) if hello else _Reader(b"")
    hello.end()
    names = []
    while extensions:
        kind, extension = extensions.number(2), extensions.vector(2)
        if kind == _SERVER_NAME:
            entries = extension.vector(2)
            if entries.number(1) != _HOST_NAME:
                raise ValueError("its server name is of an unknown type")
            names.append(entries.take(entries.number(2)).decode("latin-1"))
            entries.end()
            extension.end()
    if len(names) > 1:
        raise ValueError("it has two server names")
    return names[0] if names else None


def _first_message(data: bytes) -> bytes:
    """Join records until they hold the first handshake message, and return its body."""
    message, offset = bytearray(), 0
    for _ in range(MAX_RECORDS):
        header = data[offset : offset + 5]
        if header[:1] not in (HANDSHAKE, b""):
            raise ValueError("another kind of record interrupts it")
        end = offset + 5 + int.from_bytes(header[3:])
        if end > MAX_HELLO:
            raise ValueError(f"it is longer than {MAX_HELLO} bytes")
        if end > len(data):
            raise Incomplete
        message += data[offset + 5 : end]
        offset = end
        if len(message) >= (size := 4 + int.from_bytes(message[1:4])):
            if message[0] != _CLIENT_HELLO or len(message) > size:
                raise ValueError("its records hold something else")
            return bytes(message[4:])
    raise ValueError(f"it is cut into more than {MAX_RECORDS} records")


class _Reader:
    """Bytes that are read from the front, and never past their end."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def __bool__(self) -> bool:
        return self._offset < len(self._data)

    def take(self, count: int) -> bytes:
        self._offset += count
        if self._offset > len(self._data):
            raise ValueError("a field runs past its end")
        return self._data[self._offset - count : self._offset]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def vector(self, width: int) -> "_Reader":
        return _Reader(self.take(self.number(width)))

    def end(self) -> None:
        if self:
            raise ValueError("a field has bytes left over")
