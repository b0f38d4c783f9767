"""Puts a stream of files into packs, in bounded memory.

Where a pack ends depends mostly on the paths around it. So an edit changes one pack, and a
project that is stored again after a day's work shares nearly all of them with the last time.
"""

import hashlib
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from orchestrator.guard.files.tree import Entry
from orchestrator.store import packs
from orchestrator.store.store import Shelf

LARGE = 8 * 2**20
"""A file of more bytes than this is streamed into a pack of its own."""

_FULL = 16 * 2**20
_FILES_PER_PACK = 512  # on average

_Waiting = list[tuple[str, int, str, int, int]]


class Packer:
    """A full pack is hashed and written on a second thread while the next one fills."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._entries: dict[str, Entry] = {}
        self._pack = packs.Pack()
        self._waiting: _Waiting = []
        self._writing: Future[None] | None = None

    def add(self, path: str, mode: int, data: bytes) -> None:
        oid, offset = self._pack.add(b"blob", data)
        self._waiting.append((path, mode, oid.hex(), len(data), offset))
        boundary = zlib.crc32(path.encode(errors="surrogateescape")) % _FILES_PER_PACK == 0
        if boundary or len(self._pack) > _FULL:
            self._settle()
            thread = ThreadPoolExecutor(1)
            self._writing = thread.submit(self._write, self._pack, self._waiting)
            thread.shutdown(wait=False)
            self._pack, self._waiting = packs.Pack(), []

    def add_large(self, path: str, mode: int, source: BinaryIO, size: int) -> None:
        draft = self._shelf.draft()
        try:
            with draft.open("w+b") as file:
                oid, offset, index = packs.write_large(source, size, file)
                file.seek(0)
                name = hashlib.file_digest(file, "sha256").hexdigest()
            self._shelf.place(f"{name}.pack", draft)
        finally:
            draft.unlink(missing_ok=True)
        self._shelf.place(f"{name}.idx", index)
        self._entries[path] = Entry(mode, oid.hex(), size, name, offset)

    def finish(self) -> dict[str, Entry]:
        self._settle()
        if self._waiting:
            self._write(self._pack, self._waiting)
        return self._entries

    def _settle(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, pack: packs.Pack, waiting: _Waiting) -> None:
        name = self._shelf.put_pack(pack)
        for path, mode, oid, size, offset in waiting:
            self._entries[path] = Entry(mode, oid, size, name, offset)
