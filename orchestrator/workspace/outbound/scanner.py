"""Asks the sandbox what is in its workspace, and checks every answer before it is used.

The sandbox supplies only single names, and only in folders that the host's own walk has reached.
Nor does it supply a hash: content is hashed here, so it cannot name a file that it does not have.
Only files, links and folders can be expressed at all, and every count and size is bounded.
"""

import os
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import LimitError
from orchestrator.guard.files.tree import EXECUTABLE, FILE, LINK, MAX_PATH, Entry, join
from orchestrator.text import one_line
from orchestrator.workspace.conversation import Conversation, Forged

_RECORD = struct.Struct(">cHQ24s")  # kind, length of the name that follows, size, signature
_MODES = {b"f": FILE, b"x": EXECUTABLE, b"l": LINK}
_KINDS = {mode: kind for kind, mode in _MODES.items()}
_MAX_NAME, _MAX_TARGET = 255, 4095  # Linux's own limits
_NAMES_PER_FILE = 3  # folders, deletions and ignored files are listed too
_BYTES_PER_PATH = 128  # on average; real projects are near half of that
_SPARE_NAMES = 100_000  # so that a low max_files can still choose among many
_MAX_TOUCHED = 5000
_AHEAD_BYTES = 2**16
SLACK = 3
"""Room is given by the sizes in a listing. What is sent may be up to this many times max_size."""
_HASHED_PER_SECOND = 2**23  # far slower than any real machine


class TooManyNames(LimitError):
    def __init__(self, settings: WorkspaceSettings) -> None:
        super().__init__(str(too_much(f"{settings.max_files:,} files", "max_files")))


class Asked(NamedTuple):
    """A question about one folder."""

    signatures: Mapping[str, bytes]
    """By name. A file whose signature is still this one is not listed."""
    only: bool
    """Leave out all other names."""


@dataclass
class Listing:
    folders: list[str] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file or link that is new, or that may have changed."""
    gone: list[str] = field(default_factory=list)


class Reply(NamedTuple):
    """With a mode, `size` bytes of content follow, and then `Scanner.intact` must be called."""

    outcome: str
    """"content", "same", "gone" or "unreadable"."""
    mode: int
    size: int
    signature: bytes


class Scanner:
    def __init__(self, talk: Conversation, settings: WorkspaceSettings) -> None:
        self.talk = talk
        self.ahead: dict[str, tuple[Reply, bytes] | None] = {}
        """The touched paths whose content came along with them. None is for one that is gone."""
        self._settings = settings
        self._names = _most_names(settings)
        self._path_bytes = _BYTES_PER_PATH * self._names
        self._bytes = SLACK * settings.max_size

    def watch(self) -> None:
        """From now on, have the sandbox note what happens in each folder that is listed."""
        self.talk.say(("watch", []))

    def touched(self) -> Sequence[str] | None:
        """The paths that something has happened to since the last time. None if it cannot tell.

        They count only where they name something in a folder that is known already.
        """
        self.talk.say(("touched", (_MAX_TOUCHED, _AHEAD_BYTES)))
        paths: list[str] = []
        room = _AHEAD_BYTES + _MAX_TARGET
        while True:
            kind, length, _, _ = _RECORD.unpack(self.talk.take(_RECORD.size))
            if kind in (b".", b"!") and not length:
                return paths if kind == b"." else None
            if kind != b"f" or len(paths) == _MAX_TOUCHED or length > MAX_PATH + 1 + _MAX_NAME:
                raise Forged("a list of changes that cannot be")
            folder, slash, name = self.talk.take(length).rpartition(b"/")
            if slash and not folder:
                raise Forged("a name that no file can have")
            paths.append(path := join(os.fsdecode(folder), _name(name)))
            kind, _, size, signature = _RECORD.unpack(self.talk.take(_RECORD.size))
            if kind in _MODES:
                if (room := room - size) < 0:
                    raise Forged("more than it was asked for")
                data = self.content(reply := _with_content(kind, size, signature))
                if self.intact():
                    self.ahead[path] = reply, data
            elif kind == b"-":
                self.ahead[path] = None

    def list(self, asked: Mapping[str, Asked]) -> dict[str, Listing | None]:
        """List these folders. None stands for one that is unreadable."""
        found = {folder: self._from_ahead(folder, each) for folder, each in asked.items()}
        asked = {folder: each for folder, each in asked.items() if found[folder] is None}
        questions = [
            (_raw(folder), {_raw(name): each for name, each in signatures.items()}, only)
            for folder, (signatures, only) in asked.items()
        ]
        if questions:
            self.talk.say(("list", questions))
        return found | {folder: self._listing(folder) for folder in asked}

    def _from_ahead(self, folder: str, asked: Asked) -> Listing | None:
        if not asked.only or any(join(folder, name) not in self.ahead for name in asked.signatures):
            return None
        there = {name: self.ahead[join(folder, name)] for name in asked.signatures}
        sizes = {name: each[0].size for name, each in there.items() if each}
        return Listing(files=sizes, gone=[name for name in there if name not in sizes])

    def _listing(self, folder: str) -> Listing | None:
        listing, seen = Listing(), set()
        while True:
            kind, length, size, _ = _RECORD.unpack(self.talk.take(_RECORD.size))
            if kind in (b".", b"!") and not length:
                return listing if kind == b"." else None
            name = _name(self.talk.take(length))
            self._names -= 1
            self._path_bytes -= len(folder) + length
            if self._names < 0 or self._path_bytes < 0:
                raise TooManyNames(self._settings)
            self.talk.keep(200 + 4 * (len(folder) + length))  # at most, as Python objects
            if kind == b"-":
                listing.gone.append(name)
            elif name in seen or kind not in (b"d", b"f"):
                raise Forged("one name twice" if name in seen else "an unknown kind of file")
            elif kind == b"d":
                listing.folders.append(name)
            else:
                listing.files[name] = size
            if kind != b"-":
                seen.add(name)

    def read(self, known: Mapping[str, Entry | None]) -> Iterator[tuple[str, Reply]]:
        """Ask for these files, except where one still is the version given."""
        if not known:
            return
        held = sum(entry.size for entry in known.values() if entry)
        self._bytes += held  # a new version takes the old one's place
        self.talk.allow(held / _HASHED_PER_SECOND)
        self.talk.say(("read", [(os.fsencode(p), e and _describe(e)) for p, e in known.items()]))
        for path, entry in known.items():
            kind, _, size, signature = _RECORD.unpack(self.talk.take(_RECORD.size))
            if kind in _MODES:
                self._bytes -= size
                if self._bytes < 0:
                    what = f"{self._settings.max_size:,} bytes, counting {one_line(path, 80)}"
                    raise too_much(what, "max_size")
                yield path, _with_content(kind, size, signature)
            elif kind == b"=" and entry:
                yield path, Reply("same", 0, 0, signature)
            elif kind in (b"-", b"!"):
                yield path, Reply("gone" if kind == b"-" else "unreadable", 0, 0, signature)
            else:
                raise Forged("an unknown kind of file")

    def content(self, reply: Reply) -> bytes:
        data = self.talk.take(reply.size)
        if reply.mode == LINK and b"\0" in data:
            raise Forged("a link that cannot exist")
        return data

    def intact(self) -> bool:
        """False if the file whose content was just taken shrank as it was sent."""
        return self.talk.take(1) == b"."


def require_few(paths: Collection[str], settings: WorkspaceSettings) -> None:
    """What many looks have gathered must be no more than one may list."""
    most = _most_names(settings)
    if len(paths) > most or sum(map(len, paths)) > _BYTES_PER_PATH * most:
        raise TooManyNames(settings)


def _most_names(settings: WorkspaceSettings) -> int:
    return _NAMES_PER_FILE * settings.max_files + _SPARE_NAMES


def too_much(what: str, setting: str) -> LimitError:
    return LimitError(
        f"The sandbox's changes come to more than {what}, so they were not saved. List generated "
        f"files in .gitignore or workspace.exclude, or raise workspace.{setting}."
    )


def _name(raw: bytes) -> str:
    if len(raw) > _MAX_NAME or raw in (b"", b".", b"..") or b"/" in raw or b"\0" in raw:
        raise Forged("a name that no file can have")
    return os.fsdecode(raw)


def _with_content(kind: bytes, size: int, signature: bytes) -> Reply:
    if kind == b"l" and not 0 < size <= _MAX_TARGET:
        raise Forged("a link that cannot exist")
    return Reply("content", _MODES[kind], size, signature)


def _describe(entry: Entry) -> bytes:
    return struct.pack(">cQ20s", _KINDS[entry.mode], entry.size, bytes.fromhex(entry.oid))


def _raw(path: str) -> bytes:
    return path.encode(errors="surrogateescape")
