"""Pushes a run's commit to a branch of a remote. Nothing else leaves, and nothing is forced.

The work is done in a scratch repository, so the checkout gains no ref, and none of its hooks or
settings has a say beyond the remote's address.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.guard.files.tree import Change
from orchestrator.guard.remote import Remote
from orchestrator.store import disk
from orchestrator.store.saves import Save
from orchestrator.text import one_line, some
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.network import Network
from orchestrator.workspace.checkout.repository import Repository, peek
from orchestrator.workspace.delivery.commits import Committer, contains

_HEADS = "refs/heads/"
_BY_HAND = "Use `apply --branch`, and push that with your own git."


@dataclass(frozen=True)
class Destination:
    remote: Remote
    branch: str
    base: str | None
    """The branch to merge it into, if the user has named one."""
    needs_base: bool


@dataclass(frozen=True)
class Push:
    """A commit that is ready to go, and what there is to know before it does."""

    commit: str
    send: Callable[[], None] | None
    """None if the branch ends in it already."""
    base: str | None
    subjects: dict[str, str]
    """Of each commit since the one that the run began at, oldest first."""
    published: dict[str, Change]
    altered: list[str]
    """Changes that the commit lacks, or has in another form."""
    unlike: list[str]
    """A folder's files that went into the sandbox otherwise than its commit has them."""


def repository_of(folder: Path | None) -> Repository:
    if not (repository := folder and Repository.around(folder)):
        raise ConfigError("The run's workspace is no git URL or checkout, so it cannot be pushed.")
    return repository


def remote_of(repository: Repository | None, named: str) -> Remote:
    """The remote at this URL or path, or the checkout's of this name."""
    if "/" in named or ":" in named:
        return Remote.parse(named) or Remote(f"file://{os.path.abspath(named)}")
    values = GitSettings.of(repository).values if repository else {}
    if not (url := values.get(f"remote.{named}.pushurl") or values.get(f"remote.{named}.url")):
        raise ConfigError(f"The workspace has no remote {named!r}. Give a URL with --remote.")
    if not (remote := Remote.parse(url)) or remote.is_local:
        raise ConfigError(
            f"The workspace's remote {named!r} is on this machine, where a push would run its "
            f"hooks. If you trust it, give its path: --remote {one_line(url, 200)}"
        )
    return remote


@contextmanager
def prepared(
    save: Save, changes: Mapping[str, Change], at: Path | None, to: Destination, message: str | None
) -> Iterator[Push]:
    """`at` is where the run's files came from, or a checkout of its URL."""
    repository = repository_of(at)
    if not (start := save.head):
        raise ConfigError(f"The run's files came from no commit. {_BY_HAND}")
    shallow = peek(repository.common, "shallow", 2**20)
    with disk.storing(), Scratch(files={"shallow": shallow} if shallow else {}) as git:
        git.borrow(repository.objects("push"))
        committer = Committer(git, repository, save, changes, at or repository.top)
        if filtered := committer.adding.filtered:
            raise ConfigError(f"A git filter, such as LFS's, stores {some(filtered)}. {_BY_HAND}")
        git.run("update-ref", "refs/start", start)  # so that only what is newer is fetched
        there = _There(git, Network(git.folder, to.remote), to, repository.branch())
        tip = there.tips.get(to.branch)
        if to.branch == there.default:
            raise ConfigError(f"{to.branch!r} is the default branch. Choose a new name.")
        if tip and tip != start and not committer.made(tip):
            raise ConfigError(
                f"The branch {to.branch!r} has commits that this run has not seen, and a push "
                f"never forces. Choose another name, or run from {to.remote.url}#{to.branch}."
            )
        base = there.base(start, came_from_it=save.folder is None)
        made = committer.commit(None if tip == start else tip, message)
        if made.uncommitted:
            why = f"The run began from your uncommitted edits to {some(made.uncommitted)}"
            raise ConfigError(f"{why}, which this would publish. {_BY_HAND}")
        if (commit := made.tip or tip or start) == start:
            raise OrchestratorError("There is nothing to push: git sees no change.")
        log = git.rows("log", "-z", "--reverse", "--format=%H %s", commit, f"^{start}")
        yield Push(
            commit,
            partial(there.push, commit) if made.tip else None,
            base,
            subjects={row[:40]: row[41:] for row in log},
            published=committer.adding.since_start(),
            altered=committer.adding.altered_in(commit),
            unlike=committer.adding.unlike_start() if save.folder else [],
        )


class _There:
    """The branch, and those that it might be merged into, as the remote has them now."""

    def __init__(self, git: Scratch, network: Network, to: Destination, local: str | None) -> None:
        self._git, self._network, self._to, url = git, network, to, to.remote.url
        rows = self._run("ls-remote", "--symref", "--", url, "HEAD", f"{_HEADS}*").splitlines()
        refs = {name: value for value, _, name in (row.partition("\t") for row in rows[::-1])}
        self.default = refs.get("HEAD", "").partition(f"ref: {_HEADS}")[2]
        likely = [to.base] if to.base else [to.remote.ref or local, self.default]
        self._bases = [b for b in likely if b and b != to.branch and _HEADS + b in refs]
        if to.base and not self._bases:
            raise ConfigError(f"--base must be another branch of {url}, and {to.base!r} is not.")
        wanted = [name for name in {to.branch, *self._bases} if _HEADS + name in refs]
        specs = [f"{_HEADS}{name}:refs/there/{name}" for name in wanted]
        if specs:
            self._run("fetch", "--quiet", "--no-tags", "--no-auto-gc", "--", url, *specs)
        self.tips = {name: git.line("rev-parse", f"refs/there/{name}") for name in wanted}

    def base(self, start: str, *, came_from_it: bool) -> str | None:
        """Raises if the push would publish commits of the user's along with the run's."""
        having = [name for name, tip in self.tips.items() if contains(self._git, tip, start)]
        fitting = [name for name in self._bases if name in having]
        if not fitting and (self._to.base or self._to.branch in having):
            fitting = self._bases
        if not (having or came_from_it) or (self._to.needs_base and not fitting):
            raise ConfigError(
                f"The run began at commit {start[:12]}, which is not on "
                f"{' or '.join(map(repr, self._bases)) or 'a branch'} of {self._to.remote.url}. "
                "Push that commit first, or name its branch with --base."
            )
        return fitting[0] if fitting else None

    def push(self, commit: str) -> None:
        spec = f"{commit}:{_HEADS}{self._to.branch}"
        self._run("push", "--quiet", "--no-thin", "--no-verify", "--", self._to.remote.url, spec)

    def _run(self, *arguments: str) -> str:
        try:
            return self._network.run(*arguments)
        except GitFailed as error:
            raise OrchestratorError(
                f"Cannot push to {self._to.remote.url}: {error.reason}. It is reached with your "
                "own git credentials, or with a login in the URL that --remote gives."
            ) from None
