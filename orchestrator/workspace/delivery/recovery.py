"""Brings an apply to its end, whether it succeeded, failed or was killed.

One that had not yet moved its last file is undone, and one that had is finished. So recovery never
puts anything from a sandbox in place, and needs nothing from the run, which may be gone. It can be
killed at any point and started again.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.text import one_line, some
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery import journal as journals
from orchestrator.workspace.delivery import transaction
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.delivery.journal import ApplyJournal, Phase
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)


def recover() -> None:
    """For a command that needs no folder: it waits for nobody, and goes on if this fails."""
    try:
        with journals.lock(wait=False) as ours:
            if ours:
                _recover_all(None)
    except journals.UnreadableJournal:
        raise
    except SandboxError as error:
        log.warning("An interrupted apply cannot be dealt with yet. %s", error)


def require_whole(folder: Path) -> None:
    """Before `folder` is read."""
    if journals.pending():
        with turn(folder):
            pass


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Within this, no other apply is at work, and none is left unfinished in `folder`."""
    with journals.lock(wait=True):
        _recover_all(folder)
        yield


def left_behind(staging: str) -> str:
    """With no journal to check it against, it is only what the workspace claims."""
    return (
        f"An interrupted apply left {one_line(staging)}, which may have the only copy of files of "
        "yours: `paths` in it says where each belongs. Move back those that you miss, then "
        "delete it."
    )


def finish(journal: ApplyJournal, root: Root | None) -> None:
    """End an apply of this process. If it has succeeded, a failure here must not hide that."""
    done = journal.phase is Phase.DONE
    try:
        if remark := _conclude(journal, root):
            log.warning("%s", remark.strip())
    except SandboxError as error:
        if not done:
            raise
        log.warning("The changes were applied, but the run does not record it yet. %s", error)


def _conclude(journal: ApplyJournal, root: Root | None) -> str:
    """End this apply, and its journal. Returns a remark on what stays behind, if anything does."""
    remark = ""
    if root:
        with _mending(journal):
            moving = journal.phase in (Phase.MOVING, Phase.LOST)
            if moving and (left := transaction.undo(root, journal)):
                remark += f" These have changed since, and stay as they are: {some(left)}."
            if not transaction.tidy(root, journal):
                remark += f" Your originals are in {journal.staging}, where `paths` lists them."
    if journal.phase is Phase.DONE:
        record(journal)
    journal.remove()
    return remark


def record(journal: ApplyJournal) -> None:
    """Note an apply that is done, unless its run has been removed. Safe to repeat."""
    if (journal.run_folder / "workspace").is_dir():
        before = Applied.read(journal.run_folder, unverified=True)
        folders = {} if journal.branch else {str(journal.folder): journal.changes}
        branches = dict.fromkeys(filter(None, [*before.branches, journal.branch]))
        Applied(before.folders | folders, list(branches)).write(journal.run_folder)
    # It has finished any earlier apply that could not be undone.
    lost = [file for file in journals.pending() if file.suffix[1:] == Phase.LOST]
    for earlier in () if journal.branch else map(ApplyJournal.read, lost):
        if (earlier.run_folder.name, earlier.folder) == (journal.run_folder.name, journal.folder):
            earlier.remove()


@contextmanager
def _mending(journal: ApplyJournal) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(
            f"An apply to {one_line(str(journal.folder))} is unfinished: {error.strerror}. Mend "
            f"that, and any command ends it. To leave the files as they are, delete {journal.file}."
        ) from None


def _recover_all(needed: Path | None) -> None:
    for file in journals.pending():
        journal = ApplyJournal.read(file)
        folder = journal.folder = _find(journal, needed)
        try:
            _recover(journal)
        except OrchestratorError as error:
            if needed and (needed.is_relative_to(folder) or folder.is_relative_to(needed)):
                raise
            log.warning("%s", error)


def _find(journal: ApplyJournal, needed: Path | None) -> Path:
    """A folder that has moved is known by its inode, once the user names it or works in it."""
    with suppress(OSError):
        near = needed or Path.cwd()
        for folder in (near, *near.parents):
            if os.path.isdir(folder / journal.staging) and folder.stat().st_ino == journal.inode:
                return folder
    return journal.folder


def _recover(journal: ApplyJournal) -> None:
    folder, target = journal.folder, f"the branch {journal.branch} in " if journal.branch else ""
    what = f"interrupted apply of run {journal.run_folder.name} to {target}{one_line(str(folder))}"
    repository = Repository.around(folder) if journal.branch else None
    if repository and repository.has_on_branch(journal.commit, journal.branch):
        journal.advance(Phase.DONE)
    with ExitStack() as stack, _mending(journal):
        root = stack.enter_context(Root(folder)) if folder.is_dir() else None
        phase, staged = journal.phase, root and root.is_folder(journal.staging)
        if staged or phase not in (Phase.MOVING, Phase.LOST):
            verb = "Finished" if phase is Phase.DONE else "Undid"
            log.warning("%s the %s.%s", verb, what, _conclude(journal, root))
        elif phase is Phase.MOVING:
            log.warning(
                "Cannot undo the %s, as %s is not there. If the folder has moved, the next run "
                "or apply there undoes it. If not, applying the run again finishes it.",
                what,
                journal.staging,
            )
            journal.advance(Phase.LOST)
        elif not journal.run_folder.exists():
            journal.remove()
