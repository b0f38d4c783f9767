"""Has git write the patch for a set of changes, from two trees that hold only those paths."""

import itertools
import logging
from collections.abc import Mapping
from typing import IO

from orchestrator.errors import SandboxError
from orchestrator.guard.files.tree import Change, Entry
from orchestrator.store import packs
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


def lend(git: Scratch, changes: Mapping[str, Change], content: Content) -> None:
    """Let git see both sides of these changes."""
    first: dict[str, Entry] = {}
    for path, change in changes.items():
        for entry in filter(None, change):
            other = first.setdefault(entry.oid, entry)
            pairs = itertools.zip_longest(content.pieces(entry), content.pieces(other))
            if other.pack != entry.pack and any(one != two for one, two in pairs):
                # Git would show one content, and `apply` would write the other.
                raise SandboxError(f"{one_line(path)} is a SHA-1 collision. Discard this run.")
    for name in {entry.pack for entry in first.values()}:
        git.link_pack(content.whole(name))


def write_patch(changes: Mapping[str, Change], content: Content, file: IO[bytes]) -> None:
    """Fill an empty file."""
    try:
        _write(changes, content, file, _TEXT_LIMIT, SECONDS)
    except GitTooSlow:  # lines can be chosen to collide in git's hash table
        log.warning("Comparing lines took too long, so larger files are shown as binary.")
        file.seek(0)
        file.truncate()
        _write(changes, content, file, _CAUTIOUS_TEXT_LIMIT, _PATIENT_SECONDS)


def _write(
    changes: Mapping[str, Change], content: Content, file: IO[bytes], limit: int, seconds: float
) -> None:
    sizes = {path: max(each.size for each in change if each) for path, change in changes.items()}
    for as_binary in (False, True):
        part = {path: changes[path] for path in changes if (sizes[path] > limit) == as_binary}
        if not part:
            continue
        pack = packs.Pack()
        old = packs.add_trees(pack, {path: each.old for path, each in part.items() if each.old})
        new = packs.add_trees(pack, {path: each.new for path, each in part.items() if each.new})
        allowed = seconds + sum(sizes[path] for path in part) / 2**20
        with Scratch() as git:
            lend(git, part, content)
            git.add_pack(pack)
            (git.folder / "info").mkdir()
            (git.folder / "info/attributes").write_text("* -diff\n" if as_binary else "")
            git.run(*_COMMAND, old.hex(), new.hex(), stdout=file, seconds=allowed)
