"""Keeps a file in the shared store for as long as a claim names it.

A run's claim is a file in its folder, which only saves working out what the run needs. A living
process's is one that it keeps locked. A name is claimed before its file is looked for, and never
while a sweep is under way.
"""

import fcntl
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import SandboxError
from orchestrator.store import packs
from orchestrator.store.baseline import Baseline
from orchestrator.store.disk import replace_durably, storing
from orchestrator.store.saves import Save
from orchestrator.store.shelves import Shelf, prune, shared

RUN_CLAIM = "workspace/claim"  # within a run's folder
_CLAIM = re.compile(rb"(?:[0-9a-f]{64}\n)+")


class Claim(Shelf):
    """Adds files to the shared store, and keeps them there until released or collected."""

    def __init__(self) -> None:
        super().__init__(shared())
        with _turn(fcntl.LOCK_SH):
            path = self.folder / f"{self._id}.claim"
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self.made = os.fstat(self._file)
        """Tells the store's file system, and the time by its clock."""
        self.release = weakref.finalize(self, _release, self._file, path)

    def keep(self, names: Iterable[str]) -> None:
        with _turn(fcntl.LOCK_SH):
            os.write(self._file, _lines(names))

    def _place(self, path: Path, content: bytes | bytearray | Path) -> None:
        self.keep([path.stem])
        super()._place(path, content)


def claim_for_run(run_folder: Path, name: str, packs: list[str]) -> None:
    """The run keeps this baseline from now on."""
    replace_durably(run_folder / RUN_CLAIM, _lines([name, *packs]))


def sweep(runs: Path) -> int:
    """Delete what no run in `runs` and no living process needs. Returns the bytes freed."""
    if not shared().exists():
        return 0
    with storing(), _turn(fcntl.LOCK_EX):
        # Living claims first: a process lets go of its own only after its run's is written.
        needed = {"lock"}
        for claim in shared().glob("*.claim"):
            with suppress(FileNotFoundError), claim.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    needed.update([claim.stem, *file.read().split()])
        for folder in runs.glob("*/workspace"):
            needed.update(needed_by(folder.parent))
        return prune(shared(), needed)


def needed_by(run_folder: Path) -> list[str]:
    """Raises if the claim is damaged and the save or the baseline is too."""
    with suppress(FileNotFoundError):
        if _CLAIM.fullmatch(claim := (run_folder / RUN_CLAIM).read_bytes()):
            names = claim.decode().split()
            # The pack of the baseline's commit is named last, so this claim was not cut short.
            with (shared() / f"{names[-1]}.pack").open("rb") as last:
                if packs.holds_trees(last):
                    return names
    try:
        name = (Save.read(run_folder) or Save(run_folder)).baseline
        return [name, *Baseline.stored(name).packs] if name else []
    except SandboxError as error:
        raise SandboxError(
            f"Nothing says which stored files run {run_folder.name} needs. {error} "
            f"`orchestrator rm {run_folder.name}` gives them up."
        ) from None


def require_content(save: Save) -> None:
    """Raise unless all that a sandbox would be loaded with is intact."""
    with storing():
        names = Baseline.stored(save.baseline).packs if save.baseline else []
        for name in {*names, *(new.pack for _, new in save.changes.values() if new)}:
            save.content.whole(name, thorough=True)


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


@contextmanager
def _turn(kind: int) -> Iterator[None]:
    with (shared() / "lock").open("ab") as lock:
        fcntl.flock(lock, kind)
        yield


def _release(descriptor: int, path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)
