"""Asks git what a checkout's attributes say of some paths, with no file of the checkout at hand.

The files that hold rules are copied to a scratch folder, so git can be asked about several
versions of them: as they are, as they went in, and as the sandbox left them.
"""

import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.guard.files.tree import FILE, folders_above, join
from orchestrator.workspace.checkout.git import Git, Scratch, as_variables
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery.versions import FileVersion
from orchestrator.workspace.nofollow import Root, open_folder

ATTRIBUTES, IGNORES = ".gitattributes", ".gitignore"
_MAX_FILE = 100 * 2**20  # git passes over an attributes file of this size


def imitating(scratch: Scratch, settings: GitSettings) -> Git:
    """Git with the rules that a checkout has from outside its working tree."""
    for name in ("info/attributes", "info/exclude"):
        if os.path.isfile(file := settings.repository.common / name):
            scratch.put({name: file})
    system = os.environ.get("GIT_ATTR_NOSYSTEM", "0")
    return scratch.using(**as_variables(settings.storage()), GIT_ATTR_NOSYSTEM=system)


def rule_files(top: Path, paths: Iterable[str], *names: str) -> dict[str, FileVersion]:
    """The files of these names that the checkout has above these paths."""
    wanted = [join(folder, name) for folder in {"", *folders_above(paths)} for name in names]
    with open_folder(top) as root:
        return {
            path: FileVersion.of(FILE, root.peek(path, _MAX_FILE))
            for path in sorted(wanted)
            if (status := root.stat(path)) and stat.S_ISREG(status.st_mode)
        }


@contextmanager
def among(git: Git, files: Mapping[str, FileVersion]) -> Iterator[Git]:
    """Git with these files as its working tree."""
    with tempfile.TemporaryDirectory(dir=git.folder) as top, Root(Path(top)) as root:
        for folder, name in map(root.locate, sorted(folders_above(files))):
            with suppress(FileExistsError):  # under another case
                os.mkdir(name, dir_fd=folder)
        for path, version in files.items():
            version.create(*root.locate(path))
        yield git.using(GIT_WORK_TREE=top)


def having(git: Git, paths: Collection[str], *attributes: str) -> dict[str, str]:
    """The paths that have one of these attributes, each with its value."""
    rows = git.rows("check-attr", "-z", "--stdin", "--all", given=paths)
    return {
        path: value
        for path, name, value in zip(rows[::3], rows[1::3], rows[2::3], strict=True)
        if name in attributes and value != "unset"
    }


def rewritten(repository: Repository, paths: Collection[str]) -> list[str]:
    """The paths whose stored form differs from the file by more than its line endings."""
    settings, rules = GitSettings.of(repository), rule_files(repository.top, paths, ATTRIBUTES)
    with Scratch() as scratch, among(imitating(scratch, settings), rules) as git:
        return list(having(git, paths, "filter", "ident", "working-tree-encoding"))
