"""Runs the host's git, which does its work in an empty repository of our own making.

A workspace's .git/config can name programs for git to run: hooks, filters, fsmonitor, a lazy
fetch. So where the workspace's data is needed, that data alone is lent to a scratch repository,
and the user's own configuration and variables are left out as well. Only `git_settings` points
git at a workspace, to have settings printed.
"""

import functools
import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.store.packs import Pack
from orchestrator.text import one_line

_SECONDS = 300


class GitFailed(OrchestratorError):
    def __init__(self, command: str, reason: str) -> None:
        self.reason = one_line(reason, 300)
        super().__init__(f"git {command} failed: {self.reason}.")


class GitTooSlow(GitFailed):
    pass


class Scratch:
    """A temporary repository."""

    def __init__(self, config: str = "") -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="orchestrator-git-")
        self.folder = Path(self._temporary.name)
        self.variables: dict[str, str] = {}
        """Set for every command."""
        for name in ("objects/pack", "objects/info", "refs"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "HEAD").write_text("ref: refs/heads/unborn\n")
        (self.folder / "config").write_text(f"[core]\nbare = true\n{config}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.cleanup()

    def borrow(self, objects: Path) -> None:
        """Read another repository's objects."""
        (self.folder / "borrowed").symlink_to(objects)
        (self.folder / "objects/info/alternates").write_text("../borrowed\n")

    def link_pack(self, pack: Path) -> None:
        for file in (pack, pack.with_suffix(".idx")):
            (self.folder / "objects/pack" / file.name).symlink_to(file.absolute())

    def add_pack(self, pack: Pack) -> None:
        data, index = pack.finish()
        (self.folder / "objects/pack/own.pack").write_bytes(data)
        (self.folder / "objects/pack/own.idx").write_bytes(index)

    def run(
        self,
        *arguments: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        seconds: float = _SECONDS,
        **variables: str,
    ) -> bytes:
        environment = {
            "GIT_DIR": str(self.folder),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            **self.variables,
            **variables,
        }
        return run_git(arguments, self.folder, environment, stdin, stdout, seconds)


def run_git(
    arguments: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    seconds: float = _SECONDS,
) -> bytes:
    try:
        done = subprocess.run(
            ["git", *arguments],
            input=stdin if isinstance(stdin, bytes) else None,
            stdin=None if isinstance(stdin, bytes) else stdin,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env={**environment, "PATH": _search_path(), "LC_ALL": "C"},
            timeout=seconds,
            start_new_session=True,  # Ctrl-C must not stop the save that it sets off
        )
    except FileNotFoundError:
        raise ConfigError(
            "git is needed on the host to read checkouts and make patches. Install it."
        ) from None
    except subprocess.TimeoutExpired:
        raise GitTooSlow(arguments[0], f"it took more than {seconds:.0f} s") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
        raise GitFailed(arguments[0], reason or f"exit code {done.returncode}")
    return done.stdout or b""


def terminated(items: Iterable[str]) -> bytes:
    """Input for a command with -z."""
    return os.fsencode("".join(f"{item}\0" for item in items))


def fields(output: bytes) -> list[str]:
    """The output of a command with -z."""
    return os.fsdecode(output).split("\0")[:-1]


def as_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """Settings in the one form that needs no quoting."""
    variables = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def users_setting(key: str) -> str | None:
    """A value from the user's own, global git configuration."""
    names = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")
    return _users_setting(key, tuple((n, os.environ[n]) for n in names if n in os.environ))


@functools.lru_cache(maxsize=16)
def _users_setting(key: str, variables: tuple[tuple[str, str], ...]) -> str | None:
    try:
        with Scratch() as git:
            value = git.run("config", "--get", key, **dict(variables))  # type: ignore[arg-type]
    except (GitFailed, ConfigError):
        return None
    return os.fsdecode(value).rstrip("\n")


def _search_path() -> str:
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    return os.pathsep.join(folder for folder in folders if os.path.isabs(folder))
