"""Runs git against a remote, with the user's own settings and credentials and nobody else's.

It works in a repository of our making, so no setting or hook of a workspace's applies. A login
that was written in the URL reaches git through its variables, never through its arguments.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.guard.remote import Remote
from orchestrator.workspace.checkout.git import Git, GitFailed, GitTooSlow

_SECONDS = 3600
_TOKEN_LENGTH = 32  # a name this long, with no password, is a token
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.alternateRefsCommand=:",  # or git would run in the repository that lends its objects
    "gc.autoDetach=false",
    "maintenance.autoDetach=false",
    "submodule.recurse=false",
    "fetch.recurseSubmodules=no",
    "push.recurseSubmodules=no",
    "push.followTags=false",
)
# As inside a hook. Any other variable may be what a credential helper reads, such as GIT_TOKEN.
_OF_A_REPOSITORY = re.compile(
    r"GIT_(DIR|COMMON_DIR|\w*WORK_TREE|(INDEX|SHALLOW|GRAFT)_FILE"
    r"|\w*OBJECT_DIR\w+|NAMESPACE|QUARANTINE_PATH|CONFIG)"
)
_NAME, _PASSWORD = "ORCHESTRATOR_GIT_NAME", "ORCHESTRATOR_GIT_PASSWORD"
_HELPER = f'!f() {{ printf \'username=%s\\npassword=%s\\n\' "${_NAME}" "${_PASSWORD}"; }}; f'


@dataclass
class Network:
    git_folder: Path
    remote: Remote
    while_waiting: Callable[[], None] = lambda: None
    """It raises to stop git."""

    def run(self, *arguments: str, stdin: bytes = b"", may_ask: bool = True) -> str:
        """On a terminal, git and ssh can ask for a password as they always do."""
        git, options = self._git()
        apart = not (may_ask and os.isatty(2))
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as said,
        ):
            given.write(stdin)
            given.seek(0)
            with git.start([*options, *arguments], given, out, said, apart=apart) as process:
                try:
                    self._wait(process, arguments[0])
                except BaseException:
                    with suppress(ProcessLookupError):
                        (os.killpg if apart else os.kill)(process.pid, signal.SIGTERM)
                    raise
            out.seek(0)
            said.seek(0)
            if process.returncode:
                reason = " ".join(said.read(2**16).decode(errors="replace").split())
                raise GitFailed(arguments[0], reason.replace("fatal: ", "").rstrip("."), 600)
            return os.fsdecode(out.read())

    def password(self) -> str | None:
        """What the user's credential helper has for an http(s) remote."""
        with suppress(GitFailed):
            question = f"url={self.remote.url}\n".encode()
            for line in self.run("credential", "fill", stdin=question, may_ask=False).split("\n"):
                if line.startswith("password="):
                    return line.removeprefix("password=") or None
        return None

    def _git(self) -> tuple[Git, list[str]]:
        variables = {k: v for k, v in os.environ.items() if not _OF_A_REPOSITORY.fullmatch(k)}
        variables["GIT_DIR"] = str(self.git_folder)
        # The user's `includeIf "hasconfig:remote.*.url:…"` goes by this.
        settings, options = [*_SETTINGS, f"remote.origin.url={self.remote.url}"], []
        if login := self.remote.login:
            variables |= {_NAME: login[0], _PASSWORD: login[1]}
            site = "credential." + "/".join(self.remote.url.split("/")[:3])  # not a redirect's
            if login[1] or len(login[0]) >= _TOKEN_LENGTH:
                settings += [f"{site}.helper=", f"{site}.helper={_HELPER}"]
            options = [f"--config-env={site}.username={_NAME}"]
        return Git(self.git_folder, variables), [
            *options,
            *(a for s in settings for a in ("-c", s)),
        ]

    def _wait(self, process: "subprocess.Popen[bytes]", command: str) -> None:
        deadline = time.monotonic() + _SECONDS
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
                return
            self.while_waiting()
        raise GitTooSlow(command, f"it took more than {_SECONDS} s")
