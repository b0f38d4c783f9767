"""The sandbox's workspace as the host saw it at one moment, folder by folder. No I/O.

A picture shares its untouched folders with the one before, so a new one costs what changed.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from orchestrator.guard.files.leftovers import agents_own
from orchestrator.guard.files.rules import Place
from orchestrator.guard.files.tree import Change, Entry, Tree, folders_above, parent


class Known(NamedTuple):
    """A file whose content the host has."""

    entry: Entry
    signature: bytes = b""
    wanted: bool = True
    """Whether it is part of the workspace, and not only an artifact."""
    artifact: bool = False


@dataclass(frozen=True)
class Folder:
    """Each mapping is by whole path. None changes once the picture has been taken."""

    original: Tree = field(default_factory=dict)
    """The files that the baseline has here."""
    files: dict[str, Known] = field(default_factory=dict)
    place: Place = field(default_factory=Place)
    subfolders: dict[str, Place] = field(default_factory=dict)
    """Those that may hold something wanted."""
    unread: dict[str, str] = field(default_factory=dict)
    """What could not be read, and why."""

    @functools.cached_property
    def brought(self) -> dict[str, Known]:
        """What is not the baseline's, or is an artifact."""
        original = self.original
        return {
            path: known
            for path, known in self.files.items()
            if known.entry is not original.get(path) or known.artifact
        }

    @functools.cached_property
    def changes(self) -> dict[str, Change]:
        found = {
            path: Change(self.original[path], None) for path in self.original - self.files.keys()
        }
        for path, known in self.brought.items():
            if known.wanted and known.entry is not self.original.get(path):
                found[path] = Change(self.original.get(path), known.entry)
        return found


@dataclass(frozen=True, eq=False)
class Picture:
    originals: dict[str, Tree]
    """The baseline's files, by folder."""
    folders: dict[str, Folder]
    no_room: dict[str, str] = field(default_factory=dict)
    """What did not fit within the limits, and why."""
    by_setup: Mapping[str, Entry | None] = field(default_factory=dict)
    """What a set-up command changed, as it left it."""
    held: "Picture | None" = None
    """An earlier picture whose changes stand, because no agent has worked since."""

    @classmethod
    def at_start(cls, baseline: Tree, files: Tree, signatures: dict[str, bytes]) -> Self:
        originals: dict[str, dict[str, Entry]] = defaultdict(dict)
        for path, entry in baseline.items():
            originals[parent(path)][path] = entry
        folders = {
            path: Folder(originals[path]) for path in {"", *folders_above([*baseline, *files])}
        }
        for path in filter(None, folders):
            folders[parent(path)].subfolders[path] = Place()
        for path, entry in files.items():
            folders[parent(path)].files[path] = Known(entry, signatures.get(path, b""))
        return cls(dict(originals), folders)

    @functools.cached_property
    def brought(self) -> dict[str, Known]:
        return {p: known for each in self.folders.values() for p, known in each.brought.items()}

    @functools.cached_property
    def packs(self) -> set[str]:
        packs = {known.entry.pack for known in self.brought.values()}
        return packs | self.held.packs if self.held else packs

    @functools.cached_property
    def size(self) -> int:
        return sum(known.entry.size for known in self.brought.values())

    @property
    def changes(self) -> dict[str, Change]:
        if self.held:
            return self.held.changes
        gone = (
            Folder(self.originals[path]) for path in self.originals.keys() - self.folders.keys()
        )
        folders = [*self.folders.values(), *gone]
        found = dict(sorted(item for each in folders for item in each.changes.items()))
        return agents_own(found, self.by_setup) if self.by_setup else found

    @property
    def artifacts(self) -> Tree:
        return {path: known.entry for path, known in self.brought.items() if known.artifact}

    @property
    def unread(self) -> dict[str, str]:
        folders = (self.held or self).folders.values()
        return {path: why for each in folders for path, why in each.unread.items()}
