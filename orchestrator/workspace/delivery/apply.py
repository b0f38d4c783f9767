"""Applies changes to the user's folder. Every file is decided before the first is touched."""

import fcntl
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.guard.files import names
from orchestrator.guard.files.tree import Change, Entry, ancestors, folders_above, join, same
from orchestrator.store import disk
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save
from orchestrator.store.shelves import Content
from orchestrator.text import one_line, some
from orchestrator.workspace.delivery import recovery, transaction
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.delivery.held import held_back
from orchestrator.workspace.delivery.journal import ApplyJournal, Phase
from orchestrator.workspace.delivery.transaction import FOLDER, Move
from orchestrator.workspace.delivery.versions import FileVersion, MergeConflict, describe, merge
from orchestrator.workspace.nofollow import Root, open_folder

log = logging.getLogger(__name__)


def apply_to_folder(
    save: Save, chosen: dict[str, Change], folder: Path, include_held: bool
) -> list[str]:
    with open_folder(folder) as root:
        with suppress(OSError):  # not every file system can lock a folder
            fcntl.flock(root.folder(""), fcntl.LOCK_EX)  # against another state folder's apply
        with recovery.turn(folder):
            # What this run, or else the nearest that it resumes, last applied here.
            records = (Applied.read(run, unverified=True).folders for run in save.lineage)
            earlier = next((each[str(folder)] for each in records if str(folder) in each), {})
            undone = _undone(save, earlier, include_held)
            still = {path: change for path, change in earlier.items() if path not in undone}
            inode = os.fstat(root.folder("")).st_ino
            journal = ApplyJournal(folder, save.run_folder, inode, changes=still | chosen)
            try:
                outcome = _Outcome(root, save.content, undone | chosen, earlier)
                _require_no_conflict(root, outcome.conflicts)
                if outcome.paths:
                    _carry_out(root, journal, outcome.moves())
                elif save.changes or earlier:
                    recovery.record(journal)
            except OSError as error:
                where = f" at {one_line(os.fsdecode(error.filename))}" if error.filename else ""
                raise OrchestratorError(f"Nothing was applied: {error.strerror}{where}.") from None
    return outcome.paths


def _undone(save: Save, earlier: dict[str, Change], include_held: bool) -> dict[str, Change]:
    """What was applied and has since been undone in the sandbox. It is screened like any change."""
    back = {p: Change(new, old) for p, (old, new) in earlier.items() if p not in save.changes}
    held = {}
    if back and not include_held:
        with disk.storing():
            baseline = Baseline.stored(save.baseline) if save.baseline else Baseline()
            held = held_back(baseline, back, save.content)
    if held:
        log.warning("The run undid %s. `apply --include-held` undoes it here.", some(held))
    return {path: Change(old, old) for path, (_, old) in back.items() if path not in held}


def _require_no_conflict(root: Root, conflicts: dict[str, str]) -> None:
    staged = (name for name in root.names("") if name.startswith(names.STAGING_PREFIX))
    left = [recovery.left_behind(name) for name in staged]
    if conflicts:
        mend = "Set your own edits aside, or use `apply --branch NAME` and merge with git."
        # What looks like the user's deletion may be that of the apply that left a folder.
        which, mend = (some(list(conflicts)), left[0]) if left else (some(conflicts), mend)
        raise OrchestratorError(f"Nothing was applied, because of a conflict in {which}. {mend}")
    if left:
        log.warning("%s", left[0])


def _carry_out(root: Root, journal: ApplyJournal, moves: list[Move]) -> None:
    try:
        transaction.carry_out(root, journal, moves)
    except Exception:
        if journal.phase is not Phase.DONE:  # from then on, a fault of the disk is no failure
            raise
    finally:
        recovery.finish(journal, root)


class _Outcome:
    """What becomes of each path, given what the user has there now."""

    def __init__(
        self,
        root: Root,
        content: Content,
        changes: Mapping[str, Change],
        earlier: Mapping[str, Change],
    ) -> None:
        self._root, self._content, self._changes = root, content, changes
        self.conflicts: dict[str, str] = {}
        self._displaced: dict[str, Move] = {}
        self._writes: dict[str, FileVersion] = {}
        self._deleted = {names.fold(p): p for p, change in changes.items() if change.new is None}
        for path, (old, new) in sorted(changes.items()):
            try:
                self._decide(path, old, earlier[path].new if path in earlier else old, new)
            except MergeConflict as conflict:
                self.conflicts[path] = str(conflict)
        for path in self._writes:
            if blocker := self._blocker(path):
                self.conflicts[path] = f"{blocker} is in the way"
        self.paths = sorted(self._writes.keys() | self._displaced)

    def _decide(self, path: str, old: Entry | None, last: Entry | None, new: Entry | None) -> None:
        """`last` is what an earlier apply brought, or else `old`."""
        status = self._status(path)
        if status and stat.S_ISDIR(status.st_mode):
            status = None  # `_blocker` looks inside
        if status and not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            raise MergeConflict("it is not a regular file here")
        yours = status and FileVersion.at(self._root, path, status)
        base, result = (each and FileVersion.stored(each, self._content) for each in (last, new))
        if describe(yours) == describe(new):
            return
        if describe(yours) not in (describe(old), describe(last)):
            if same(last, new):
                return  # it was applied before, and the user has worked on it since
            if (result := merge(base, yours, result)) == yours:
                return
        if result:
            self._writes[path] = result
        if yours:
            self._displaced[path] = Move(path, describe(yours), None, status)

    def _status(self, path: str) -> os.stat_result | None:
        """As `Root.stat`, but where case is ignored, a file renamed by case is not there yet."""
        status, twin = self._root.stat(path), self._deleted.get(names.fold(path), path)
        if status and twin != path and self._changes[path].new and status.st_nlink == 1:
            other = self._root.stat(twin)
            return None if other and os.path.samestat(status, other) else status
        return status

    def _blocker(self, path: str) -> str | None:
        """A file or link that stays where this path needs a folder, or in a folder it replaces."""
        if status := self._root.stat(path):
            inside = self._below(path) if stat.S_ISDIR(status.st_mode) else ()
            files = (each for each, is_folder in inside if not is_folder)
            return next((each for each in files if each not in self._displaced), None)
        for folder in ancestors(path):
            if status := self._root.stat(folder):
                clear = stat.S_ISDIR(status.st_mode) or folder in self._displaced
                return None if clear else folder
        return None

    def _below(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each path, and whether it is a folder. A folder comes after what is in it."""
        for path in [join(folder, name) for name in self._root.names(folder)]:
            if is_folder := self._root.is_folder(path):
                yield from self._below(path)
            yield path, is_folder

    def moves(self) -> list[Move]:
        """One for each path. Folders come and go only while they are empty."""
        needed = (path for path in folders_above(self._writes) if not self._root.is_folder(path))
        arrivals = dict.fromkeys(needed, FOLDER) | self._writes
        moves = [move for path, move in self._displaced.items() if path not in arrivals]
        for path, new in sorted(arrivals.items()):
            if path in self._displaced:
                moves.append(self._displaced[path]._replace(new=new))
            elif self._root.is_folder(path):
                moves += [Move(each, FOLDER, None) for each, folder in self._below(path) if folder]
                moves.append(Move(path, FOLDER, new))
            else:
                moves.append(Move(path, None, new))
        return moves
