"""Changes many files in the user's folder, or none, even if the process dies on the way.

Each step has a numbered slot in a staging folder, which starts with what the path is to hold. The
step swaps the two, and swapping again undoes it. Nothing is ever opened for writing in place, so
neither a symbolic nor a hard link can carry a write elsewhere. The staging folder is part of the
workspace, so an undo takes from it only what has the hash that the journal gives.
"""

import errno
import functools
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from orchestrator.guard.files.tree import EXECUTABLE, FILE, LINK, folders_above, mode_of, parent
from orchestrator.workspace.delivery.journal import Journal, Phase, Step
from orchestrator.workspace.delivery.merge import Version
from orchestrator.workspace.delivery.swap import spare, swap
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)

# Besides these, a path holds a file or a link, which is described by its mode and hash.
FOLDER, _OTHER = "empty folder", "something else"
_SYNCS_AT_ONCE = 32  # a file system commits those that wait together


class Content(NamedTuple):
    mode: int
    oid: str
    pieces: Iterable[bytes]


class Move(NamedTuple):
    """A step as it is planned. For a folder, `old` or `new` is FOLDER."""

    path: str
    old: str | None
    new: Content | str | None
    seen: os.stat_result | None = None
    """The file or link that is there now."""


def describe(mode: int, oid: str) -> str:
    return f"{mode:o} {oid}"


def carry_out(root: Root, journal: Journal, moves: list[Move]) -> None:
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


def undo(root: Root, journal: Journal) -> list[str]:
    """Take back the steps that were taken. Returns the paths that have changed since, and stay."""
    left = []
    with root.inside(journal.staging) as staging:
        for slot, (path, old, new) in reversed(list(_slots(journal))):
            if staging.stat(spare(slot)):
                _mend_swap(staging, slot, root, Step(path, old, new))
            here, there = _holds(root, path), _holds(staging, slot)
            if (here, there) == (new, old) and root.is_folder(parent(path)):
                swap(staging, slot, root, path)
            elif here != old and (there != new or here == new):
                left.append(path)
        _sync_moves(root, staging, journal)
    journal.advance(Phase.UNDONE)
    return left


def tidy(root: Root, journal: Journal) -> bool:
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


def fill(root: Root, files: Mapping[str, tuple[int, Iterable[bytes]]]) -> None:
    """Put each mode and content in an empty scratch folder, where there is nothing to undo."""
    for path in sorted(folders_above(files)):
        with suppress(FileExistsError):  # under another case
            _make(*root.locate(path), FOLDER)
    for path, (mode, pieces) in files.items():
        _make(*root.locate(path), Content(mode, "", pieces))


def _slots(journal: Journal) -> Iterator[tuple[str, Step]]:
    return ((str(number), step) for number, step in enumerate(journal.steps))


def _stage(staging: Root, moves: list[Move]) -> list[Step]:
    folder = staging.folder("")
    listing = "".join(f"{number} {move.path!a}\n" for number, move in enumerate(moves))
    # Hidden from git, so that `git add` or `git stash -u` does not take the originals away.
    _make(folder, ".gitignore", Content(FILE, "", [b"*\n"]))
    _make(folder, "paths", Content(FILE, "", [listing.encode()]))
    steps = [
        Step(path, old, new and _make(folder, str(number), new, seen))
        for number, (path, old, new, seen) in enumerate(moves)
    ]
    with os.scandir(folder) as entries, ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        files = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
        list(threads.map(functools.partial(_sync_file, staging), files))
    _sync(folder)
    return steps


def _make(folder: int, name: str, new: Content | str, like: os.stat_result | None = None) -> str:
    """Describes what it made. A file keeps the permissions and, if it may, the owner of `like`."""
    if isinstance(new, str):
        os.mkdir(name, dir_fd=folder)
        return FOLDER
    if new.mode == LINK:
        os.symlink(b"".join(new.pieces), os.fsencode(name), dir_fd=folder)
        return describe(LINK, new.oid)
    flags, bits = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if new.mode == EXECUTABLE else 0o666
    with open(os.open(name, flags, bits, dir_fd=folder), "wb") as file:
        file.writelines(new.pieces)
        if like and stat.S_ISREG(like.st_mode):
            with suppress(PermissionError):
                os.fchown(file.fileno(), like.st_uid, like.st_gid)
            os.fchmod(file.fileno(), _permissions(like.st_mode, new.mode == EXECUTABLE))
        # Not every file system keeps a mode.
        return describe(mode_of(os.fstat(file.fileno()).st_mode), new.oid)


def _holds(root: Root, path: str) -> str | None:
    if (status := root.stat(path)) is None:
        return None
    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        version = Version.at(root, path, status)
        return describe(version.mode, version.oid)
    return FOLDER if stat.S_ISDIR(status.st_mode) and not root.names(path) else _OTHER


def _is_as_seen(root: Root, path: str, move: Move) -> bool:
    if move.seen is None:
        return _holds(root, path) == move.old
    return _identity(root.stat(path)) == _identity(move.seen)


def _mend_swap(staging: Root, slot: str, root: Root, step: Step) -> None:
    """A swap that took several renames was cut short. Finish it, or take it back."""
    folder, aside = staging.folder(""), _holds(staging, spare(slot))
    if not staging.stat(slot):
        os.rename(spare(slot), slot, src_dir_fd=folder, dst_dir_fd=folder)
    elif aside == _holds(root, step.path) not in (FOLDER, _OTHER):
        os.unlink(spare(slot), dir_fd=folder)
    elif aside in (step.old, step.new) and not root.stat(step.path):
        with suppress(FileNotFoundError):
            swap(staging, spare(slot), root, step.path)


def _keep_originals(root: Root, journal: Journal) -> bool:
    """Drop all that the run made. Says whether anything else is left."""
    kept = False
    with root.inside(journal.staging) as staging:
        for slot, step in _slots(journal):
            for name in (slot, spare(slot)):
                if (there := _holds(staging, name)) == FOLDER:
                    os.rmdir(name, dir_fd=staging.folder(""))
                elif there and there == step.new:
                    os.unlink(name, dir_fd=staging.folder(""))
                elif there:
                    kept = True
    return kept


def _sync_moves(root: Root, staging: Root, journal: Journal) -> None:
    for folder in sorted({parent(step.path) for step in journal.steps}):
        if root.is_folder(folder):
            _sync(root.folder(folder))
    _sync(staging.folder(""))


def _sync_file(staging: Root, name: str) -> None:
    with staging.open(name) as file:
        _sync(file.fileno())


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some shared folders cannot
            raise


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    # Not ctime, which a rename moves.
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)


def _permissions(old: int, executable: bool) -> int:
    old &= 0o777
    if executable == bool(old & 0o100):
        return old
    return old | 0o100 | (old & 0o044) >> 2 if executable else old & 0o666
