"""Commits changes to a new branch of the user's repository, leaving its files and index alone.

The commits are made in a scratch repository, so none of the user's hooks or signing programs runs.
Theirs gains one ref and the objects that it leads to, and only once nothing is left to refuse.
"""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.files import names
from orchestrator.guard.files.tree import Change, ancestors
from orchestrator.store.saves import Save
from orchestrator.text import one_line, some
from orchestrator.workspace.checkout.git import Git, GitFailed
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery import recovery
from orchestrator.workspace.delivery.adding import Adding
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.delivery.filters import no_branch
from orchestrator.workspace.delivery.journal import ApplyJournal, Phase

log = logging.getLogger(__name__)

# Or after a power cut the branch could name objects that never reached the disk.
_DURABLY = ("-c", "core.fsync=loose-object,reference", "-c", "core.fsyncMethod=batch")
_UNCOMMITTED = "Record uncommitted edits"


def commit_to_branch(
    save: Save, changes: Mapping[str, Change], folder: Path, branch: str, trust_filters: bool
) -> list[str]:
    """The branch starts at the commit that was checked out when the files went in, if any."""
    repository = Repository.around(folder)
    if repository is None:
        raise ConfigError(
            f"{one_line(str(folder))} is not in a git repository. Leave out --branch."
        )
    objects = repository.objects("--branch")
    for path in changes:
        inner = set(save.repositories).intersection(ancestors(path))
        if inner or any(map(names.is_git, path.split("/"))):
            raise ConfigError(
                f"{one_line(path)} is in a submodule or in .git, so a commit cannot hold it. "
                "Apply the run without --branch."
            )
    if not changes:
        return []
    settings = GitSettings.of(repository)
    recovery.require_whole(folder)
    Applied.read(save.run_folder, unverified=True)  # if it is damaged, say so before all else
    with repository.lent() as git:
        _require_new(git, branch)
        adding = Adding(git, settings, save, changes, folder)
        before, after = adding.trees(trust_filters)
        committed = _differences(git, before, after, adding.paths)
        if unseen := changes.keys() - committed:
            log.warning("Not committed, as git ignores it or sees no change: %s.", some(unseen))
        if not committed:
            return []

        author = git.using(**settings.person("AUTHOR"), **settings.person("COMMITTER"))
        parent = ["-p", adding.start] if adding.start else []
        # Uncommitted edits to these files get a commit of their own, so the last is the run's.
        if before != adding.start_tree:
            parent = ["-p", author.line("commit-tree", before, *parent, "-m", _UNCOMMITTED)]
        message = f"Apply sandbox run {save.run_folder.name}"
        tip = author.line("commit-tree", after, *parent, "-m", message)

        with tempfile.TemporaryFile() as pack:
            wanted = f"{tip}\n^{adding.start}\n" if adding.start else f"{tip}\n"
            git.run("pack-objects", "--revs", "--stdout", stdin=wanted.encode(), stdout=pack)
            pack.seek(0)
            theirs = git.using(GIT_OBJECT_DIRECTORY=str(objects))
            theirs.run(*_DURABLY, "unpack-objects", stdin=pack)
        _make_branch(git, ApplyJournal(folder, save.run_folder, branch=branch, commit=tip))
    return committed


def _make_branch(git: Git, journal: ApplyJournal) -> None:
    """Git makes a ref in one step. The journal is for the run's record of it."""
    ref = f"refs/heads/{journal.branch}"
    with recovery.turn(journal.folder):
        journal.write()
        try:
            git.run(*_DURABLY, "update-ref", "--no-deref", ref, journal.commit, "")
        except GitFailed:
            journal.remove()
            raise
        journal.advance(Phase.DONE)
        recovery.finish(journal, None)


def _require_new(git: Git, branch: str) -> None:
    try:
        git.run("check-ref-format", "--branch", branch)
    except GitFailed:
        raise ConfigError(f"{branch!r} is not a valid name for a branch. Choose another.") from None
    if git.run("for-each-ref", f"refs/heads/{branch}"):
        raise ConfigError(f"The branch {branch!r} exists already. Choose another name.")


def _differences(git: Git, before: str, after: str, paths: Mapping[str, str]) -> list[str]:
    """A file put in a folder's place would take with it what the sandbox was never given."""
    listed = set(git.rows("diff-tree", "-r", "-z", "--name-only", before, after))
    if lost := listed.difference(paths.values()):
        why = f"it would delete {some(lost)}, which the sandbox was not given"
        raise no_branch(why, "Resume the run and have it use another name.")
    return [path for path, in_git in paths.items() if in_git in listed]
