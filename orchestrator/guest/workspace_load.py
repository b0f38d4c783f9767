"""Unpacks the host's packs into a folder, and makes the folder a git repository.

The packs are already git's, so they are kept as they come and no git is run. This is on the warm
start path, so it imports next to nothing, and an image has no dulwich. It must run on Python 3.8.

It writes the index itself: for 20,000 files that takes 0.15 s of CPU, against 0.9 s for
`git read-tree` and `git update-index --refresh`, which hash every file again.
"""

from __future__ import annotations

import marshal
import os
import sys
from _struct import pack

LINK = 0o120000
CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
WHOLE = 2**25  # a larger pack holds one file, or none, and is streamed
STEP = 2**18
LOW_BITS = 0xFFFFFFFF

read = sys.stdin.buffer.read
read_some = sys.stdin.buffer.readinto1  # type: ignore[union-attr]
space = bytearray()  # reused for each pack: fresh memory costs more than the copy into it


def write(path: bytes, data: bytes | memoryview, mode: int = 0o644) -> None:
    with open(os.open(path, CREATE, mode), "wb") as file:
        file.write(data)


def write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def unpack(size: int, keep: bytes | None, rows: list[tuple[bytes, int, int]]) -> None:
    """Write out the files of the pack that comes next on stdin, each as soon as it is here.

    To read all of it first would leave the host and the engine idle while the files are written.
    """
    if size > WHOLE:
        stream(size, keep, rows)
        return
    space.extend(bytes(max(0, size - len(space))))
    data, here = memoryview(space)[:size], 0
    copy = os.open(keep, CREATE, 0o444) if keep else None

    def wait_for(end: int) -> None:
        nonlocal here
        while here < end:
            count = read_some(data[here : here + STEP])
            if not count:
                raise EOFError
            if copy is not None:
                write_all(copy, data[here : here + count])
            here += count

    for path, mode, offset in rows:
        blocks, last = [], 0
        while not last:  # stored deflate blocks: a flag, the length twice, the bytes
            start = offset + 5
            wait_for(start)
            last, offset = data[offset], start + (data[offset + 1] | data[offset + 2] << 8)
            blocks.append(data[start:offset])
        wait_for(offset)
        if mode == LINK:
            os.symlink(b"".join(blocks), path)
            continue
        descriptor = os.open(path, CREATE, mode & 0o777)
        for block in blocks:
            write_all(descriptor, block)
        os.close(descriptor)
    wait_for(size)
    if copy is not None:
        os.close(copy)


def stream(size: int, keep: bytes | None, rows: list[tuple[bytes, int, int]]) -> None:
    with open(keep or os.devnull, "wb") as copy:

        def take(count: int) -> bytes:
            nonlocal size
            size -= count
            data = read(count)
            copy.write(data)
            return data

        for path, mode, offset in rows[:1]:
            take(offset)
            with open(os.open(path, CREATE, mode & 0o777), "wb") as file:
                last = 0
                while not last:
                    last, low, high, _, _ = take(5)
                    file.write(take(low | high << 8))
        while size:
            take(min(size, 2**20))
    for path, mode, _ in rows[1:]:
        import shutil

        shutil.copyfile(rows[0][0], path)
        os.chmod(path, mode & 0o777)


def remove(path: bytes) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


class Index:
    """Git's index (gitformat-index(5)). It is made pack by pack, while the next is on its way."""

    def __init__(self) -> None:
        self.entries: dict[bytes, bytes] = {}
        self.facts: list[tuple[int, int, int]] = []

    def add(self, tracked: list[tuple[bytes, int, bytes]], present: bool) -> None:
        for path, mode, oid in tracked:
            numbers = (0, 0, 0, 0, 0, 0, mode, 0, 0, 0)
            if present:
                status = os.lstat(path)
                numbers = (
                    *divmod(status.st_ctime_ns, 10**9),
                    *divmod(status.st_mtime_ns, 10**9),
                    *(status.st_dev & LOW_BITS, status.st_ino & LOW_BITS, mode),
                    *(status.st_uid, status.st_gid, status.st_size & LOW_BITS),
                )
                self.facts.append((status.st_ino, status.st_size, status.st_ctime_ns))
            padding = bytes(8 - (62 + len(path)) % 8)
            self.entries[path] = pack(">10I20sH", *numbers, oid, len(path)) + path + padding

    def finish(self) -> bytes:
        """Write it, and return a signature for each file that is present, in the order added."""
        header = pack(">4sII", b"DIRC", 2, len(self.entries))
        data = b"".join([header, *map(self.entries.__getitem__, sorted(self.entries))])
        write(b".git/index", data + sha1(data))
        # A file could change again within the clock's current tick and look the same afterwards.
        now = os.stat(b".git/index").st_ctime_ns
        return b"".join(pack(">QQq", *its) if its[2] < now else bytes(24) for its in self.facts)


def sha1(data: bytes) -> bytes:
    try:
        from _sha1 import sha1  # type: ignore[import-not-found]
    except ImportError:
        from hashlib import sha1  # loads OpenSSL, which takes longer than all the rest
    return bytes(sha1(data).digest())


def widen_stdin() -> None:
    """With the usual 64 KiB, the guest and this program spend their time waking each other."""
    try:
        import fcntl

        fcntl.fcntl(0, 1031, 2**20)  # F_SETPIPE_SZ, which has a name only from Python 3.10
    except (ImportError, OSError):
        pass


def main(root: str) -> None:
    os.umask(0o022)
    widen_stdin()
    os.makedirs(root, exist_ok=True)
    os.chdir(root)
    index = Index()
    while True:
        step, *arguments = marshal.loads(read(int.from_bytes(read(8), "big")))
        if step == "folders":
            for folder in arguments[0]:
                if not os.path.isdir(folder):
                    os.mkdir(folder)
        elif step == "remove":
            for path in arguments[0]:
                remove(path)
        elif step == "file":
            write(*arguments)
        elif step == "pack":
            unpack(*arguments)
        elif step == "track":
            index.add(*arguments)
        else:
            sys.stdout.buffer.write((index.finish() if step == "index" else b"") + b".")
            sys.stdout.buffer.flush()
            os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
