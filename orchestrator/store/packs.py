"""Git's pack format, uncompressed, in which all content is stored, sent and handed to git.

One format serves the host's store, the wire and the sandbox's baseline commit, so content is
hashed once, here, and the sandbox runs no git to get its repository. See gitformat-pack(5).

It is written by hand for speed. 20,000 files of 10 kB take 0.65 s of CPU here, 0.9 s with dulwich
1.2 and 5.6 s with `git fast-import`. Their trees take 0.05 s here, and with dulwich 0.11 s after
0.1 s of imports. Dulwich also gives a file of over 64 KiB other bytes, and so its pack a new name.
"""

import hashlib
import itertools
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

from orchestrator.guard.files.tree import Entry, encode, parent

_TYPES = {b"commit": 1, b"tree": 2, b"blob": 3}
_ZLIB_HEADER = b"\x78\x01"
_BLOCK = 0xFFFF  # the most that one stored deflate block holds
_BLOCK_HEADER = struct.Struct("<?HH")  # is it the last; its length; that length inverted
_CHUNK = 16 * _BLOCK


def object_id(kind: bytes, data: bytes) -> bytes:
    digest = hashlib.sha1(b"%s %d\0" % (kind, len(data)))
    digest.update(data)
    return digest.digest()


class Pack:
    """A pack of small objects, built in memory."""

    def __init__(self) -> None:
        self._data = bytearray(_header(0))
        self._places: dict[bytes, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._data)

    def add(self, kind: bytes, data: bytes) -> tuple[bytes, int]:
        """The object's id, and the offset of its first block."""
        oid, opening = object_id(kind, data), _opening(kind, len(data))
        if oid not in self._places:
            packed = b"".join([opening, *_blocks(data, True), zlib.adler32(data).to_bytes(4)])
            self._places[oid] = (len(self._data), zlib.crc32(packed))
            self._data += packed
        return oid, self._places[oid][0] + len(opening)

    def finish(self) -> tuple[bytearray, bytes]:
        """The pack and its index."""
        self._data[:12] = _header(len(self._places))
        checksum = hashlib.sha1(self._data).digest()
        self._data += checksum
        return self._data, _index(self._places, checksum)


def write_large(source: BinaryIO, size: int, pack: BinaryIO) -> tuple[bytes, int, bytes]:
    """Stream one file into a pack of its own. Returns its id and offset, and the pack's index."""
    opening = _opening(b"blob", size)
    oid, checksum = hashlib.sha1(b"blob %d\0" % size), hashlib.sha1(_header(1) + opening)
    adler, crc = 1, zlib.crc32(opening)
    pack.write(_header(1) + opening)
    while size:
        data = source.read(min(size, _CHUNK))
        if not data:
            raise EOFError
        size -= len(data)
        oid.update(data)
        adler = zlib.adler32(data, adler)
        packed = b"".join([*_blocks(data, not size), b"" if size else adler.to_bytes(4)])
        crc = zlib.crc32(packed, crc)
        checksum.update(packed)
        pack.write(packed)
    pack.write(checksum.digest())
    return oid.digest(), 12 + len(opening), _index({oid.digest(): (12, crc)}, checksum.digest())


def read(pack: BinaryIO, entry: Entry) -> Iterator[bytes]:
    """An entry's content in pieces. ValueError at the end unless it matches the entry's id."""
    oid, last = hashlib.sha1(b"blob %d\0" % entry.size), False
    pack.seek(entry.offset)
    while not last and len(header := pack.read(5)) == 5:
        last, length, _ = _BLOCK_HEADER.unpack(header)
        oid.update(data := pack.read(length))
        yield data
    if not last or oid.hexdigest() != entry.oid:
        raise ValueError("the content does not match its hash")


def beginning(descriptor: int, entry: Entry, most: int) -> bytes:
    """The start of an entry's content, unchecked."""
    size, step = min(entry.size, most), _BLOCK_HEADER.size + _BLOCK
    if size <= _BLOCK:
        return os.pread(descriptor, size, entry.offset + _BLOCK_HEADER.size)
    starts = itertools.count(entry.offset + _BLOCK_HEADER.size, step)
    lengths = [min(_BLOCK, size - done) for done in range(0, size, _BLOCK)]
    return b"".join(os.pread(descriptor, length, next(starts)) for length in lengths)


def is_whole(pack: BinaryIO, index: bytes, *, thorough: bool) -> bool:
    """Whether an index is intact and its pack ends as it says. `thorough` reads the whole pack."""
    checksum, body = index[-40:-20], pack.seek(0, os.SEEK_END) - 20
    if body < 0 or hashlib.sha1(index[:-20]).digest() != index[-20:]:
        return False
    pack.seek(0 if thorough else body)
    digest = hashlib.sha1()
    while data := pack.read(min(_CHUNK, body - pack.tell())):
        digest.update(data)
    return pack.read() == checksum and (not thorough or digest.digest() == checksum)


def holds_trees(pack: BinaryIO) -> bool:
    """Whether its first object is a tree, as only in the pack of a baseline's commit."""
    return [byte >> 4 & 7 for byte in pack.read(13)[12:]] == [_TYPES[b"tree"]]


def add_trees(pack: Pack, files: Mapping[str, Entry]) -> bytes:
    """Add a tree object for each folder, and return the top one's id."""
    folders: dict[str, list[tuple[bytes, bytes]]] = defaultdict(list, {"": []})
    for path, entry in files.items():
        folder, _, text = path.rpartition("/")
        name = encode(text)
        folders[folder].append((name, b"%o %s\0%s" % (entry.mode, name, bytes.fromhex(entry.oid))))
    for folder in list(folders):
        while (folder := parent(folder)) not in folders:
            folders[folder] = []
    for folder in sorted(folders, key=len, reverse=True):
        oid, _ = pack.add(b"tree", b"".join(line for _, line in sorted(folders[folder])))
        if folder:
            name = encode(folder.rpartition("/")[2])
            folders[parent(folder)].append((name + b"/", b"40000 %s\0%s" % (name, oid)))
    return oid


def _header(count: int) -> bytes:
    return struct.pack(">4sII", b"PACK", 2, count)


def _opening(kind: bytes, size: int) -> bytes:
    """The type and four bits of the size, then seven bits a byte, then zlib's header."""
    encoded = [_TYPES[kind] << 4 | size & 0x0F]
    size >>= 4
    while size:
        encoded[-1] |= 0x80
        encoded.append(size & 0x7F)
        size >>= 7
    return bytes(encoded) + _ZLIB_HEADER


def _blocks(data: bytes, last: bool) -> Iterable[bytes]:
    # zlib at level 0 writes the same, but clears a quarter of a megabyte for each file first.
    for start in range(0, len(data) or 1, _BLOCK):
        block = data[start : start + _BLOCK]
        final = last and start + _BLOCK >= len(data)
        yield _BLOCK_HEADER.pack(final, len(block), len(block) ^ 0xFFFF)
        yield block


def _index(places: Mapping[bytes, tuple[int, int]], checksum: bytes) -> bytes:
    """Version 2. No object starts past 2 GiB, because large files have packs of their own."""
    oids = sorted(places)
    counts = [0] * 256
    for oid in oids:
        counts[oid[0]] += 1
    index = b"".join(
        [
            struct.pack(">4sI256I", b"\xfftOc", 2, *itertools.accumulate(counts)),
            *oids,
            *(places[oid][1].to_bytes(4) for oid in oids),
            *(places[oid][0].to_bytes(4) for oid in oids),
            checksum,
        ]
    )
    return index + hashlib.sha1(index).digest()
