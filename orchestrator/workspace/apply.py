"""Applies changes to the user's folder. Every file is decided before the first is touched."""

import fcntl
import hashlib
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.text import one_line
from orchestrator.workspace import merge, names, screening, store
from orchestrator.workspace.applied import Applied
from orchestrator.workspace.baseline import Baseline
from orchestrator.workspace.listing import some
from orchestrator.workspace.merge import Merged, Version
from orchestrator.workspace.nofollow import Root, open_folder
from orchestrator.workspace.packs import object_id
from orchestrator.workspace.saves import Save
from orchestrator.workspace.transaction import Transaction, remove_folder
from orchestrator.workspace.tree import (
    LINK,
    Change,
    Entry,
    ancestors,
    folders_above,
    join,
    mode_of,
    same,
)

log = logging.getLogger(__name__)


def apply_to_folder(
    save: Save, chosen: Mapping[str, Change], folder: Path, include_held: bool
) -> list[str]:
    with open_folder(folder) as root:
        with suppress(OSError):  # not every file system can lock a folder
            fcntl.flock(root.folder(""), fcntl.LOCK_EX)
        earlier = _applied_before(save, folder)
        # What was applied earlier and has since been undone in the sandbox is undone here too.
        undone = {p: Change(c.old, c.old) for p, c in earlier.items() if p not in save.changes}
        if undone and not include_held and (held := _held(save, earlier, undone)):
            log.warning("The run undid %s. `apply --include-held` undoes it here.", some(held))
            undone = {path: change for path, change in undone.items() if path not in held}
        try:
            plan = _Plan(root, save, undone | dict(chosen), earlier)
            if plan.conflicts:
                raise OrchestratorError(
                    f"Nothing was applied, because of a conflict in {some(plan.conflicts)}. "
                    "Set your own edits aside, or use `apply --branch NAME` and merge with git."
                )
            if plan.paths:
                plan.carry_out()
        except OSError as error:
            where = f" at {one_line(os.fsdecode(error.filename))}" if error.filename else ""
            raise OrchestratorError(f"Nothing was applied: {error.strerror}{where}.") from None
        if save.changes or earlier:
            record = Applied.read(save.run_folder)
            still = {path: change for path, change in earlier.items() if path not in undone}
            record.folders[str(folder)] = still | dict(chosen)
            try:
                record.write(save.run_folder)
            except SandboxError as error:
                log.warning("The changes were applied, but the run does not record it. %s", error)
    return plan.paths


def _held(save: Save, earlier: dict[str, Change], undone: dict[str, Change]) -> dict[str, str]:
    """Undoing a change is a change like any other."""
    with store.storing():
        baseline = Baseline.stored(save.baseline) if save.baseline else Baseline()
        backwards = {path: Change(earlier[path].new, earlier[path].old) for path in undone}
        return screening.screen(baseline, backwards, save.content.read)


def _applied_before(save: Save, folder: Path) -> dict[str, Change]:
    """What this run, or else the nearest that it resumes, last applied to this folder."""
    records = (Applied.read(run).folders for run in save.lineage)
    return next((each[str(folder)] for each in records if str(folder) in each), {})


class _Plan:
    def __init__(
        self, root: Root, save: Save, changes: dict[str, Change], earlier: dict[str, Change]
    ) -> None:
        self._root, self._content, self._changes = root, save.content, changes
        self.conflicts: dict[str, str] = {}
        self._displaced: dict[str, os.stat_result] = {}
        self._writes: dict[str, Merged] = {}
        self._deleted = {names.fold(p): p for p, change in changes.items() if change.new is None}
        for path, (old, new) in sorted(changes.items()):
            self._decide(path, [old, *([earlier[path].new] if path in earlier else [])], new)
        for path in self._writes:
            if blocker := self._blocker(path):
                self.conflicts[path] = f"{blocker} is in the way"
        self.paths = sorted(self._writes.keys() | self._displaced)

    def _decide(self, path: str, bases: list[Entry | None], new: Entry | None) -> None:
        status = self._status(path)
        if status and stat.S_ISDIR(status.st_mode):
            status = None  # `_blocker` looks inside
        if status and not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            self.conflicts[path] = "it is not a regular file here"
            return
        yours = status and self._read(path, status)
        if _equal(yours, new):
            return
        outcome: Merged | str | None = Merged(new.mode, None) if new else None
        if not any(_equal(yours, base) for base in bases):
            if same(bases[-1], new):
                return  # it was applied before, and the user has worked on it since
            outcome = merge.merge(self._version(bases[-1]), yours, self._version(new))
        if isinstance(outcome, str):
            self.conflicts[path] = outcome
            return
        if yours and yours.data is not None and outcome == Merged(yours.mode, yours.data):
            return
        if outcome:
            self._writes[path] = outcome
        if status:
            self._displaced[path] = status

    def _status(self, path: str) -> os.stat_result | None:
        """As `Root.stat`, but where case is ignored, a file renamed by case is not there yet."""
        status, twin = self._root.stat(path), self._deleted.get(names.fold(path), path)
        if status and twin != path and self._changes[path].new and status.st_nlink == 1:
            other = self._root.stat(twin)
            return None if other and os.path.samestat(status, other) else status
        return status

    def _read(self, path: str, status: os.stat_result) -> Version:
        if stat.S_ISLNK(status.st_mode):
            target = self._root.target(path)
            return Version(LINK, target, object_id(b"blob", target).hex())
        with self._root.open(path) as file:
            if status.st_size <= merge.MAX_SIZE:
                data = file.read(status.st_size)
                return Version(mode_of(status.st_mode), data, object_id(b"blob", data).hex())
            start = hashlib.sha1(b"blob %d\0" % status.st_size)
            digest = hashlib.file_digest(file, lambda: start)  # type: ignore[call-overload]
            return Version(mode_of(status.st_mode), None, digest.hexdigest())

    def _version(self, entry: Entry | None) -> Version | None:
        if entry is None:
            return None
        data = self._content.read(entry) if entry.size <= merge.MAX_SIZE else None
        return Version(entry.mode, data, entry.oid)

    def _blocker(self, path: str) -> str | None:
        """A file or link that stays where this path needs a folder, or in a folder it replaces."""
        if status := self._root.stat(path):
            inside = self._files_in(path) if stat.S_ISDIR(status.st_mode) else ()
            return next((each for each in inside if each not in self._displaced), None)
        for folder in ancestors(path):
            if status := self._root.stat(folder):
                clear = stat.S_ISDIR(status.st_mode) or folder in self._displaced
                return None if clear else folder
        return None

    def _files_in(self, folder: str) -> Iterator[str]:
        with os.scandir(self._root.folder(folder)) as listing:
            entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
        for name, is_folder in entries:
            yield from self._files_in(join(folder, name)) if is_folder else [join(folder, name)]

    def carry_out(self) -> None:
        with Transaction(self._root) as transaction:
            for path, merged in self._writes.items():
                new = self._changes[path].new
                assert new is not None
                content = self._content.pieces(new) if merged.data is None else [merged.data]
                transaction.stage(path, merged.mode, content, self._displaced.get(path))
            transaction.set_aside(self._displaced)
            transaction.put_in_place()
        # As git does, remove the folders that deletions have left empty.
        for folder in sorted(folders_above(self._displaced.keys() - self._writes), reverse=True):
            with suppress(OSError):
                remove_folder(self._root, folder)


def _equal(version: Version | None, entry: Entry | None) -> bool:
    return (version and (version.mode, version.oid)) == (entry and (entry.mode, entry.oid))
