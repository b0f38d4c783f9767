"""Which runs were attempts at one task: `attempts.json`, in the folder of each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.store import versioned

_FILE = "attempts.json"


@dataclass(frozen=True)
class Race:
    runs: list[str]
    chosen: str
    """The first to verify or, with none, the one that was reported."""

    def write(self, run_folder: Path) -> None:
        versioned.write(run_folder / _FILE, vars(self))

    @classmethod
    def read(cls, run_folder: Path) -> Self | None:
        record = versioned.read(run_folder / _FILE)
        return cls(record["runs"], record["chosen"]) if record else None
