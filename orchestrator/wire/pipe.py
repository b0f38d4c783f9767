"""The host's end of the pipe: many streams over one, with the other end assumed hostile.

Whatever the guest sends or fails to read, this holds at most one window for each stream and
MAX_UNSENT bytes besides. If many windows are full, it reads on only when the process has room for
them. The first breach of the protocol ends the pipe for good.
"""

from collections.abc import Callable

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

from orchestrator.tasks import Signal, background
from orchestrator.wire import frames
from orchestrator.wire.frames import FrameError
from orchestrator.wire.memory import Allocation, MemoryShare

# Data waits while this much is unsent, whatever credit the guest claims to give.
PAUSE_AT = 2 * frames.WINDOW
# Frames that cannot wait (credit, refusals) reach this only if the guest has stopped reading.
MAX_UNSENT = 16 * frames.WINDOW
# Up to here, what streams hold needs no room in the budget: waiting for it would stall them all.
_UNCOUNTED = 16 * frames.WINDOW
_KEPT_BY_READER = 2 * frames.MAX_DATA  # at most, of what it has read: an HTTP head, say


class Stream(ByteStream):
    """One numbered stream."""

    def __init__(self, pipe: "Pipe", number: int) -> None:
        self.number = number
        self._pipe = pipe
        self._received = bytearray()
        self._uncredited = 0  # read by our side, but not yet reported to the guest
        self._kept = 0
        self._credit = frames.WINDOW
        self._ended = False
        self._broken = False
        self._closed = False
        self._changed = Signal()

    async def receive(self, max_bytes: int = frames.MAX_DATA) -> bytes:
        while not self._received:
            if self._closed:
                raise anyio.ClosedResourceError
            if self._ended:
                raise anyio.EndOfStream
            await self._next_change()
        data = bytes(self._received[:max_bytes])
        del self._received[:max_bytes]
        kept = min(len(data), _KEPT_BY_READER - self._kept)
        self._kept += kept
        self._pipe.count(kept - len(data))
        self._uncredited += len(data)
        if self._uncredited >= frames.MAX_DATA:
            self._pipe.post(frames.encode_number(frames.CREDIT, self.number, self._uncredited))
            self._uncredited = 0
        return data

    async def send(self, item: bytes) -> None:
        sent = 0
        while sent < len(item):
            await self._pipe.room()
            if self._closed:
                raise anyio.ClosedResourceError
            if self._broken or not self._credit:
                await self._next_change()
                continue
            piece = item[sent : sent + min(self._credit, frames.MAX_DATA)]
            self._credit -= len(piece)
            self._pipe.post(frames.encode(frames.DATA, self.number, piece))
            sent += len(piece)

    async def send_eof(self) -> None:
        self._pipe.post(frames.encode(frames.END, self.number))

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        """What was sent still arrives. What has not been read is dropped."""
        if not self._closed:
            self._closed = True
            self._pipe.count(-len(self._received) - self._kept)
            self._received.clear()
            self._changed.notify()
            self._pipe.post(frames.encode(frames.CLOSE, self.number))
            del self._pipe.streams[self.number]

    def take(self, kind: int, payload: bytes) -> None:
        """Take in one frame from the guest."""
        if kind == frames.DATA:
            if self._ended or self._broken:
                raise FrameError("data after the end of a stream")
            if len(self._received) + self._uncredited + len(payload) > frames.WINDOW:
                raise FrameError("more data than it had credit for")
            self._received += payload
            self._pipe.count(len(payload))
        elif kind == frames.CREDIT:
            self._credit += frames.number(payload)
            if self._credit > frames.WINDOW:
                raise FrameError("credit for data that was never sent")
        elif kind == frames.END:
            self._ended = True
        else:
            self._broken = True
        self._changed.notify()

    async def _next_change(self) -> None:
        if self._broken:
            raise anyio.BrokenResourceError
        await self._changed.wait()


class Pipe:
    """Routes frames to their streams, and all other frames to `on_frame`."""

    def __init__(
        self, carrier: ByteStream, on_frame: Callable[[int, int, bytes], None], memory: MemoryShare
    ) -> None:
        self.memory = memory
        self.streams: dict[int, Stream] = {}
        self.ended = anyio.Event()
        self.breach: str | None = None
        """How the guest broke the protocol, if that is why the pipe ended."""
        self._carrier = carrier
        self._on_frame = on_frame
        self._buffered = 0
        self._allocation = Allocation(memory)
        self._unsent = bytearray()
        self._posted, self._drained = Signal(), Signal()

    async def run(self) -> None:
        """Carry frames until the pipe ends."""
        try:
            async with background(self._read, self._write):
                await self.ended.wait()
        finally:
            self.end()

    def open(self, number: int) -> Stream:
        self.streams[number] = Stream(self, number)
        return self.streams[number]

    def count(self, change: int) -> None:
        """The streams hold this many bytes more."""
        self._buffered += change
        self._allocation.shrink(max(0, self._buffered - _UNCOUNTED))

    def post(self, data: bytes) -> None:
        """Queue bytes for the guest. They keep their order, and cancellation cannot cut them."""
        if len(self._unsent) > MAX_UNSENT:
            self.end("requests without reading the answers")
        if not self.ended.is_set():
            self._unsent += data
            self._posted.notify()

    async def room(self) -> None:
        while len(self._unsent) >= PAUSE_AT:
            await self._drained.wait()

    def end(self, breach: str | None = None) -> None:
        if self.ended.is_set():
            return
        self.breach = breach
        self.ended.set()
        self._unsent.clear()
        self._drained.notify()
        for stream in self.streams.values():
            stream.take(frames.CLOSE, b"")

    async def _read(self) -> None:
        decoder = frames.Decoder(frames.MAX_DATA)
        try:
            while True:
                for kind, number, payload in decoder.feed(
                    await self._carrier.receive(2 * frames.MAX_DATA)
                ):
                    if kind < frames.DATA:
                        self._on_frame(kind, number, payload)
                    elif stream := self.streams.get(number):  # else we have closed it
                        stream.take(kind, payload)
                if self._buffered > _UNCOUNTED:
                    await self._allocation.resize(self._buffered - _UNCOUNTED)
                    self.count(0)  # some may have been read meanwhile
                await checkpoint()  # a guest that never pauses must not starve its neighbours
        except FrameError as error:
            self.end(str(error))
        except Exception:
            self.end()  # each back end has its own errors, and its `diagnose` names the cause

    async def _write(self) -> None:
        try:
            while True:
                await self._posted.until(lambda: self._unsent)
                data = bytes(self._unsent)
                self._unsent.clear()
                self._drained.notify()
                await self._carrier.send(data)
        except Exception:
            self.end()
