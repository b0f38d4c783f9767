"""Runs the host's git, which does its work in an empty repository of our own making.

A workspace's .git/config can name programs for git to run: hooks, filters, fsmonitor, a lazy
fetch. So where the workspace's data is needed, that data alone is lent to a scratch repository,
and the user's own configuration and variables are left out as well. Only `git_settings` points
git at a workspace, to have settings printed, and only `network` gives it the user's credentials.
"""

import os
import subprocess
import tempfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO, Self

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.text import one_line

Stream = IO[bytes] | int
Files = Mapping[str, bytes | Path]
"""Each name with its content, or with the file that it is a link to."""


class GitFailed(OrchestratorError):
    def __init__(self, command: str, reason: str, width: int = 300) -> None:
        self.reason = one_line(reason, width)
        super().__init__(f"git {command} failed: {self.reason}.")


class GitTooSlow(GitFailed):
    pass


@dataclass
class Git:
    """Where git starts, all the variables that it gets, and how long a command may take."""

    folder: Path
    variables: Mapping[str, str]
    seconds: float = 300

    def using(self, **variables: str) -> "Git":
        return Git(self.folder, {**self.variables, **variables}, self.seconds)

    def start(
        self,
        arguments: Sequence[str],
        stdin: Stream,
        stdout: Stream,
        stderr: Stream,
        *,
        apart: bool = True,
    ) -> "subprocess.Popen[bytes]":
        """`apart` keeps it from the terminal: Ctrl-C must not stop the save that it sets off."""
        search = filter(os.path.isabs, os.environ.get("PATH", os.defpath).split(os.pathsep))
        try:
            return subprocess.Popen(
                ["git", *arguments],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=self.folder,
                env={**self.variables, "PATH": os.pathsep.join(search), "LC_ALL": "C"},
                start_new_session=apart,
            )
        except FileNotFoundError:
            raise ConfigError(
                "git is needed on the host to read checkouts and make patches. Install it."
            ) from None

    def run(
        self, *arguments: str, stdin: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None
    ) -> bytes:
        data, source = (stdin, PIPE) if isinstance(stdin, bytes) else (None, stdin)
        with self.start(arguments, source, stdout or PIPE, PIPE) as process:
            try:
                out, said = process.communicate(data, self.seconds)
            except subprocess.TimeoutExpired:
                raise GitTooSlow(arguments[0], f"it took more than {self.seconds:.0f} s") from None
            finally:
                process.kill()
        if process.returncode:
            reason = said.decode(errors="replace").strip().removeprefix("fatal: ")
            raise GitFailed(arguments[0], reason or f"exit code {process.returncode}")
        return out or b""

    def stream(self, *arguments: str) -> Generator[bytes, None, None]:
        """Its lines, for as long as they are wanted. A failure only ends them early."""
        with self.start(arguments, DEVNULL, PIPE, DEVNULL) as process:
            yield from process.stdout or ()

    def line(self, *arguments: str) -> str:
        return os.fsdecode(self.run(*arguments)).rstrip("\n")

    def rows(self, *arguments: str, given: Iterable[str] = ()) -> list[str]:
        """For a command with -z, whose input and output are lists."""
        stdin = os.fsencode("".join(f"{row}\0" for row in given))
        return os.fsdecode(self.run(*arguments, stdin=stdin)).split("\0")[:-1]


class Scratch(Git):
    """A temporary repository, with these files in it. `config` goes on from its [core] section."""

    def __init__(self, config: str = "", files: Files | None = None, seconds: float = 300) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="orchestrator-git-")
        top = self._temporary.name
        variables = {"GIT_DIR": top, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        super().__init__(Path(top), variables, seconds)
        for name in ("objects", "objects/pack", "objects/info", "info"):
            (self.folder / name).mkdir()
        settings = f"[core]\nbare = true\n{config}".encode()
        self.put({"HEAD": b"ref: refs/heads/unborn\n", "config": settings, **(files or {})})
        (self.folder / "refs").mkdir(exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.cleanup()

    def put(self, files: Files) -> None:
        for name, content in files.items():
            if isinstance(content, Path):
                (self.folder / name).symlink_to(content.absolute())
            else:
                (self.folder / name).write_bytes(content)

    def borrow(self, objects: Path) -> None:
        """Read another repository's objects."""
        self.put({"borrowed": objects, "objects/info/alternates": b"../borrowed\n"})


def as_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """Settings in the one form that needs no quoting."""
    variables = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables
