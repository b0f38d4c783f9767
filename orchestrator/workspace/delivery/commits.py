"""Makes the commit of a run's changes in a scratch repository, and knows it again later.

A commit depends only on the run, its parent and its message, so `apply --branch` and `push` make
the same one. Each is noted in the run's folder, and a branch gets a further commit only while it
ends in one of those: nobody else's work is ever undone.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import ConfigError
from orchestrator.guard.files import names
from orchestrator.guard.files.tree import Change, ancestors
from orchestrator.guard.remote import is_ref
from orchestrator.store import disk, versioned
from orchestrator.store.saves import Save
from orchestrator.text import one_line, some
from orchestrator.workspace.checkout.git import Git, GitFailed, Scratch
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery import message as messages
from orchestrator.workspace.delivery.adding import Adding
from orchestrator.workspace.delivery.filters import no_branch

log = logging.getLogger(__name__)

_NOTES = "commits"
_UNCOMMITTED = "Record uncommitted edits"


class Made(NamedTuple):
    tip: str | None
    """None if there was nothing to commit."""
    paths: list[str]
    uncommitted: list[str]
    """Files whose uncommitted edits got a commit of their own first."""


@dataclass
class Committer:
    git: Scratch
    repository: Repository
    save: Save
    changes: Mapping[str, Change]
    folder: Path

    def __post_init__(self) -> None:
        for path in self.changes:
            inner = set(self.save.repositories).intersection(ancestors(path))
            if inner or any(map(names.is_git, path.split("/"))):
                raise ConfigError(
                    f"{one_line(path)} is in a submodule or in .git, so a commit cannot hold it. "
                    "Apply the run without --branch."
                )
        if (head := self.save.head) and not contains(self.git, head, head):
            raise ConfigError(
                f"{one_line(str(self.repository.top))} does not have commit {head}, at which the "
                "run began. Fetch it first."
            )
        self._settings = GitSettings.of(self.repository)
        self.adding = Adding(self.git, self._settings, self.save, self.changes, self.folder)

    def made(self, tip: str) -> bool:
        """Whether this run, or one that it resumes, made that commit."""
        start = self.adding.start
        return bool(self._runs_since(tip)[1]) and (not start or contains(self.git, tip, start))

    def commit(self, onto: str | None, message: str | None, trust_filters: bool = False) -> Made:
        """On top of `onto`, which it has `made`, or of the commit that the run began at."""
        git, adding = self.git, self.adding
        before, after = adding.trees(trust_filters)
        seen = _changed(git, before, after)
        if lost := seen.keys() - adding.paths.values():  # a file has taken a folder's place
            why = f"it would delete {some(lost)}, which the sandbox was not given"
            raise no_branch(why, "Resume the run and have it use another name.")
        if unseen := [path for path, in_git in adding.paths.items() if in_git not in seen]:
            log.warning("Not committed, as git ignores it or sees no change: %s.", some(unseen))

        tree = git.line("rev-parse", f"{onto}^{{tree}}") if onto else adding.start_tree
        there = _changed(git, adding.start_tree, tree)
        edits = {
            p: row for p, row in _changed(git, adding.start_tree, before).items() if p not in there
        }
        git.run("read-tree", tree)
        git.rows("update-index", "-z", "--index-info", given=sorted(edits.values()))
        tree = git.line("write-tree", "--missing-ok")
        if not (paths := _changed(git, tree, after)):
            return Made(None, [], [])

        runs = self._runs_since(onto)[0] or [self.save.run_folder]
        when, person = messages.time_of(self.save.run_folder), self._settings.person
        author = git.using(**person("AUTHOR", when), **person("COMMITTER", when))
        parent = ["-p", start] if (start := onto or adding.start) else []
        if edits:  # so that the last commit is the run's work alone
            parent = ["-p", author.line("commit-tree", tree, *parent, "-m", _UNCOMMITTED)]
        text = messages.for_commit(runs, message).encode(errors="replace")
        tip = author.run("commit-tree", after, *parent, stdin=text).decode().strip()
        note(self.save.run_folder, tip)
        spelt = {in_git: path for path, in_git in adding.paths.items()}
        way = self.repository.way_to(self.folder)
        named = [spelt.get(path) or path.removeprefix(way) for path in paths]
        return Made(tip, named, [*edits])

    def _runs_since(self, commit: str | None) -> tuple[list[Path], list[Path]]:
        """The lineage, oldest first: the runs after the one that made `commit`, and the rest."""
        runs = self.save.lineage[::-1]
        done = max((n for n, run in enumerate(runs, 1) if commit in notes_of(run)), default=0)
        return runs[done:], runs[:done]


def note(run_folder: Path, commit: str, **facts: object) -> None:
    file = run_folder / _NOTES / f"{commit}.json"
    with disk.storing():
        file.parent.mkdir(exist_ok=True)
    versioned.write(file, (versioned.read(file) or {}) | facts)


def notes_of(run_folder: Path) -> dict[str, dict[str, Any]]:
    files = sorted((run_folder / _NOTES).glob("*.json"))
    return {file.stem: versioned.read(file) or {} for file in files}


def contains(git: Git, tip: str, commit: str) -> bool:
    with suppress(GitFailed):
        git.run("merge-base", "--is-ancestor", commit, tip)
        return True
    return False


def require_branch_name(name: str) -> None:
    if not is_ref(name) or name == "HEAD":
        raise ConfigError(f"{name!r} is not a valid name for a branch. Choose another.")


def _changed(git: Git, before: str, after: str) -> dict[str, str]:
    """Each path that differs, with the row that gives an index its new state."""
    rows = git.rows("diff-tree", "-r", "-z", before, after)
    pairs = zip(map(str.split, rows[::2]), rows[1::2], strict=True)
    return {path: f"{facts[1]} {facts[3]}\t{path}" for facts, path in pairs}
