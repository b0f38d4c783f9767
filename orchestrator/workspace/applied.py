"""What `apply` has done with a run, so that a later one can take up from there."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from orchestrator.workspace import versioned
from orchestrator.workspace.tree import Change, changes_from


@dataclass(frozen=True)
class Applied:
    folders: dict[str, dict[str, Change]] = field(default_factory=dict)
    branches: list[str] = field(default_factory=list)

    @property
    def packs(self) -> set[str]:
        changes = [change for each in self.folders.values() for change in each.values()]
        return {change.new.pack for change in changes if change.new}

    def write(self, run_folder: Path) -> None:
        versioned.write(run_folder / "workspace/applied.json", vars(self))

    @classmethod
    def read(cls, run_folder: Path) -> Self:
        record = versioned.read(run_folder / "workspace/applied.json")
        if record is None:
            return cls()
        return cls(
            {k: changes_from(rows) for k, rows in record["folders"].items()}, record["branches"]
        )
