"""Gives the clean filters that the guard allows a place to run.

Git starts a filter among the files that it is adding. Those are the sandbox's, and a command such
as `python -m tool` would load one. So each filter first moves to a folder that has none of them.
"""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.files.filters import BY_HAND, TRUST, command_of, may_run
from orchestrator.guard.files.tree import folders_above, join
from orchestrator.text import some
from orchestrator.workspace.checkout.git import Git, Scratch, as_variables
from orchestrator.workspace.checkout.git_settings import GitSettings, users_variables
from orchestrator.workspace.checkout.repository import has_link

_ENTER = "ORCHESTRATOR_ENTER_FILTER"


def no_branch(why: str, mend: str = BY_HAND) -> ConfigError:
    return ConfigError(f"No branch was made: {why}. {mend}")


@contextmanager
def filtering(
    git: Git, filtered: Mapping[str, str], settings: GitSettings, trusted: bool
) -> Iterator[Git]:
    """Git that runs these paths' filters, and no other."""
    own = {key: value for key, value in settings.values.items() if settings.users.get(key) != value}
    if not (verdict := may_run(filtered, settings.values, {} if trusted else own)).allowed:
        raise no_branch(verdict.reason, verdict.mend)
    drivers = {}
    for name in dict.fromkeys(filtered.values()):
        kind, command = command_of(name, settings.values)
        if command:
            drivers[f"filter.{name}.{kind}"] = f'eval "${_ENTER}" || exit\n{command}'
            drivers[f"filter.{name}.required"] = "true"  # or a failure stores the file as it is
    if not drivers:
        yield git
        return
    with Scratch("bare = false\n") as stand_in:
        folder = stand_in.folder / "files"
        if trusted:
            _mirror(settings.repository.top, folder, filtered)
            variables = {"GIT_DIR": str(settings.repository.own)}
        else:  # the filter may run git, which must not obey the repository's settings either
            folder.mkdir()
            variables = {"GIT_DIR": str(stand_in.folder), **as_variables(_lent(filtered, settings))}
        before = {"hooks", "lfs", *os.listdir(stand_in.folder)}  # Git LFS makes those two
        entering = {_ENTER: _entering(folder, variables)}
        yield git.using(**entering, **as_variables(settings.storage() | drivers))
        if kept := set(os.listdir(stand_in.folder)) - before:
            raise no_branch(f"a git filter keeps data in .git, at {some(kept)}", TRUST)


def _lent(filtered: Mapping[str, str], settings: GitSettings) -> dict[str, str]:
    """The user's settings for filters. Git LFS keeps its files where a push will look for them."""
    lent = {k: v for k, v in settings.users.items() if k.startswith(("filter.", "lfs."))}
    storage = settings.repository.common / lent.get("lfs.storage", "lfs")
    if "lfs" in filtered.values() and "lfs.storage" not in lent and has_link(storage):
        raise no_branch("there are links in .git/lfs", TRUST)
    return lent | {"lfs.storage": str(storage)}


def _mirror(top: Path, mirror: Path, absent: Collection[str]) -> None:
    """Links to the user's files, but for those that a filter could mistake for its input."""
    folders = {"", *folders_above(absent)}
    for folder in sorted(folders):
        (mirror / folder).mkdir()
    for folder in folders:
        for name in os.listdir(top / folder) if (top / folder).is_dir() else ():
            if (path := join(folder, name)) not in folders and path not in absent:
                (mirror / path).symlink_to(top / path)


def _entering(folder: Path, variables: Mapping[str, str]) -> str:
    """Shell commands that leave the scratch repository, and bring back the user's variables."""
    wanted = {**users_variables(), **variables, "GIT_WORK_TREE": str(folder)}
    exports = [
        f"command export {name}={shlex.quote(value)}"
        for name, value in wanted.items()
        if name.isascii() and name.isidentifier() and name != "PATH"
    ]
    ours = "GIT_CONFIG_COUNT GIT_CONFIG_NOSYSTEM GIT_INDEX_FILE LC_ALL"
    return "\n".join([f"unset {_ENTER} {ours}", *exports, f"cd {shlex.quote(str(folder))}"])
