"""Decides whether a TLS ClientHello (RFC 8446, 4.1.2) names the host that its tunnel is for.

A hello in which a server could find another name than we do is refused. OpenSSL's own parser is
not used: Python prints a traceback for each name it cannot decode, and these bytes are hostile.
"""

from orchestrator.config.hosts import Target, address_of, canonical_host
from orchestrator.guard.verdict import ALLOW, Verdict

HANDSHAKE = b"\x16"
MAX_HELLO = 16 * 1024  # a hello with post-quantum keys takes 2 KiB
MAX_RECORDS = 32  # enough for that many bytes in the smallest records that TLS can ask for

_CLIENT_HELLO, _SERVER_NAME, _HOST_NAME = b"\1", b"\0\0", b"\0"


class Incomplete(Exception):
    """The bytes so far are only the start of a hello."""


def check_hello(target: Target, data: bytes) -> Verdict:
    """Judge the hello at the start of `data`. May raise Incomplete."""
    try:
        name = server_name(data)
        host = None if name is None else canonical_host(name)
    except ValueError as error:
        return Verdict("deny", f"the TLS hello is malformed: {error}")
    if host == target.host or (not host and address_of(target.host)):  # TLS names no address
        return ALLOW
    if not host:
        return Verdict("deny", f"the TLS hello names no server, and must name {target.host}")
    return Verdict("deny", f"the TLS server name {host} is not the CONNECT target {target.host}")


def server_name(data: bytes) -> str | None:
    """The name in the hello at the start of `data`. Raises Incomplete or ValueError."""
    rest = _first_message(data)[2 + 32 :]  # version, random
    for width in (1, 2, 1):  # session, cipher suites, compression
        _, rest = _vector(rest, width)
    extensions, rest = _vector(rest, 2) if rest else (b"", b"")
    _end(rest)
    names = []
    while extensions:
        kind, (extension, extensions) = extensions[:2], _vector(extensions[2:], 2)
        if kind == _SERVER_NAME:
            entries, rest = _vector(extension, 2)
            if entries and not entries.startswith(_HOST_NAME):
                raise ValueError("its server name is of an unknown type")
            name, more_names = _vector(entries[1:], 2)
            _end(more_names + rest)
            names.append(name.decode("latin-1"))
    if len(names) > 1:
        raise ValueError("it has two server names")
    return names[0] if names else None


def _first_message(data: bytes) -> bytes:
    """Join records until they hold the first handshake message, and return its body."""
    message, offset = b"", 0
    for _ in range(MAX_RECORDS):
        header = data[offset : offset + 5]
        if header[:1] not in (HANDSHAKE, b""):
            raise ValueError("another kind of record interrupts it")
        end = offset + 5 + int.from_bytes(header[3:])
        if end > MAX_HELLO:
            raise ValueError(f"it is longer than {MAX_HELLO} bytes")
        if end > len(data):
            raise Incomplete
        message, offset = message + data[offset + 5 : end], end
        if len(message) >= (size := 4 + int.from_bytes(message[1:4])):
            if not message.startswith(_CLIENT_HELLO) or len(message) > size:
                raise ValueError("its records hold something else")
            return message[4:]
    raise ValueError(f"it is cut into more than {MAX_RECORDS} records")


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """The field whose length is in the first `width` bytes, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("a field runs past its end")
    return data[width:end], data[end:]


def _end(rest: bytes) -> None:
    if rest:
        raise ValueError("a field has bytes left over")
