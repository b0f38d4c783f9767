"""The host's own record of what went into a sandbox. Changes are measured against it alone."""

import functools
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field, fields
from typing import Self

from orchestrator.guard.files import names
from orchestrator.guard.files.rules import Outer
from orchestrator.guard.files.tree import LINK, Entry, Tree, folders_above
from orchestrator.store import shelves

Row = tuple[str, int, str, int, int]
"""A file in a pack: its path, mode, id, size and offset."""
Rows = dict[str, list[Row]]


def by_pack(files: Tree) -> Rows:
    rows: Rows = defaultdict(list)
    for path, (mode, oid, size, pack, offset) in files.items():
        rows[pack].append((path, mode, oid, size, offset))
    return dict(rows)


def from_rows(rows: Rows) -> dict[str, Entry]:
    return {
        path: Entry(mode, oid, size, pack, offset)
        for pack, its_rows in rows.items()
        for path, mode, oid, size, offset in its_rows
    }


@dataclass(frozen=True)
class Baseline:
    files: dict[str, Entry] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    """Secrets, and what cannot be copied, each with the reason."""
    ignored: list[str] = field(default_factory=list)
    """A folder stands for all that is in it."""
    scopes: dict[str, list[Outer]] = field(default_factory=dict)
    """The top, and each repository inside, with the patterns that it starts from."""
    pointers: dict[str, str] = field(default_factory=dict)
    """Hooks, and links with held names, each with the path in the folder that it leads to."""
    head: str | None = None
    """The commit that the user had checked out."""
    commit: str | None = None
    """The baseline commit inside. None where there is no repository."""
    git_packs: list[str] = field(default_factory=list)
    """The packs with that commit and its trees, and with the history if it was asked for."""
    shallow: str = ""

    @functools.cached_property
    def rows(self) -> Rows:
        return by_pack(self.files)

    @functools.cached_property
    def parents(self) -> set[str]:
        return folders_above(self.files)

    @functools.cached_property
    def links(self) -> dict[str, Entry]:
        return {path: entry for path, entry in self.files.items() if entry.mode == LINK}

    @functools.cached_property
    def spellings(self) -> dict[str, list[str]]:
        """The files and the folders above them, by folded path."""
        found = defaultdict(list)
        for path in [*self.files, *self.parents]:
            found[names.fold(path)].append(path)
        return dict(found)

    @property
    def has_history(self) -> bool:
        return len(self.git_packs) > 1

    @property
    def packs(self) -> list[str]:
        return list(dict.fromkeys([*self.rows, *self.git_packs]))

    def encode(self) -> bytes:
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        return json.dumps({**record, "files": self.rows}, sort_keys=True).encode()

    @classmethod
    def stored(cls, name: str) -> Self:
        file = shelves.shared() / f"{name}.json"
        data = file.read_bytes() if file.exists() else b""
        if hashlib.sha256(data).hexdigest() != name:
            raise shelves.damaged(file)
        record = json.loads(data)
        record["files"] = from_rows(record["files"])
        record["scopes"] = {
            folder: [Outer(*each) for each in outer] for folder, outer in record["scopes"].items()
        }
        return cls(**record)
