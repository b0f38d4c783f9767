"""Puts a stream of files into packs, in bounded memory.

Where a pack ends depends mostly on the paths around it. So an edit changes one pack, and a
project that is stored again after a day's work shares nearly all of them with the last time.
"""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, Self

from orchestrator.guard.files.tree import Entry
from orchestrator.store import packs, shelves

LARGE = 8 * 2**20
"""A file of more bytes than this is streamed into a pack of its own."""

_FULL = 16 * 2**20
_FILES_PER_PACK = 512  # on average

_Waiting = list[tuple[str, int, str, int, int]]


def ends_pack(path: str) -> bool:
    return zlib.crc32(path.encode(errors="surrogateescape")) % _FILES_PER_PACK == 0


class Packer:
    """Full packs are hashed and written on a second thread while the next ones fill."""

    def __init__(self, shelf: shelves.Shelf) -> None:
        self._shelf, self._thread = shelf, ThreadPoolExecutor(1)
        self._entries: dict[str, Entry] = {}
        self._pack = packs.Pack()
        self._waiting: _Waiting = []
        self._writing: dict[Future[None], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def add(self, path: str, mode: int, data: bytes) -> None:
        oid, offset = self._pack.add(b"blob", data)
        self._waiting.append((path, mode, oid.hex(), len(data), offset))
        if ends_pack(path) or len(self._pack) > _FULL:
            self.cut()

    def cut(self) -> None:
        """What is added next goes into another pack."""
        if self._waiting:
            size = len(self._pack)
            self._wait_until(_FULL - size)
            self._writing[self._thread.submit(self._write, self._pack, self._waiting)] = size
            self._pack, self._waiting = packs.Pack(), []

    def add_large(self, path: str, mode: int, source: BinaryIO, size: int) -> None:
        with self._shelf.draft() as draft:
            with draft.open("wb") as file:
                oid, offset, index = packs.write_large(source, size, file)
            name = self._shelf.put_pack(draft, index)
        self._entries[path] = Entry(mode, oid.hex(), size, name, offset)

    def finish(self) -> dict[str, Entry]:
        self._wait_until(0)
        if self._waiting:
            self._write(self._pack, self._waiting)
        return self._entries

    def _wait_until(self, most: int) -> None:
        """No more than this many bytes are still to be written."""
        while self._writing and sum(self._writing.values()) > most:
            del self._writing[oldest := next(iter(self._writing))]
            oldest.result()

    def _write(self, pack: packs.Pack, waiting: _Waiting) -> None:
        name = self._shelf.put_pack(*pack.finish())
        for path, mode, oid, size, offset in waiting:
            self._entries[path] = Entry(mode, oid, size, name, offset)
