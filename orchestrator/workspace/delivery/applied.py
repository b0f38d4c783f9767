"""What `apply` has done with a run, so that a later one can take up from there.

A record that is lost must not pass for a run that was never applied, so a mark stands beside it.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from orchestrator.errors import SandboxError
from orchestrator.guard.files.tree import Change, same
from orchestrator.store import disk, versioned
from orchestrator.store.saves import Save, changes_from

_FILE, _MARK = "workspace/applied.json", "workspace/applied.1"


@dataclass(frozen=True)
class Applied:
    folders: dict[str, dict[str, Change]] = field(default_factory=dict)
    branches: list[str] = field(default_factory=list)

    @property
    def packs(self) -> set[str]:
        return {new.pack for each in self.folders.values() for _, new in each.values() if new}

    @classmethod
    def read(cls, run_folder: Path, *, unverified: bool = False) -> Self:
        """With `unverified`, a record that is lost counts as empty."""
        if not unverified:
            require_kept(run_folder)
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

    def write(self, run_folder: Path) -> None:
        versioned.write(run_folder / _FILE, vars(self))
        with disk.storing():
            (run_folder / _MARK).touch()


def require_kept(run_folder: Path) -> None:
    if (run_folder / _MARK).exists() and not (run_folder / _FILE).exists():
        raise SandboxError(
            f"Run {run_folder.name} was applied, but the record of where, "
            f"{run_folder / _FILE}, is missing. Restore it, or give `apply --unverified`."
        )


def not_applied(save: Save, folder: Path | None) -> list[str]:
    """The changed paths that no `apply` has brought to this folder as they now are."""
    there = Applied.read(save.run_folder).folders.get(str(folder), {})
    return [
        p for p, (_, new) in save.changes.items() if p not in there or not same(there[p].new, new)
    ]
