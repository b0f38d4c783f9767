"""Asks the program in the sandbox about its workspace. Each answer passes `guard.files.listing`.

An answer is a run of records. Their kinds are "f", "x" and "l" for a file, an executable and a
link, "d" for a folder, "-" for gone, "=" for unchanged, "!" for cannot tell and "." for the end.
"""

import struct
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from orchestrator.guard.files import listing
from orchestrator.guard.files.listing import MODES, AnswerChecks, Listing
from orchestrator.guard.files.tree import LINK, Entry, encode, join
from orchestrator.store import shelves
from orchestrator.store.packer import LARGE, Packer
from orchestrator.workspace.dialogue import Dialogue

_RECORD = struct.Struct(">cHQ24s")  # kind, length of the name that follows, size, signature
_KINDS = {mode: kind for kind, mode in MODES.items()}
_HASHED_PER_SECOND = 2**23  # far slower than any real machine


class Asked(NamedTuple):
    """A question about one folder."""

    signatures: Mapping[str, bytes]
    """By name. A file whose signature is still this one is not listed."""
    only: bool
    """Leave out all other names."""


class Scanner:
    """For one look."""

    def __init__(self, talk: Dialogue, checks: AnswerChecks) -> None:
        self._talk, self._checks = talk, checks
        # The mode, content and signature that came along with a touched path; None if it is gone.
        self._ahead: dict[str, tuple[int, bytes, bytes] | None] = {}

    def watch(self) -> None:
        """From now on, have the sandbox note what happens in each folder that is listed."""
        self._talk.say(("watch", []))

    def touched(self) -> list[str] | None:
        """The paths that something has happened to since the last time. None if it cannot tell."""
        self._talk.say(("touched", (listing.MAX_TOUCHED, listing.AHEAD_BYTES)))
        paths: list[str] = []
        while True:
            kind, length, _, _ = self._record()
            if kind in b".!" and not length:
                return paths if kind == b"." else None
            paths.append(path := self._checks.touched(kind, self._talk.take(length)))
            kind, _, size, signature = self._record()
            if kind in MODES:
                mode = self._checks.announced(path, kind, size, ahead=True)
                data = self._checks.content(mode, self._talk.take(size))
                if self._intact():
                    self._ahead[path] = mode, data, signature
            elif kind == b"-":
                self._ahead[path] = None

    def list(self, asked: Mapping[str, Asked]) -> dict[str, Listing | None]:
        """List these folders. None stands for one that is unreadable."""
        found = {folder: self._from_ahead(folder, each) for folder, each in asked.items()}
        asked = {folder: each for folder, each in asked.items() if found[folder] is None}
        questions = [
            (encode(folder), {encode(name): each for name, each in signatures.items()}, only)
            for folder, (signatures, only) in asked.items()
        ]
        if questions:
            self._talk.say(("list", questions))
        return found | {folder: self._listing(folder) for folder in asked}

    def heads(self, paths: Collection[str], most: int) -> Iterator[tuple[str, bytes]]:
        """The start of each of these that is a file and can be read."""
        for path, kind, size, _ in self._read(dict.fromkeys(paths)):
            if kind in MODES:
                head = self._talk.take(min(size, most))
                for start in range(len(head), size, LARGE):
                    self._talk.take(min(LARGE, size - start))
                if self._intact() and MODES[kind] != LINK:
                    yield path, head

    def fetch(
        self, versions: Mapping[str, Entry | None], shelf: shelves.Shelf
    ) -> tuple[dict[str, tuple[Entry, bytes]], dict[str, str]]:
        """Store these files, except where one still is the version given.

        Returns each with its signature, and why others could not be read. The rest are gone.
        """
        same, signatures, unread = {}, {}, {}
        with Packer(shelf) as packer:
            for path in versions:
                if sent := self._ahead.get(path):
                    mode, data, signatures[path] = sent
                    packer.add(path, mode, data)
            rest = {path: entry for path, entry in versions.items() if path not in signatures}
            for path, kind, size, signature in self._read(rest):
                signatures[path] = signature
                if kind in MODES:
                    mode = MODES[kind]
                    if size > LARGE:
                        packer.add_large(path, mode, self._talk.replies, size)
                    else:
                        packer.add(path, mode, self._checks.content(mode, self._talk.take(size)))
                    if not self._intact():
                        unread[path] = "it shrank while it was read"
                elif kind == b"!":
                    unread[path] = "it cannot be read"
                elif kind == b"=" and (entry := rest[path]):
                    same[path] = entry
            return {p: (e, signatures[p]) for p, e in (same | packer.finish()).items()}, unread

    def _from_ahead(self, folder: str, asked: Asked) -> Listing | None:
        if not asked.only or any(join(folder, n) not in self._ahead for n in asked.signatures):
            return None
        there = {name: self._ahead[join(folder, name)] for name in asked.signatures}
        sizes = {name: len(each[1]) for name, each in there.items() if each}
        return Listing(files=sizes, gone=[name for name in there if name not in sizes])

    def _listing(self, folder: str) -> Listing | None:
        found = Listing()
        while True:
            kind, length, size, _ = self._record()
            if kind in b".!" and not length:
                return found if kind == b"." else None
            self._checks.listed(found, folder, kind, self._talk.take(length), size)
            self._talk.reserve(200 + 4 * (len(folder) + length))  # at most, as Python objects

    def _read(
        self, versions: Mapping[str, Entry | None]
    ) -> Iterator[tuple[str, bytes, int, bytes]]:
        """Path, kind, size and signature. The caller takes any content, then asks `_intact`."""
        if not versions:
            return
        self._checks.replacing(known := sum(entry.size for entry in versions.values() if entry))
        self._talk.allow(known / _HASHED_PER_SECOND)
        self._talk.say(("read", [(encode(p), e and _describe(e)) for p, e in versions.items()]))
        for path, entry in versions.items():
            kind, _, size, signature = self._record()
            if kind not in (b"-!=" if entry else b"-!"):
                self._checks.announced(path, kind, size)
            yield path, kind, size, signature

    def _record(self) -> tuple[bytes, int, int, bytes]:
        return _RECORD.unpack(self._talk.take(_RECORD.size))

    def _intact(self) -> bool:
        """False if the file whose content was just taken shrank as it was sent."""
        return self._talk.take(1) == b"."


def _describe(entry: Entry) -> bytes:
    return struct.pack(">cQ20s", _KINDS[entry.mode], entry.size, bytes.fromhex(entry.oid))
