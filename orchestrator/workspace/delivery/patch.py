"""Has git write the patch for a set of changes, from two trees that hold only those paths.

The store's own writer makes the trees. Git's index refuses the held paths under .git, and every run
ends by hashing its patch, which `fast-import` would slow by a second process.
"""

import hashlib
import itertools
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path
from typing import IO

from orchestrator.errors import SandboxError
from orchestrator.guard.files.tree import Change, Entry
from orchestrator.store import packs
from orchestrator.store.disk import storing
from orchestrator.store.shelves import Content
from orchestrator.text import one_line
from orchestrator.workspace.checkout.git import GitTooSlow, Scratch

log = logging.getLogger(__name__)

SECONDS = 10.0
"""What comparing lines may take, besides a second for each megabyte."""
_PATIENT_SECONDS = 60.0
_COMMAND = ["diff-tree", "-r", "--patch", "--binary", "--no-renames", "--no-ext-diff"]
# Larger files are written as binary, which takes linear time.
_TEXT_LIMIT, _CAUTIOUS_TEXT_LIMIT = 2**24, 2**15


@contextmanager
def patch_file(changes: Mapping[str, Change], content: Content) -> Iterator[BufferedRandom]:
    with tempfile.TemporaryFile() as file:
        with storing():
            try:
                _write(changes, content, file, _TEXT_LIMIT, SECONDS)
            except GitTooSlow:  # lines can be chosen to collide in git's hash table
                log.warning("Comparing lines took too long, so larger files are shown as binary.")
                file.seek(0)
                file.truncate()
                _write(changes, content, file, _CAUTIOUS_TEXT_LIMIT, _PATIENT_SECONDS)
        file.seek(0)
        yield file


def hash_patch(changes: Mapping[str, Change], content: Content) -> str:
    with patch_file(changes, content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(
    changes: Mapping[str, Change], content: Content, file: IO[bytes], limit: int, seconds: float
) -> None:
    sizes = {path: max(each.size for each in change if each) for path, change in changes.items()}
    for large, attributes in [(False, b""), (True, b"* -diff\n")]:
        if part := {path: changes[path] for path in changes if (sizes[path] > limit) == large}:
            pack = packs.Pack()
            old = packs.add_trees(pack, {path: each.old for path, each in part.items() if each.old})
            new = packs.add_trees(pack, {path: each.new for path, each in part.items() if each.new})
            data, index = pack.finish()
            trees = {"objects/pack/own.pack": bytes(data), "objects/pack/own.idx": index}
            allowed = seconds + sum(sizes[path] for path in part) / 2**20
            with Scratch(files=_packs(part, content), seconds=allowed) as git:
                git.put({**trees, "info/attributes": attributes})
                git.run(*_COMMAND, old.hex(), new.hex(), stdout=file)


def _packs(changes: Mapping[str, Change], content: Content) -> dict[str, Path]:
    """The stored files that let git see both sides of these changes."""
    first: dict[str, Entry] = {}
    for path, change in changes.items():
        for entry in filter(None, change):
            other = first.setdefault(entry.oid, entry)
            pairs = itertools.zip_longest(content.pieces(entry), content.pieces(other))
            if other.pack != entry.pack and any(one != two for one, two in pairs):
                # Git would show one content, and `apply` would write the other.
                raise SandboxError(f"{one_line(path)} is a SHA-1 collision. Discard this run.")
    whole = map(content.whole, {entry.pack for entry in first.values()})
    files = (file for pack in whole for file in (pack, pack.with_suffix(".idx")))
    return {f"objects/pack/{file.name}": file for file in files}
