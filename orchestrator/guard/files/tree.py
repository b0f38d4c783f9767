"""A tree of files as git sees one: paths, three modes and content, with no entries for folders.

A path is relative and joined by slashes, and none of its names is empty, "." or "..".
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

FILE, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000

MAX_PATH = 2048  # half of PATH_MAX, which leaves room for the folder that the tree is put in
MAX_DEPTH = 100  # a walk holds one descriptor and one stack frame for each level

_ENCODING = sys.getfilesystemencoding()


class Entry(NamedTuple):
    """One version of a file, or of a link, whose content is its target."""

    mode: int
    oid: str
    """Git's id for the content."""
    size: int
    pack: str
    offset: int


class Change(NamedTuple):
    """None stands for a file that is absent."""

    old: Entry | None
    new: Entry | None


Tree = Mapping[str, Entry]


def same(one: Entry | None, other: Entry | None) -> bool:
    """Whether two versions are equal, wherever each is stored."""
    return (one and (one.mode, one.oid)) == (other and (other.mode, other.oid))


def mode_of(permissions: int) -> int:
    return EXECUTABLE if permissions & 0o100 else FILE


def encode(path: str) -> bytes:
    """As `os.fsencode`, which a guard cannot import."""
    return path.encode(_ENCODING, "surrogateescape")


def decode(path: bytes) -> str:
    return path.decode(_ENCODING, "surrogateescape")


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, nearest first, without the top one."""
    while path := parent(path):
        yield path


def folders_above(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for folder in set(map(parent, paths)):
        while folder and folder not in found:
            found.add(folder)
            folder = parent(folder)
    return found


def too_long(path: str) -> bool:
    size = len(path) if path.isascii() else len(encode(path))
    return size > MAX_PATH or path.count("/") >= MAX_DEPTH
