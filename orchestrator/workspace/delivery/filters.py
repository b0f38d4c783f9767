"""Decides which of git's clean filters may run on the host, and gives them a place to run.

Git starts a filter among the files that it is adding. Those are the sandbox's, and a command such
as `python -m tool` would load one. So each filter first moves to a folder that has none of them.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.files.tree import folders_above, join
from orchestrator.text import one_line, some
from orchestrator.workspace.checkout.git import Scratch, as_variables
from orchestrator.workspace.checkout.git_settings import GitSettings, users_variables
from orchestrator.workspace.checkout.repository import has_link

BY_HAND = "Apply the run without --branch, and commit it yourself."
TRUST = "If you trust the repository's own git settings, add --trust-filters."

_LFS_PROGRAMS_AND_PLACES = ("lfs.extension.", "lfs.storage")
_PLAIN_PATH = re.compile(r"[\w./+,@=-]+")
_ENTER = "ORCHESTRATOR_ENTER_FILTER"


@contextmanager
def prepared(
    filtered: Mapping[str, str], settings: GitSettings, trusted: bool
) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """The settings and the variables with which git runs these paths' filters, and no other."""
    drivers = {}
    for path, name in filtered.items():
        why = _unusable(name, path, settings)
        if not (why or trusted) and _own([name], settings):
            # The flag covers them all, so none may be left out or cut short.
            own = _own(set(filtered.values()), settings)
            shown = {key: value for key, value in own.items() if not key.endswith(".smudge")}
            listed = ", ".join(f"{key} ({value})" for key, value in (shown or own).items())
            why = f"this repository's own settings define: {one_line(listed)}. {TRUST}"
        if why:
            raise ConfigError(
                f"No branch was made: {one_line(path)} needs the git filter {name!r}, which {why}"
            )
        kind, command = _command(name, settings)
        if command:
            drivers[f"filter.{name}.{kind}"] = f'eval "${_ENTER}" || exit\n{command}'
            drivers[f"filter.{name}.required"] = "true"  # or a failure stores the file as it is
    if not drivers:
        yield {}, {}
        return
    repository = settings.repository
    with Scratch("bare = false\n") as stand_in:
        folder = stand_in.folder / "files"
        if trusted:
            _mirror(repository.top, folder, filtered)
            variables = {"GIT_DIR": str(repository.own)}
        else:  # the filter may run git, which must not obey the repository's settings either
            folder.mkdir()
            variables = {"GIT_DIR": str(stand_in.folder), **as_variables(_lent(filtered, settings))}
        before = {"hooks", "lfs", *os.listdir(stand_in.folder)}  # Git LFS makes those two
        yield drivers, {_ENTER: _entering(folder, variables)}
        if kept := set(os.listdir(stand_in.folder)) - before:
            raise ConfigError(
                f"No branch was made: a git filter keeps data in .git, at {some(kept)}. {TRUST}"
            )


def _command(name: str, settings: GitSettings) -> tuple[str, str]:
    kind = "process" if f"filter.{name}.process" in settings.values else "clean"
    return kind, settings.values.get(f"filter.{name}.{kind}", "")


def _unusable(name: str, path: str, settings: GitSettings) -> str | None:
    """Why this file cannot go through this filter, even a trusted one."""
    kind, command = _command(name, settings)
    keys = [key for key in settings.values if key.startswith(f"filter.{name}.")]
    if not command and keys != [f"filter.{name}.smudge"]:
        return f"is not set up here, so it would be stored unfiltered. {BY_HAND}"
    # Git quotes the name that it puts for %f, and quotes in the command can undo that.
    # After a single quote, even a space can start another argument.
    word = path if "'" in command else path.replace(" ", "")
    open_to_shell = re.search("[\"'`]", command) and not _PLAIN_PATH.fullmatch(word)
    if kind == "clean" and "%f" in command and (path.startswith("-") or open_to_shell):
        return "could take that name for an option or a command. Have the file renamed."
    return None


def _own(names: Collection[str], settings: GitSettings) -> dict[str, str]:
    """What the repository sets for these filters, where the user has not set the same."""
    lfs = _LFS_PROGRAMS_AND_PLACES if "lfs" in names else ()
    keys = (*(f"filter.{name}." for name in names), *lfs)
    return {
        key: value
        for key, value in settings.values.items()
        if key.startswith(keys) and settings.users.get(key) != value
    }


def _lent(filtered: Mapping[str, str], settings: GitSettings) -> dict[str, str]:
    """The user's settings for filters. Git LFS keeps its files where a push will look for them."""
    lent = {k: v for k, v in settings.users.items() if k.startswith(("filter.", "lfs."))}
    storage = settings.repository.common / lent.get("lfs.storage", "lfs")
    if "lfs" in filtered.values() and "lfs.storage" not in lent and has_link(storage):
        raise ConfigError(f"No branch was made: there are links in .git/lfs. {TRUST}")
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
