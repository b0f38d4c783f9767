"""Commits changes to a branch of the user's repository, leaving its files and index alone.

The commits are made in a scratch repository, so none of the user's hooks or signing programs runs.
Theirs gains one ref and the objects that it leads to, and only once nothing is left to refuse.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.files.tree import Change
from orchestrator.store.saves import Save
from orchestrator.text import one_line
from orchestrator.workspace.checkout.git import Git, GitFailed
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery import recovery
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.delivery.commits import Committer, require_branch_name
from orchestrator.workspace.delivery.journal import ApplyJournal, Phase

# Or after a power cut the branch could name objects that never reached the disk.
_DURABLY = ("-c", "core.fsync=loose-object,reference", "-c", "core.fsyncMethod=batch")


def commit_to_branch(
    save: Save,
    changes: Mapping[str, Change],
    folder: Path,
    branch: str,
    trust_filters: bool,
    message: str | None,
) -> list[str]:
    """A new branch starts at the commit that was checked out when the files went in, if any."""
    repository = Repository.around(folder)
    if repository is None:
        raise ConfigError(
            f"{one_line(str(folder))} is not in a git repository. Leave out --branch."
        )
    objects = repository.objects("--branch")
    require_branch_name(branch)
    if not (changes or save.resumes):
        return []
    recovery.require_whole(folder)
    Applied.read(save.run_folder, unverified=True)  # if it is damaged, say so before all else
    with repository.lent() as git:
        committer = Committer(git, repository, save, changes, folder)
        tip = _tip(git, branch)
        if tip and not committer.made(tip):
            raise ConfigError(
                f"The branch {branch!r} exists already, and does not end in a commit of this run "
                "or of one that it resumes. Choose another name."
            )
        made = committer.commit(tip, message, trust_filters)
        if made.tip is None:
            return []
        if tip and branch in repository.branches_in_use():
            raise ConfigError(
                f"The branch {branch!r} is checked out, and its files would not follow a new "
                "commit. Switch to another branch first."
            )
        with tempfile.TemporaryFile() as pack:
            had = tip or committer.adding.start
            wanted = f"{made.tip}\n^{had}\n" if had else f"{made.tip}\n"
            git.run("pack-objects", "--revs", "--stdout", stdin=wanted.encode(), stdout=pack)
            pack.seek(0)
            theirs = git.using(GIT_OBJECT_DIRECTORY=str(objects))
            theirs.run(*_DURABLY, "unpack-objects", stdin=pack)
        journal = ApplyJournal(folder, save.run_folder, branch=branch, commit=made.tip)
        _make_branch(git, journal, tip or "")
    return made.paths


def _make_branch(git: Git, journal: ApplyJournal, before: str) -> None:
    """Git moves a ref in one step. The journal is for the run's record of it."""
    ref = f"refs/heads/{journal.branch}"
    with recovery.turn(journal.folder):
        journal.write()
        try:
            git.run(*_DURABLY, "update-ref", "--no-deref", ref, journal.commit, before)
        except GitFailed:
            journal.remove()
            raise
        journal.advance(Phase.DONE)
        recovery.finish(journal, None)


def _tip(git: Git, branch: str) -> str | None:
    """Refs below the name are listed too, and with them there can be no such branch."""
    row = git.line("for-each-ref", "--format=%(objectname) %(refname)", f"refs/heads/{branch}")
    return row.removesuffix(f" refs/heads/{branch}") or None
