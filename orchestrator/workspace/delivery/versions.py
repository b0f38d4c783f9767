"""One version of a file or link, wherever it comes from: the user's disk, a run, or a merge."""

import hashlib
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

from orchestrator.guard.files.tree import EXECUTABLE, LINK, Entry, mode_of
from orchestrator.store.packs import object_id
from orchestrator.store.shelves import Content
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.nofollow import Root

_MAX_MERGED = 2**24


class FileVersion(NamedTuple):
    mode: int
    oid: str
    size: int
    pieces: Iterable[bytes]
    """Those of a stored version can be read once. A file too large to merge has none."""

    @classmethod
    def of(cls, mode: int, data: bytes) -> Self:
        return cls(mode, object_id(b"blob", data).hex(), len(data), [data])

    @classmethod
    def stored(cls, entry: Entry, content: Content) -> Self:
        return cls(entry.mode, entry.oid, entry.size, content.pieces(entry))

    @classmethod
    def at(cls, root: Root, path: str, status: os.stat_result) -> Self:
        if stat.S_ISLNK(status.st_mode):
            return cls.of(LINK, root.target(path))
        with root.open(path) as file:
            if status.st_size <= _MAX_MERGED:
                return cls.of(mode_of(status.st_mode), file.read(status.st_size))
            start = hashlib.sha1(b"blob %d\0" % status.st_size)
            digest = hashlib.file_digest(file, lambda: start)  # type: ignore[call-overload]
            return cls(mode_of(status.st_mode), digest.hexdigest(), status.st_size, ())

    def create(self, folder: int, name: str, like: os.stat_result | None = None) -> Self:
        """Returns what was made. A file keeps the permissions and, if it may, owner of `like`."""
        if self.mode == LINK:
            os.symlink(b"".join(self.pieces), os.fsencode(name), dir_fd=folder)
            return self
        executable = self.mode == EXECUTABLE
        flags, bits = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666
        with open(os.open(name, flags, bits, dir_fd=folder), "wb") as file:
            file.writelines(self.pieces)
            if like and stat.S_ISREG(like.st_mode):
                with suppress(PermissionError):
                    os.fchown(file.fileno(), like.st_uid, like.st_gid)
                os.fchmod(file.fileno(), _permissions(like.st_mode & 0o777, executable))
            # Not every file system keeps a mode.
            return self._replace(mode=mode_of(os.fstat(file.fileno()).st_mode))


def describe(version: FileVersion | Entry | None) -> str | None:
    """Equal for equal versions. Journals store it."""
    return version and f"{version.mode:o} {version.oid}"


class MergeConflict(Exception):
    pass


def merge(
    base: FileVersion | None, yours: FileVersion | None, theirs: FileVersion | None
) -> FileVersion:
    """All three versions differ."""
    if base is None:
        raise MergeConflict("you have a different file there")
    if yours is None:
        raise MergeConflict("you have deleted it")
    if theirs is None:
        raise MergeConflict("the sandbox deleted it, and you have edited it")
    if LINK in (base.mode, yours.mode, theirs.mode):
        raise MergeConflict("both changed it, and it is a link")
    mode = theirs.mode if yours.mode == base.mode else yours.mode
    if yours.oid in (base.oid, theirs.oid):
        return theirs._replace(mode=mode)
    if max(base.size, yours.size, theirs.size) > _MAX_MERGED:
        raise MergeConflict("both changed it, and it is too large to merge")
    if theirs.oid == base.oid:
        return yours._replace(mode=mode)
    return FileVersion.of(mode, merge_lines(*(b"".join(v.pieces) for v in (yours, base, theirs))))


def merge_lines(yours: bytes, base: bytes, theirs: bytes) -> bytes:
    sides = {"yours": yours, "base": base, "theirs": theirs}
    if any(b"\0" in data for data in sides.values()):
        raise MergeConflict("both changed it, and it is binary")
    with Scratch(files=sides, seconds=20) as git, suppress(GitFailed):
        return git.run("merge-file", "--stdout", *sides)
    raise MergeConflict("both changed the same lines")


def _permissions(old: int, executable: bool) -> int:
    if executable == bool(old & 0o100):
        return old
    return old | 0o100 | (old & 0o044) >> 2 if executable else old & 0o666
