"""Moves the bytes of one stream between the pipe and a process or a socket, within its credit.

The first process imports it, so it too must start quickly and run on Python 3.8.
"""

import _socket
import os

from orchestrator.wire.frames import (
    CLOSE,
    CREDIT,
    DATA,
    END,
    MAX_DATA,
    WINDOW,
    encode,
    encode_number,
)

SPACE = memoryview(bytearray(WINDOW))


def read(descriptor: int, most: int) -> bytes:
    """`os.read` would map and unmap this much each time, and under gVisor that is slow."""
    return bytes(SPACE[: os.readv(descriptor, [SPACE[:most]])])


def send(frame: bytes) -> None:
    """Blocking is safe: the host always reads, because credit bounds what it must hold."""
    while frame:
        frame = frame[os.write(1, frame) :]


class Copier:
    """Copies between one stream and up to two descriptors."""

    def __init__(
        self, stream: int, source: int, sink: int = -1, socket: "_socket.socket | None" = None
    ) -> None:
        self.id, self.source, self.sink, self.socket = stream, source, sink, socket
        self.credit = WINDOW
        self.consumed = 0
        self.unwritten = bytearray()
        self.host_ended = False
        self.ended = False  # towards the host; whatever else the source gives is thrown away
        self.exited = False
        self.connecting = self.terminal = False
        for descriptor in (source, sink):
            if descriptor >= 0:
                os.set_blocking(descriptor, False)

    def wants_to_read(self) -> bool:
        return self.source >= 0 and (self.credit > 0 or self.ended)

    def read(self) -> None:
        try:
            data = read(self.source, MAX_DATA if self.ended else min(self.credit, MAX_DATA))
        except BlockingIOError:
            if self.exited:  # all that it wrote is sent, but a child still holds its output open
                self.end(END)
            return
        except OSError:
            self.end(CLOSE)
            data = b""
        if not data:
            self.end(END)
            self.close_source()
        elif not self.ended:
            self.credit -= len(data)
            send(encode(DATA, self.id, data))

    def write(self) -> None:
        written = len(self.unwritten)
        try:
            if written and self.sink >= 0:
                written = os.write(self.sink, self.unwritten)
        except BlockingIOError:
            return
        except OSError:
            self.close_sink()
            if self.socket:
                self.ended = True
                send(encode(CLOSE, self.id))
        del self.unwritten[:written]
        self.consumed += written
        if self.consumed >= MAX_DATA:
            send(encode_number(CREDIT, self.id, self.consumed))
            self.consumed = 0
        if self.host_ended and not self.unwritten:
            self.close_sink()

    def end(self, kind: int) -> None:
        if not self.ended:
            self.ended = True
            send(encode(kind, self.id))

    def close_source(self) -> None:
        if not self.socket:
            os.close(self.source)
        self.source = -1

    def close_sink(self) -> None:
        if self.sink >= 0 and self.socket:
            try:  # noqa: SIM105 - contextlib is slow to import
                self.socket.shutdown(_socket.SHUT_WR)
            except OSError:
                pass
        elif self.sink >= 0:
            os.close(self.sink)
        self.sink = -1
