"""Lets git see a repository's branches and objects, and none of its settings or hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.store import disk
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.checkout.repository import Repository


@contextmanager
def lent(repository: Repository) -> Iterator[Scratch]:
    objects = repository.objects("--branch")
    with disk.storing(), Scratch() as git:
        git.borrow(objects)
        (git.folder / "refs").rmdir()
        for name in ("refs", "packed-refs", "shallow"):
            if (repository.common / name).exists():
                (git.folder / name).symlink_to(repository.common / name)
        yield git


def leads_to(folder: Path, branch: str, commit: str) -> bool:
    """Whether the repository around `folder` has this commit on this branch."""
    if (repository := Repository.around(folder)) is None:
        return False
    try:
        with lent(repository) as git:
            return bool(git.run("for-each-ref", "--contains", commit, f"refs/heads/{branch}"))
    except GitFailed:  # it has no such commit
        return False
