"""What a run keeps of its workspace, under `workspace/` in the run's folder.

A save is one small file that is replaced whole, and only once the packs that it names are on
disk. So whenever a process dies, the last save is complete.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.guard.files.tree import Change, Entry, Tree, same
from orchestrator.store import shelves, versioned

VERSION = 2  # the first had no `left_out` and no `checkpoint`


def packs_of(run_folder: Path) -> Path:
    return run_folder / "workspace" / "packs"


def compare(old: Tree, new: Tree) -> dict[str, Change]:
    paths = [path for path, entry in new.items() if old.get(path) is not entry]
    pairs = {path: Change(old.get(path), new.get(path)) for path in [*paths, *old.keys() - new]}
    return {path: pairs[path] for path in sorted(pairs) if not same(*pairs[path])}


def changes_from(rows: Mapping[str, Any]) -> dict[str, Change]:
    """Changes as JSON gives them back."""
    return {path: Change(*(row and Entry(*row) for row in pair)) for path, pair in rows.items()}


class Checkpoint(NamedTuple):
    """How far a run's conversations had come when its files were looked at."""

    calls: list[str]
    """The ids of the tool calls that had ended. All that they did is in the files."""
    exact: bool
    """Whether the files hold no more: no call was under way, or missing from the transcript."""


@dataclass(frozen=True)
class Save:
    run_folder: Path
    folder: Path | None = None
    """The user's folder."""
    baseline: str | None = None
    head: str | None = None
    repositories: list[str] = field(default_factory=list)
    """Submodules and other repositories inside the folder."""
    resumes: list[str] = field(default_factory=list)
    """The ids of the runs that this one carries on from, nearest first."""
    changes: dict[str, Change] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    artifacts: dict[str, Entry] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Work in the sandbox that is not in this save, each with the reason."""
    checkpoint: Checkpoint | None = None
    """None in a run's last save, which is made once its agents have stopped."""
    version: int = VERSION

    @property
    def lineage(self) -> list[Path]:
        """The folders of this run and of those that it resumes."""
        return [self.run_folder, *(self.run_folder.with_name(run) for run in self.resumes)]

    @property
    def content(self) -> shelves.Content:
        return shelves.Content(*map(packs_of, self.lineage), shelves.shared())

    @property
    def packs(self) -> set[str]:
        entries = [*(change.new for change in self.changes.values()), *self.artifacts.values()]
        return {entry.pack for entry in entries if entry}

    def write(self) -> None:
        record = {**vars(self), "folder": self.folder and str(self.folder)}
        del record["run_folder"]
        versioned.write(self.run_folder / "workspace/save.json", record, VERSION)

    @classmethod
    def read(cls, run_folder: Path) -> Self | None:
        record = versioned.read(run_folder / "workspace/save.json", VERSION)
        if record is None:
            return None
        record["folder"] = record["folder"] and Path(record["folder"])
        record["changes"] = changes_from(record["changes"])
        record["artifacts"] = {path: Entry(*row) for path, row in record["artifacts"].items()}
        if "checkpoint" not in record:
            record["version"] = 1
        elif record["checkpoint"]:
            record["checkpoint"] = Checkpoint(*record["checkpoint"])
        return cls(run_folder, **record)
