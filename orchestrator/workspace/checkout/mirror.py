"""Keeps a copy of each remote's commits in `mirrors.1/`, so that a later run fetches what is new.

Files are checked out only while they are read, and by a git that has no settings at all. So
nothing in the repository can choose a hook, a filter or another repository to fetch.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from orchestrator.config.paths import home
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import ConfigError, LimitError
from orchestrator.guard.files.tree import MAX_DEPTH
from orchestrator.guard.remote import Remote
from orchestrator.store import disk
from orchestrator.workspace.checkout.git import Git, GitFailed
from orchestrator.workspace.checkout.network import Network
from orchestrator.workspace.checkout.repository import peek

log = logging.getLogger(__name__)

UNUSED_DAYS = 30
_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
_AS_ON_ANY_HOST = ("-c", "core.protectHFS=true", "-c", "core.protectNTFS=true")


@contextmanager
def checked_out(
    remote: Remote,
    limits: WorkspaceSettings,
    commit: str | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[Path]:
    """A checkout of the remote's ref as it is now, or of `commit`, for this block alone. Blocks."""
    folder = _mirrors() / hashlib.sha256(remote.url.encode()).hexdigest()[:32]
    with disk.storing():
        folder.parent.mkdir(exist_ok=True)
        lock = folder.with_suffix(".lock").open("ab")
    with lock:
        while not _take(lock):
            while_waiting()
            time.sleep(0.05)
        try:
            with disk.storing():
                os.utime(lock.name)
                git = _repository(folder, remote)
                if not (commit and git.run("for-each-ref", f"refs/fetched/{commit}")):
                    commit = _fetch(git, Network(folder / ".git", remote, while_waiting), commit)
                _check_out(git, commit, limits)
            yield folder.resolve()
        finally:
            with disk.storing():
                _clear(folder)


def warn_of_gaps(folder: Path) -> None:
    if peek(folder, ".gitmodules"):
        log.warning("Submodules are not fetched. To have them, give a clone as the workspace.")
    if b"filter=lfs" in peek(folder, ".gitattributes", 2**20):
        log.warning("Git LFS files are pointers. To have them, give a clone as the workspace.")


def trim(*, dry_run: bool) -> list[str]:
    """Remove the mirrors that have long been unused. Returns their folders' names."""
    removed = []
    with disk.storing():
        for folder in sorted(_mirrors().glob("*/")):
            with folder.with_suffix(".lock").open("ab") as lock:
                unused = time.time() - os.stat(lock.name).st_mtime > UNUSED_DAYS * 86400
                if unused and _take(lock):
                    removed.append(folder.name)
                    if not dry_run:
                        shutil.rmtree(folder)
    return removed


def _mirrors() -> Path:
    return home() / "mirrors.1"


def _take(lock: IO[bytes]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _repository(folder: Path, remote: Remote) -> Git:
    """Whatever a process that was killed has left here is put right."""
    folder.mkdir(exist_ok=True)
    _clear(folder)
    git = Git(folder, _NO_SETTINGS)
    git.run("init", "--quiet", "--template=")
    git.run("config", "remote.origin.url", remote.url)
    return git


def _clear(folder: Path) -> None:
    for path in [*folder.glob("*"), *folder.glob(".git/*.lock"), *folder.glob(".git/index")]:
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif path.name != ".git":
            shutil.rmtree(path)


def _fetch(git: Git, network: Network, commit: str | None) -> str:
    remote = network.remote
    log.info("Fetching %s.", remote)
    try:
        wanted = commit or remote.ref or "HEAD"
        if re.fullmatch("[0-9a-fA-F]{40}", wanted):  # git asks no server for one that it has
            network.run("ls-remote", "--", remote.url, "HEAD")
        network.run("fetch", "--quiet", "--no-tags", "--write-fetch-head", "--", remote.url, wanted)
        commit = git.line("rev-parse", "--verify", "FETCH_HEAD^{commit}")
    except GitFailed as error:
        mend = (
            "Name a branch, a tag or a commit's whole id behind the #"
            if "remote ref" in error.reason or "not our ref" in error.reason
            else "It is reached with your own git credentials: try `git ls-remote` on it"
        )
        raise ConfigError(f"Cannot fetch {remote}: {error.reason}. {mend}.") from None
    git.run("update-ref", f"refs/fetched/{commit}", commit)
    return commit


def _check_out(git: Git, commit: str, limits: WorkspaceSettings) -> None:
    """A few small objects can stand for billions of files, so they are counted first."""
    files = size = 0
    with closing(git.stream("ls-tree", "-r", "-t", "-l", commit)) as rows:
        for entries, row in enumerate(rows, 1):
            _, kind, _, length = row.split(maxsplit=4)[:4]
            files, size = files + (kind != b"tree"), size + (int(length) if kind == b"blob" else 0)
            many = files > limits.max_files or entries > 4 * limits.max_files
            if many or size > limits.max_size:
                setting = "workspace.max_files" if many else "workspace.max_size"
                raise LimitError(
                    f"The whole commit, with what is excluded, is more than {setting} allows. "
                    "Raise that, or give a clone as the workspace."
                )
            if row.count(b"/") > 2 * MAX_DEPTH:  # it could not be removed again
                raise LimitError(f"The commit has folders more than {2 * MAX_DEPTH} levels deep.")
    try:
        git.run(*_AS_ON_ANY_HOST, "read-tree", "--reset", "-u", commit)
    except GitFailed as error:
        raise ConfigError(f"Git cannot check out commit {commit}: {error.reason}.") from None
    git.run("update-ref", "--no-deref", "HEAD", commit)
