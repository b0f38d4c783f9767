"""Tells what set-up left in a workspace from the project's files and the agent's work.

Set-up's account of itself is a claim. It can keep a new path out of a patch, as it could by making
that path, but it can neither replace a file of the project's nor hide a change to one.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from orchestrator.guard.files.tree import (
    Change,
    Entry,
    ancestors,
    decode,
    folders_above,
    join,
    same,
)

Names = Mapping[str, list[str]]
"""The names in each folder that has any. Those of folders end in a slash."""


class Leftovers(NamedTuple):
    kept: frozenset[str] = frozenset()
    """Each stands for all that is below it."""
    in_the_way: tuple[str, ...] = ()
    """The project has something else there, or they would hide the agent's new files."""


def read_names(listing: bytes) -> Names:
    """From `find -printf '%y%P\\0'`. What is not a plain path is passed over."""
    names = defaultdict(list)
    for entry in decode(listing).split("\0"):
        folder, _, name = entry[1:].rpartition("/")
        if name not in ("", ".", "..", ".git"):
            names[folder].append(f"{name}/" if entry[0] == "d" else name)
    return dict(names)


def divide(names: Names, files: Container[str], folders: Container[str]) -> Leftovers:
    """`files` and `folders` are the project's. A folder with no file is left to the agent."""
    kept, in_the_way, shared = set(), [], [""]
    for folder in shared:
        for name in dict.fromkeys(names.get(folder, ())):
            path, is_folder = join(folder, name.rstrip("/")), name.endswith("/")
            if path in files or (path in folders and not is_folder) or name == ".gitignore":
                in_the_way.append(path)
            elif path in folders:
                shared.append(path)
            elif not is_folder or _holds_a_file(names, path):
                kept.add(path)
    return Leftovers(frozenset(kept), tuple(in_the_way))


def _holds_a_file(names: Names, top: str) -> bool:
    below = [top]
    for folder in below:
        for name in dict.fromkeys(names.get(folder, ())):
            if not name.endswith("/"):
                return True
            below.append(join(folder, name[:-1]))
    return False


def agents_own(
    changes: Mapping[str, Change], by_setup: Mapping[str, Entry | None]
) -> dict[str, Change]:
    """Without the files that are still as set-up left them, as far as that leaves a real tree."""
    own = {p: c for p, c in changes.items() if p not in by_setup or not same(by_setup[p], c.new)}
    added = {path for path, change in own.items() if change.new}
    folders = folders_above(added)
    return {
        path: change
        for path, change in changes.items()
        if path in own or path in folders or not added.isdisjoint(ancestors(path))
    }
