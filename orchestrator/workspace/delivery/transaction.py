"""Changes many files in the user's folder, or none, even if the process dies on the way.

Each step has a numbered slot in a staging folder, which starts with what the path is to have. The
step swaps the two, and swapping again undoes it. Nothing is ever opened for writing in place, so
neither a symbolic nor a hard link can carry a write elsewhere. The staging folder is part of the
workspace, so an undo takes from it only what has the hash that the journal gives.
"""

import errno
import logging
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from orchestrator.guard.files.tree import FILE, folders_above, parent
from orchestrator.workspace.delivery.journal import ApplyJournal, ApplyStep, Phase
from orchestrator.workspace.delivery.swap import spare, swap
from orchestrator.workspace.delivery.versions import FileVersion, describe
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)

# Besides these, a path has a file or a link, which is described by its mode and hash.
FOLDER, _OTHER = "empty folder", "something else"
_SYNCS_AT_ONCE = 32  # a file system commits those that wait together


class Move(NamedTuple):
    """A step as it is planned. For a folder, `old` or `new` is FOLDER."""

    path: str
    old: str | None
    new: FileVersion | str | None
    seen: os.stat_result | None = None
    """The file or link that is there now."""


def carry_out(root: Root, journal: ApplyJournal, moves: list[Move]) -> None:
    """Each phase is on the disk before the next begins. However it ends, recovery comes next."""
    journal.write()
    os.mkdir(journal.staging, 0o700, dir_fd=root.folder(""))
    with root.inside(journal.staging) as staging:
        journal.steps = _stage(staging, moves)
        _sync(root.folder(""))
        journal.write()
        journal.advance(Phase.MOVING)
        for number, move in enumerate(moves):
            if _is_as_seen(root, move.path, move):
                swap(staging, str(number), root, move.path)
                if _is_as_seen(staging, str(number), move):
                    continue
                swap(staging, str(number), root, move.path)
            raise OSError(errno.EBUSY, "it changed just now", move.path)
        _sync_moves(root, staging, journal)
    journal.advance(Phase.DONE)


def undo(root: Root, journal: ApplyJournal) -> list[str]:
    """Take back the steps that were taken. Returns the paths that have changed since, and stay."""
    left = []
    with root.inside(journal.staging) as staging:
        for number, step in reversed(list(enumerate(journal.steps))):
            slot, (path, old, new) = str(number), step
            if staging.stat(spare(slot)):
                _mend_swap(staging, slot, root, step)
            here, there = _found_at(root, path), _found_at(staging, slot)
            if (here, there) == (new, old) and root.is_folder(parent(path)):
                swap(staging, slot, root, path)
            elif here != old and (there != new or here == new):
                left.append(path)
        _sync_moves(root, staging, journal)
    journal.advance(Phase.UNDONE)
    return left


def tidy(root: Root, journal: ApplyJournal) -> bool:
    """Remove the staging folder. False if it stays, as it has the only copy of a user's file."""
    if not root.is_folder(journal.staging):
        return True
    if journal.phase is Phase.DONE:
        # As git does, remove the folders that deletions have left empty.
        deleted = (step.path for step in journal.steps if step.new is None)
        for path in sorted(folders_above(deleted), reverse=True):
            with suppress(OSError):
                folder, name = root.locate(path)
                os.rmdir(name, dir_fd=folder)
    if journal.phase is Phase.UNDONE and _keep_originals(root, journal):
        return False
    try:
        shutil.rmtree(journal.staging, dir_fd=root.folder(""))
        _sync(root.folder(""))
    except OSError as error:  # the outcome stands, so this must not be reported in its place
        log.warning("Could not remove %s: %s. You may delete it.", journal.staging, error.strerror)
    return True


def _stage(staging: Root, moves: list[Move]) -> list[ApplyStep]:
    folder = staging.folder("")
    listing = "".join(f"{number} {move.path!a}\n" for number, move in enumerate(moves))
    # Hidden from git, so that `git add` or `git stash -u` does not take the originals away.
    FileVersion.of(FILE, b"*\n").create(folder, ".gitignore")
    FileVersion.of(FILE, listing.encode()).create(folder, "paths")
    steps = []
    for number, (path, old, new, seen) in enumerate(moves):
        if isinstance(new, FileVersion):
            new = describe(new.create(folder, str(number), seen))
        elif new == FOLDER:
            os.mkdir(str(number), dir_fd=folder)
        steps.append(ApplyStep(path, old, new))

    def sync_file(name: str) -> None:
        with staging.open(name) as file:
            _sync(file.fileno())

    with os.scandir(folder) as entries, ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        list(threads.map(sync_file, [e.name for e in entries if e.is_file(follow_symlinks=False)]))
    _sync(folder)
    return steps


def _found_at(root: Root, path: str) -> str | None:
    if (status := root.stat(path)) is None:
        return None
    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        return describe(FileVersion.at(root, path, status))
    return FOLDER if stat.S_ISDIR(status.st_mode) and not root.names(path) else _OTHER


def _is_as_seen(root: Root, path: str, move: Move) -> bool:
    if move.seen is None:
        return _found_at(root, path) == move.old
    return _identity(root.stat(path)) == _identity(move.seen)


def _mend_swap(staging: Root, slot: str, root: Root, step: ApplyStep) -> None:
    """A swap that took several renames was cut short. Finish it, or take it back."""
    folder, aside = staging.folder(""), _found_at(staging, spare(slot))
    if not staging.stat(slot):
        os.rename(spare(slot), slot, src_dir_fd=folder, dst_dir_fd=folder)
    elif aside == _found_at(root, step.path) not in (FOLDER, _OTHER):
        os.unlink(spare(slot), dir_fd=folder)
    elif aside in (step.old, step.new) and not root.stat(step.path):
        with suppress(FileNotFoundError):
            swap(staging, spare(slot), root, step.path)


def _keep_originals(root: Root, journal: ApplyJournal) -> bool:
    """Drop all that the run made. Says whether anything else is left."""
    kept = False
    with root.inside(journal.staging) as staging:
        for number, step in enumerate(journal.steps):
            for name in (str(number), spare(str(number))):
                if (there := _found_at(staging, name)) == FOLDER:
                    os.rmdir(name, dir_fd=staging.folder(""))
                elif there and there == step.new:
                    os.unlink(name, dir_fd=staging.folder(""))
                elif there:
                    kept = True
    return kept


def _sync_moves(root: Root, staging: Root, journal: ApplyJournal) -> None:
    for folder in sorted({parent(step.path) for step in journal.steps}):
        if root.is_folder(folder):
            _sync(root.folder(folder))
    _sync(staging.folder(""))


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some shared folders cannot
            raise


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    # Not ctime, which a rename moves.
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)
