"""Decides what becomes of one file that both the user and the sandbox may have changed."""

import hashlib
import os
import stat
from dataclasses import dataclass
from typing import Self

from orchestrator.guard.files.tree import LINK, mode_of
from orchestrator.store.packs import object_id
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.nofollow import Root

MAX_SIZE = 2**24
_SECONDS = 20


@dataclass(frozen=True)
class Version:
    mode: int
    data: bytes | None
    """None if it is too large to merge."""
    oid: str

    @classmethod
    def at(cls, root: Root, path: str, status: os.stat_result) -> Self:
        """The file or link at `path`."""
        if stat.S_ISLNK(status.st_mode):
            target = root.target(path)
            return cls(LINK, target, object_id(b"blob", target).hex())
        with root.open(path) as file:
            if status.st_size <= MAX_SIZE:
                data = file.read(status.st_size)
                return cls(mode_of(status.st_mode), data, object_id(b"blob", data).hex())
            start = hashlib.sha1(b"blob %d\0" % status.st_size)
            digest = hashlib.file_digest(file, lambda: start)  # type: ignore[call-overload]
            return cls(mode_of(status.st_mode), None, digest.hexdigest())


@dataclass(frozen=True)
class Merged:
    mode: int
    data: bytes | None
    """None stands for the sandbox's content, as it is."""


def merge(base: Version | None, yours: Version | None, theirs: Version | None) -> Merged | str:
    """The merged file, or why there is none. All three versions differ."""
    if base is None:
        return "you have a different file there"
    if yours is None:
        return "you have deleted it"
    if theirs is None:
        return "the sandbox deleted it, and you have edited it"
    if LINK in (base.mode, yours.mode, theirs.mode):
        return "both changed it, and it is a link"
    mode = theirs.mode if yours.mode == base.mode else yours.mode
    if yours.oid in (base.oid, theirs.oid):
        return Merged(mode, None)
    if base.data is None or yours.data is None or theirs.data is None:
        return "both changed it, and it is too large to merge"
    if theirs.oid == base.oid:
        return Merged(mode, yours.data)
    sides = {"yours": yours.data, "base": base.data, "theirs": theirs.data}
    if any(b"\0" in data for data in sides.values()):
        return "both changed it, and it is binary"
    with Scratch() as git:
        for name, data in sides.items():
            (git.folder / name).write_bytes(data)
        try:
            return Merged(mode, git.run("merge-file", "--stdout", *sides, seconds=_SECONDS))
        except GitFailed:
            return "both changed the same lines"
