"""Applies changes to the user's folder. Every file is decided before the first is touched."""

import fcntl
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.guard.files import names, screening
from orchestrator.guard.files.tree import Change, Entry, ancestors, folders_above, join, same
from orchestrator.store import disk
from orchestrator.store.baseline import Baseline
from orchestrator.store.packs import object_id
from orchestrator.store.saves import Save
from orchestrator.text import one_line, some
from orchestrator.workspace.delivery import merge, recovery, transaction
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.delivery.journal import STAGING_PREFIX, Journal, Phase
from orchestrator.workspace.delivery.merge import Merged, Version
from orchestrator.workspace.delivery.transaction import FOLDER, Content, Move
from orchestrator.workspace.nofollow import Root, open_folder

log = logging.getLogger(__name__)


def apply_to_folder(
    save: Save, chosen: Mapping[str, Change], folder: Path, include_held: bool
) -> list[str]:
    with _locked(folder) as root, recovery.turn(folder):
        earlier = _applied_before(save, folder)
        # What was applied earlier and has since been undone in the sandbox is undone here too.
        undone = {p: Change(c.old, c.old) for p, c in earlier.items() if p not in save.changes}
        if undone and not include_held and (held := _held(save, earlier, undone)):
            log.warning("The run undid %s. `apply --include-held` undoes it here.", some(held))
            undone = {path: change for path, change in undone.items() if path not in held}
        still = {path: change for path, change in earlier.items() if path not in undone}
        inode = os.fstat(root.folder("")).st_ino
        journal = Journal(folder, save.run_folder, inode, changes=still | dict(chosen))
        try:
            plan = _Plan(root, save, undone | dict(chosen), earlier)
            _require_no_conflict(root, plan.conflicts)
            if plan.paths:
                _carry_out(root, journal, plan.moves())
            elif save.changes or earlier:
                recovery.record(journal)
        except OSError as error:
            where = f" at {one_line(os.fsdecode(error.filename))}" if error.filename else ""
            raise OrchestratorError(f"Nothing was applied: {error.strerror}{where}.") from None
    return plan.paths


@contextmanager
def _locked(folder: Path) -> Iterator[Root]:
    """Against an apply from another state folder."""
    with open_folder(folder) as root:
        with suppress(OSError):  # not every file system can lock a folder
            fcntl.flock(root.folder(""), fcntl.LOCK_EX)
        yield root


def _require_no_conflict(root: Root, conflicts: dict[str, str]) -> None:
    left = [recovery.left_behind(n) for n in root.names("") if n.startswith(STAGING_PREFIX)]
    if conflicts and left:  # what looks like the user's deletion may be that apply's
        raise OrchestratorError(
            f"Nothing was applied, because of a conflict in {some(list(conflicts))}. {left[0]}"
        )
    if conflicts:
        raise OrchestratorError(
            f"Nothing was applied, because of a conflict in {some(conflicts)}. "
            "Set your own edits aside, or use `apply --branch NAME` and merge with git."
        )
    if left:
        log.warning("%s", left[0])


def _carry_out(root: Root, journal: Journal, moves: list[Move]) -> None:
    try:
        transaction.carry_out(root, journal, moves)
    except BaseException as error:
        # Once the journal says that it is done, a fault of the disk no longer makes it a failure.
        if journal.phase is not Phase.DONE or not isinstance(error, Exception):
            if remark := recovery.conclude(journal, root):
                log.warning("%s", remark.strip())
            raise
    recovery.finish(journal, root)


def _held(save: Save, earlier: dict[str, Change], undone: dict[str, Change]) -> dict[str, str]:
    """Undoing a change is a change like any other."""
    with disk.storing():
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
        self._displaced: dict[str, Move] = {}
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
        yours = status and Version.at(self._root, path, status)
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
        if yours:
            old = transaction.describe(yours.mode, yours.oid)
            self._displaced[path] = Move(path, old, None, status)

    def _status(self, path: str) -> os.stat_result | None:
        """As `Root.stat`, but where case is ignored, a file renamed by case is not there yet."""
        status, twin = self._root.stat(path), self._deleted.get(names.fold(path), path)
        if status and twin != path and self._changes[path].new and status.st_nlink == 1:
            other = self._root.stat(twin)
            return None if other and os.path.samestat(status, other) else status
        return status

    def _version(self, entry: Entry | None) -> Version | None:
        if entry is None:
            return None
        data = self._content.read(entry) if entry.size <= merge.MAX_SIZE else None
        return Version(entry.mode, data, entry.oid)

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
        with os.scandir(self._root.folder(folder)) as listing:
            entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
        for name, is_folder in entries:
            if is_folder:
                yield from self._below(join(folder, name))
            yield join(folder, name), is_folder

    def moves(self) -> list[Move]:
        """One for each path. Folders come and go only while they are empty."""
        arrivals: dict[str, Content | str] = {
            path: FOLDER for path in folders_above(self._writes) if not self._root.is_folder(path)
        }
        arrivals |= {path: self._content_of(path) for path in self._writes}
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

    def _content_of(self, path: str) -> Content:
        merged, new = self._writes[path], self._changes[path].new
        assert new is not None
        if merged.data is None:
            return Content(merged.mode, new.oid, self._content.pieces(new))
        return Content(merged.mode, object_id(b"blob", merged.data).hex(), [merged.data])


def _equal(version: Version | None, entry: Entry | None) -> bool:
    return (version and (version.mode, version.oid)) == (entry and (entry.mode, entry.oid))
