"""What an apply is about to do, kept in the state folder until it is wholly done or undone.

Recovery believes this and nothing in the workspace. A journal is `applying/ID.PHASE`, so the phase
changes by a rename, which works on a full disk. Only whoever has the lock has a live journal.
"""

import fcntl
import json
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from orchestrator.config.paths import home
from orchestrator.errors import SandboxError
from orchestrator.guard.files.names import STAGING_PREFIX
from orchestrator.guard.files.tree import Change
from orchestrator.store import disk
from orchestrator.store.saves import changes_from

log = logging.getLogger(__name__)

VERSION = 1


class Phase(StrEnum):
    STAGING = "staging"  # no file of the user's has been touched
    MOVING = "moving"  # some may have been
    LOST = "lost"  # as MOVING, but the staging folder was not found, and the user knows
    DONE = "done"  # the tree is new; what remains is to record that and tidy up
    UNDONE = "undone"  # the tree is old again; what remains is to tidy up


class ApplyStep(NamedTuple):
    """What one path has before and after, as `transaction` describes it. None is nothing."""

    path: str
    old: str | None
    new: str | None


class UnreadableJournal(SandboxError):
    """There is no telling which folder is half applied."""


@dataclass
class ApplyJournal:
    folder: Path
    run_folder: Path
    inode: int = 0
    """The folder's, by which it is known after a move."""
    steps: list[ApplyStep] = field(default_factory=list)
    changes: dict[str, Change] = field(default_factory=dict)
    """What the run is to record as applied to the folder."""
    branch: str = ""
    commit: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def staging(self) -> str:
        return STAGING_PREFIX + self.id

    @property
    def phase(self) -> Phase:
        """Read from the disk, so that an interrupt cannot leave it out of date."""
        unfiled = Phase.MOVING if self.steps else Phase.STAGING
        return next((phase for phase in Phase if self._file(phase).exists()), unfiled)

    @property
    def file(self) -> Path:
        return self._file(self.phase)

    def write(self) -> None:
        # Relative, so that the state folder may move.
        run = os.path.relpath(self.run_folder.resolve(), home().resolve())
        record = {**vars(self), "version": VERSION, "folder": str(self.folder), "run_folder": run}
        with disk.storing():
            if not _folder().exists():
                _folder().mkdir(0o700)
                disk.sync(home())
            disk.replace_durably(self.file, json.dumps(record).encode())

    def advance(self, phase: Phase) -> None:
        with disk.storing():
            self.file.replace(self._file(phase))
            disk.sync(_folder())

    def remove(self) -> None:
        with disk.storing():
            self.file.unlink(missing_ok=True)

    def _file(self, phase: Phase) -> Path:
        return _folder() / f"{self.id}.{phase}"

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            with disk.storing():
                record = json.loads(file.read_bytes())
            if record["version"] != VERSION:
                raise UnreadableJournal(
                    f"{file} was written by a newer version. Upgrade sandbox-orchestrator."
                )
            return cls(
                Path(record["folder"]),
                home().resolve() / record["run_folder"],
                record["inode"],
                [ApplyStep(*row) for row in record["steps"]],
                changes_from(record["changes"]),
                record["branch"],
                record["commit"],
                file.stem,
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UnreadableJournal(
                f"An interrupted apply cannot be undone, because {file} is damaged. Delete that "
                "file, then finish the apply by running it again. The files that it replaced are "
                f"in {STAGING_PREFIX}{file.stem} in its folder."
            ) from None


def pending() -> list[Path]:
    """To whoever has the lock, these are the journals of applies that were interrupted."""
    return sorted(file for file in _folder().glob("*") if file.suffix[1:] in list(Phase))


@contextmanager
def lock(*, wait: bool) -> Iterator[bool]:
    """One apply or recovery at a time. Gives False if another is at work and `wait` is off."""
    with disk.storing():
        file = (home() / "applying.lock").open("ab")
    with file:
        with disk.storing():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ours = True
            except BlockingIOError:
                if ours := wait:
                    log.info("Waiting for another apply to end.")
                    fcntl.flock(file, fcntl.LOCK_EX)
            for draft in _folder().glob("*.draft") if ours else ():
                draft.unlink()
        yield ours


def _folder() -> Path:
    return home() / "applying"
