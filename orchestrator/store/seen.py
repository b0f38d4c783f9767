"""Remembers where a batch of the user's files was stored, so that the same files are read once.

A note is found by the paths and stamps of a whole batch, and names packs that hold those files and
nothing else. So no pack is reused if one of its files has changed, gone, or is now left out. All in
it was worked out by the host: neither git's index nor its objects are consulted.

It is only a short cut. A note that is damaged, or whose packs are gone, counts as absent, so after
`rm` or `gc` every file is read again. A batch has about 500 files.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from orchestrator.errors import SandboxError
from orchestrator.guard.files.tree import Entry, Tree, encode
from orchestrator.store.baseline import by_pack, from_rows
from orchestrator.store.claims import Claim
from orchestrator.store.shelves import Content

SETTLED = 2 * 10**9
"""Nanoseconds. A file that changed more lately could change again and keep its stamp."""

_SUFFIX = ".seen.1"


def stamp(status: os.stat_result) -> bytes:
    """Programs can set a file's mtime, but every write, chmod and rename moves its ctime."""
    return b"%d %d %d %d %d %d" % (
        *(status.st_dev, status.st_ino, status.st_mode),
        *(status.st_size, status.st_mtime_ns, status.st_ctime_ns),
    )


class Seen:
    """Make it before the first file is read."""

    def __init__(self, claim: Claim) -> None:
        self.content = Content(claim.folder)
        self._claim = claim
        self._device, self._settled = claim.made.st_dev, claim.made.st_ctime_ns - SETTLED

    def is_steady(self, status: os.stat_result) -> bool:
        """Whether any later change will show in this file's stamp.

        Only the store's own file system is believed. Another may have a clock of its own, or no
        real ctime, as FAT and sshfs have none.
        """
        return status.st_dev == self._device and status.st_ctime_ns < self._settled

    def note(self, stamps: Mapping[str, bytes], files: Tree) -> None:
        """The stamps must be steady, and taken from the open files before they were read."""
        path = self._path(stamps.items())
        body = json.dumps(by_pack({each: files[each] for each in stamps})).encode()
        with self._claim.draft() as draft:
            draft.write_bytes(_seal(path, body) + body)
            draft.replace(path)

    def recall(self, stamps: Iterable[tuple[str, bytes]]) -> dict[str, Entry] | None:
        """These very files, whose packs are claimed from now on."""
        path = self._path(stamps)
        try:
            data = path.read_bytes()
            if data[:64] != _seal(path, body := data[64:]):
                return None
            self._claim.keep(rows := json.loads(body))
            for pack in rows:
                self.content.whole(pack)
        except (OSError, SandboxError):
            return None
        return from_rows(rows)

    def _path(self, stamps: Iterable[tuple[str, bytes]]) -> Path:
        key = hashlib.sha256(b"".join([b"%s\0%s\0" % (encode(p), its) for p, its in stamps]))
        return self._claim.folder / (key.hexdigest() + _SUFFIX)


def _seal(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).hexdigest().encode()
