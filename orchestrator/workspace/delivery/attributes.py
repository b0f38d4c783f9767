"""Asks git what a checkout's attributes say of some paths, with no file of the checkout at hand.

The files that hold rules are copied to a scratch folder, so git can be asked about several
versions of them: as they are, as they went in, and as the sandbox left them.
"""

import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from orchestrator.guard.files.tree import FILE, folders_above, join
from orchestrator.workspace.checkout.git import Scratch, as_variables, fields, terminated
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery.transaction import fill
from orchestrator.workspace.nofollow import Root, open_folder

ATTRIBUTES, IGNORES = ".gitattributes", ".gitignore"

Files = Mapping[str, tuple[int, Iterable[bytes]]]
"""Each path with its mode and content."""

_MAX_FILE = 100 * 2**20  # git passes over an attributes file of this size


def imitate(git: Scratch, settings: GitSettings) -> None:
    """Give a scratch repository the rules that a checkout has from outside its working tree."""
    git.variables |= as_variables(settings.storage())
    git.variables["GIT_ATTR_NOSYSTEM"] = os.environ.get("GIT_ATTR_NOSYSTEM", "0")
    (git.folder / "info").mkdir()
    for name in ("info/attributes", "info/exclude"):
        if os.path.isfile(file := settings.repository.common / name):
            (git.folder / name).symlink_to(file)


def rule_files(top: Path, paths: Iterable[str], *names: str) -> dict[str, tuple[int, list[bytes]]]:
    """The files of these names that the checkout has above these paths."""
    wanted = [join(folder, name) for folder in {"", *folders_above(paths)} for name in names]
    with open_folder(top) as root:
        return {
            path: (FILE, [root.peek(path, _MAX_FILE)])
            for path in sorted(wanted)
            if (status := root.stat(path)) and stat.S_ISREG(status.st_mode)
        }


@contextmanager
def working_tree(git: Scratch, files: Files) -> Iterator[None]:
    """Within the block, git has these files as its working tree."""
    with tempfile.TemporaryDirectory(dir=git.folder) as folder:
        with Root(Path(folder)) as root:
            fill(root, files)
        git.variables["GIT_WORK_TREE"] = folder
        try:
            yield
        finally:
            del git.variables["GIT_WORK_TREE"]


def having(git: Scratch, paths: Collection[str], *attributes: str) -> dict[str, str]:
    """The paths that have one of these attributes, each with its value."""
    rows = fields(git.run("check-attr", "-z", "--stdin", "--all", stdin=terminated(paths)))
    return {
        path: value
        for path, name, value in zip(rows[::3], rows[1::3], rows[2::3], strict=True)
        if name in attributes and value != "unset"
    }


def rewritten(repository: Repository, paths: Collection[str]) -> list[str]:
    """The paths whose stored form differs from the file by more than its line endings."""
    with Scratch() as git:
        imitate(git, GitSettings.of(repository))
        with working_tree(git, rule_files(repository.top, paths, ATTRIBUTES)):
            return list(having(git, paths, "filter", "ident", "working-tree-encoding"))
