"""The frames that carry numbered streams over the pipe. No I/O; the guest runs this file too.

A frame is a kind (1 byte), a stream number (4), a length (4) and that many bytes. Streams that
the host opens are odd and the guest's are even. A side may send WINDOW bytes on a stream and
then waits for CREDIT, so neither ever has to stop reading the pipe and no stream stalls another.
"""

import struct

READY = 1  # guest: I am running
RESIZE = READY  # host: the terminal on this stream now has these rows and columns
SPAWN = 2  # host: start a process, with stdin and stdout on this stream and stderr on the next
SIGNAL = 3  # host: send this signal to the process group
EXIT = 4  # guest: the process ended with this code
LISTEN = 5  # host: accept connections on this loopback port
ACCEPT = 6  # guest: this stream is a new connection to that port
CONNECT = ACCEPT  # host: the same, to a port inside; the guest's first byte says that it is open
DATA = 7
CREDIT = 8  # I have consumed this many bytes
END = 9  # I will send no more data
CLOSE = 10  # I will neither send nor take more data

NO_ROOM = 256  # as the code in EXIT: the process never started, because of the process limit
EVERYONE = 0  # as the stream in SIGNAL: every process that the guest or its commands started

# With the default of 256 streams, the container can park 128 MiB on the host at most.
WINDOW = 512 * 1024
# A quarter of the window, so that data and credit can be under way together.
MAX_DATA = WINDOW // 4

_HEADER = struct.Struct(">BII")
_NUMBER = struct.Struct(">I")


class FrameError(Exception):
    """The other side broke the protocol."""


def encode(kind: int, stream: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, stream, len(payload)) + payload


def encode_number(kind: int, stream: int, number: int) -> bytes:
    return encode(kind, stream, _NUMBER.pack(number))


def number(payload: bytes) -> int:
    if len(payload) != _NUMBER.size:
        raise FrameError("a number of the wrong length")
    return int.from_bytes(payload, "big")


def encode_size(rows: int, columns: int) -> bytes:
    """As the kernel takes it, on the little-endian machines that the binary is made for."""
    return struct.pack("<4H", rows, columns, 0, 0)


def stderr_of(stream: int) -> int:
    return stream + 2


class Decoder:
    """Turns bytes, however they are cut up, into frames. Keeps less than one frame."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._rest = b""

    def feed(self, data: bytes) -> "list[tuple[int, int, bytes]]":
        data = self._rest + data
        frames = []
        start = 0
        while len(data) - start >= _HEADER.size:
            kind, stream, length = _HEADER.unpack_from(data, start)
            if not READY <= kind <= CLOSE:
                raise FrameError(f"a frame of unknown kind {kind}")
            if length > self._max_payload:
                raise FrameError(f"a frame of {length:,} bytes")
            end = start + _HEADER.size + length
            if end > len(data):
                break
            frames.append((kind, stream, data[end - length : end]))
            start = end
        self._rest = data[start:]
        return frames
