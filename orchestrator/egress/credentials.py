"""Fetches secrets on the host, from a variable, a file or a command.

A value is hidden from the audit trail before it is handed out, and no error message holds one.
"""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from orchestrator.config.credential import CredentialSource
from orchestrator.errors import ConfigError

COMMAND_SECONDS = 60
MAX_LENGTH = 16 * 1024  # servers refuse longer headers
# The container can provoke a 401, so it must not be able to have the command run in a loop.
MIN_REFRESH_SECONDS = 5

_POLL_SECONDS = 0.01  # unlike an event, a poll works across loops
_HEADER_SAFE = re.compile(rb"[ -~]+")


@dataclass(eq=False, repr=False)
class Credential:
    """One run's use of a secret. `setting` names it in errors; `conceal` is told each value."""

    source: CredentialSource
    setting: str
    conceal: Callable[[str], None]
    variables: Mapping[str, str] = field(default_factory=lambda: os.environ)
    used: set[str] = field(default_factory=set)  # every value so far: a server may echo an old one

    async def value(self) -> str:
        """The secret as it is now, fit for a header. Raises ConfigError if there is none."""
        try:
            secret = await self._fetch(self.source)
        except ConfigError as problem:
            raise ConfigError(f"{self.setting}: {problem}.") from None
        if secret not in self.used:
            self.conceal(secret)
            self.used.add(secret)
        return secret

    def rejected(self) -> None:
        """A server refused the value, so run the command again without waiting for `refresh`."""
        with _lock:
            _forget(self.source.command or (), MIN_REFRESH_SECONDS)

    async def _fetch(self, source: CredentialSource) -> str:
        if source.file:  # which may be a pipe that nobody writes to
            file = source.file.expanduser()
            return await anyio.to_thread.run_sync(_read, file, abandon_on_cancel=True)
        if not source.command:
            return _checked(os.fsencode(self.variables.get(source.env or "", "")), f"${source.env}")
        with _lock:
            _forget(source.command, source.refresh)
            run = _runs[source.command] = _runs.get(source.command) or _CommandRun(source.command)
        while not run.finished:
            await anyio.sleep(_POLL_SECONDS)
        if not run.secret:
            raise ConfigError(run.problem)
        return run.secret


class _CommandRun:
    """Every sandbox and event loop in the process shares it, so none of them can cancel it."""

    def __init__(self, command: tuple[str, ...]) -> None:
        self.secret, self.problem, self.finished = "", "", 0.0
        threading.Thread(None, self._work, "credential command", [command], daemon=True).start()

    def _work(self, command: tuple[str, ...]) -> None:
        try:
            self.secret = _run(command)
        except ConfigError as problem:
            self.problem = str(problem)
        finally:
            self.finished = time.time()  # not monotonic: tokens expire while a laptop sleeps


_runs: dict[tuple[str, ...], _CommandRun] = {}
_lock = threading.Lock()


def _forget(command: tuple[str, ...], age: float) -> None:
    """Drop the command's result if it is this old. A failure is dropped sooner."""
    run = _runs.get(command)
    if run and run.finished:
        limit = age if run.secret else min(age, MIN_REFRESH_SECONDS)
        if time.time() - run.finished >= limit:
            del _runs[command]


def _run(command: tuple[str, ...]) -> str:
    name = f"the command {command[0]!r}"  # its arguments and its stderr may hold secrets
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",  # never the workspace, whose files could stand in for the program's own
            timeout=COMMAND_SECONDS,
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name} cannot start ({error}); give its absolute path") from None
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{name} took over {COMMAND_SECONDS} s; it must not prompt") from None
    if done.returncode:
        raise ConfigError(f"{name} exited with {done.returncode}; run it yourself to see why")
    return _checked(done.stdout, f"the output of {name}")


def _read(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return _checked(opened.read(MAX_LENGTH + 1), str(file))
    except OSError as error:
        raise ConfigError(f"cannot read {file} ({error.strerror}); check the path") from None


def _checked(raw: bytes, origin: str) -> str:
    secret = raw.strip()
    if not secret:
        raise ConfigError(f"{origin} is empty or not set; put the secret there")
    if len(raw) > MAX_LENGTH or not _HEADER_SAFE.fullmatch(secret):
        raise ConfigError(f"{origin} must hold only the secret, as one line of ASCII")
    return secret.decode("ascii")
