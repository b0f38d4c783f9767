"""Tells the host how the workspace differs from what the host knows, and sends files on request.

It decides nothing: the host says which folders to list and which files to read, and checks all that
it gets. It must run on Python 3.8.
"""

from __future__ import annotations

import marshal
import os
import stat
import sys
from _struct import pack, unpack_from

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterable

read, write = sys.stdin.buffer.read, sys.stdout.buffer.write

UNSURE = bytes(24)
CHUNK = 2**20
EVENT_BYTES, MAX_READS = 2**15, 512
# From inotify(7): modify, attrib, close_write, moved_from, moved_to, create and delete.
EVENTS = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
OVERFLOW, UNWATCHED, ONLY_FOLDER, DONT_FOLLOW = 0x4000, 0x8000, 0x1000000, 0x2000000


class Watcher:
    """Notes which names are touched in the folders that it is given, for as long as it can.

    Under runc, its watches count against the machine's fs.inotify limits. A write through a hard
    link from a folder that is not watched is found only by the next look at every file.
    """

    def __init__(self) -> None:
        self.events = -1
        self.folders: dict[int, bytes] = {}

    def start(self) -> None:
        try:
            from ctypes import CDLL
        except ImportError:  # an image with a minimal Python
            return
        self.libc = CDLL(None)
        self.events = self.libc.inotify_init1(os.O_NONBLOCK)

    def add(self, folder: bytes) -> None:
        if self.events >= 0:
            flags = EVENTS | ONLY_FOLDER | DONT_FOLLOW
            number = self.libc.inotify_add_watch(self.events, folder or b".", flags)
            self.folders[number] = folder
            if number < 0 and os.access(folder or b".", os.R_OK):  # the machine has no more to give
                os.close(self.events)
                self.events = -1

    def touched(self, most: int) -> set[bytes] | None:
        """None means that anything may have changed."""
        if self.events < 0:
            return None
        paths: set[bytes] = set()
        sure = True
        for number, mask, name in self.pending():
            if mask & OVERFLOW or len(paths) == most:
                sure = False
            elif mask & UNWATCHED:
                self.folders.pop(number, None)
            elif name and number in self.folders:
                paths.add(os.path.join(self.folders[number], name))
        # A write is noted under the name that it used, and not under the file's others.
        return paths if sure and not any(map(has_other_names, paths)) else None

    def pending(self) -> Iterable[tuple[int, int, bytes]]:
        """gVisor's queue has no end, so this gives it one."""
        for _ in range(MAX_READS):
            try:
                data, offset = os.read(self.events, EVENT_BYTES), 0
            except BlockingIOError:
                return
            while offset < len(data):
                number, mask, _, length = unpack_from("iIII", data, offset)
                offset += 16 + length
                yield number, mask, data[offset - length : offset].rstrip(b"\0")
        yield 0, OVERFLOW, b""


def record(kind: bytes, name: bytes = b"", size: int = 0, signature: bytes = UNSURE) -> None:
    write(pack(">cHQ24s", kind, len(name), size, signature) + name)


def sign(status: os.stat_result) -> bytes:
    """Programs can set a file's mtime, but every write, chmod and rename moves its ctime."""
    return bytes(pack(">QQq", status.st_ino, status.st_size, status.st_ctime_ns))


def list_folder(folder: bytes, known: dict[bytes, bytes], only: bool, watcher: Watcher) -> None:
    """Report the subfolders, the files whose signature is not the known one, and those gone."""
    try:
        if not stat.S_ISDIR(os.lstat(folder or b".").st_mode):
            raise NotADirectoryError
        watcher.add(folder)
        names, above = known if only else os.listdir(folder or b"."), folder and folder + b"/"
        statuses = [(name, status_of(above + name)) for name in names]
    except (FileNotFoundError, NotADirectoryError):
        statuses = []
    except OSError:
        record(b"!")
        return
    for name, status in statuses:
        if status and stat.S_ISDIR(status.st_mode):
            record(b"d", name)
        elif status and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK):
            unchanged = known.pop(name, None) == sign(status)
            if not unchanged:
                record(b"f", name, status.st_size)
    for name in known:
        record(b"-", name)
    record(b".")


def status_of(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def has_other_names(path: bytes) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)


def send_file(path: bytes, known: bytes | None, now: int, most: int = 2**63) -> None:
    """Send a file, unless its mode and git id are the `known` ones, or it is larger than `most`."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(path)
            if announce(b"l", status, now, known, len(target), [target]):
                write(target + b".")
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        record(b"-" if isinstance(error, (FileNotFoundError, NotADirectoryError)) else b"!")
        return
    try:
        status = os.fstat(descriptor)
        kind, size = b"x" if status.st_mode & 0o100 else b"f", status.st_size
        if not stat.S_ISREG(status.st_mode):
            record(b"-")
        elif size > most:
            record(b"?")
        elif announce(kind, status, now, known, size, chunks(descriptor, size)):
            for chunk in chunks(descriptor, size):
                write(chunk)
            write(b"." if os.fstat(descriptor).st_size >= size else b"~")
    finally:
        os.close(descriptor)


def send_touched(paths: set[bytes], room: int, now: int) -> None:
    """Each path, and what is there if that is nothing or fits in `room`, to save being asked."""
    for path in paths:
        record(b"f", path)
        try:
            status = status_of(path)
        except OSError:
            record(b"?")
            continue
        if status is None:
            record(b"-")
        elif stat.S_ISREG(status.st_mode) and status.st_size < room:
            room -= status.st_size
            send_file(path, None, now, status.st_size)
        else:
            record(b"?")
    record(b".")


def announce(
    kind: bytes,
    status: os.stat_result,
    now: int,
    known: bytes | None,
    size: int,
    content: Iterable[bytes],
) -> bool:
    """Send the header. True if the content must follow."""
    # A file could change again within the clock's current tick and look the same afterwards.
    signature = sign(status) if status.st_ctime_ns < now else UNSURE
    if known and known[:9] == pack(">cQ", kind, size):
        from hashlib import sha1

        oid = sha1(b"blob %d\0" % size)
        for chunk in content:
            oid.update(chunk)
        if oid.digest() == known[9:]:
            record(b"=", signature=signature)
            return False
    record(kind, size=size, signature=signature)
    return True


def chunks(descriptor: int, size: int) -> Iterable[bytes]:
    """Exactly `size` bytes, padded if the file has shrunk."""
    for offset in range(0, size, CHUNK):
        length = min(CHUNK, size - offset)
        yield os.pread(descriptor, length, offset).ljust(length, b"\0")


def clock() -> int:
    """The file system's own time, which lags the precise one."""
    try:
        os.utime(".")
        return os.stat(".").st_ctime_ns
    except OSError:
        return 0


def main(root: str) -> None:
    os.chdir(root)
    now, watcher = clock(), Watcher()
    while True:
        request, items = marshal.loads(read(int.from_bytes(read(8), "big")))
        if request == "list":
            for folder, known, only in items:
                list_folder(folder, known, only, watcher)
        elif request == "read":
            for path, known in items:
                send_file(path, known, now)
        elif request == "watch":
            watcher.start()
        elif (paths := watcher.touched(items[0])) is None:
            now = clock()
            record(b"!")
        else:
            send_touched(paths, items[1], now)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(sys.argv[1])
