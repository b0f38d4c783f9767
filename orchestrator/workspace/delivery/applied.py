"""What `apply` has done with a run, so that a later one can take up from there."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from orchestrator.errors import SandboxError
from orchestrator.guard.files.tree import Change, changes_from
from orchestrator.store import disk, versioned
from orchestrator.workspace.delivery.journal import Journal

_FILE = "workspace/applied.json"
_MARK = "workspace/applied.1"  # empty: it is there to show that the other should be


@dataclass(frozen=True)
class Applied:
    folders: dict[str, dict[str, Change]] = field(default_factory=dict)
    branches: list[str] = field(default_factory=list)

    @property
    def packs(self) -> set[str]:
        changes = [change for each in self.folders.values() for change in each.values()]
        return {change.new.pack for change in changes if change.new}

    @classmethod
    def note(cls, journal: Journal) -> None:
        """Record an apply that is done, unless its run has been removed. Safe to repeat."""
        file = journal.run_folder / _FILE
        if not file.parent.is_dir():
            return
        record = cls.read(journal.run_folder)
        if not journal.branch:
            record.folders[str(journal.folder)] = journal.changes
        elif journal.branch not in record.branches:
            record.branches.append(journal.branch)
        versioned.write(file, vars(record))
        with disk.storing():
            (journal.run_folder / _MARK).touch()

    @staticmethod
    def require_kept(run_folder: Path) -> None:
        if (run_folder / _MARK).exists() and not (run_folder / _FILE).exists():
            raise SandboxError(
                f"Run {run_folder.name} was applied, but the record of where, "
                f"{run_folder / _FILE}, is missing. Restore it, or give `apply --unverified`."
            )

    @classmethod
    def read(cls, run_folder: Path) -> Self:
        file = run_folder / _FILE
        try:
            if (record := versioned.read(file)) is None:
                return cls()
            folders = {folder: changes_from(rows) for folder, rows in record["folders"].items()}
            return cls(folders, list(record["branches"]))
        except (versioned.Damaged, LookupError, TypeError, AttributeError):
            raise SandboxError(
                f"{file} is damaged. Restore it, or delete it and give `apply --unverified`."
            ) from None
