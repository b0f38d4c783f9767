"""`Sandbox`: one run that a program owns."""

import posixpath
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import anyio

from orchestrator.backends.base import Isolation
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError, LimitError, Status
from orchestrator.layout import WORKSPACE
from orchestrator.principal import Principal
from orchestrator.run import runloop
from orchestrator.run.live import LiveRun
from orchestrator.run.plan import OnBlocked, RunRequest, workspace_of
from orchestrator.run.spare import Spare
from orchestrator.run.supervisor import open_run
from orchestrator.run.verification import Verification
from orchestrator.tasks import shielded
from orchestrator.wire.process import Completed, Process
from orchestrator.workspace.changes import Changes

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. Output that is not UTF-8 is replaced; `read_file` gives exact bytes."""

    exit_code: int
    stdout: str
    stderr: str


class Sandbox:
    """A container with a copy of `workspace`, for as long as the `async with` block lasts.

    `workspace` is a folder, or a git URL as text, with an optional `#REF`.
    With no `config`, the user's own settings apply (`SandboxConfig.load`). `resume` names an
    earlier run: this one starts with its files, and its first client continues its conversation.
    With no `config`, it has that run's settings too.
    `on_event` gets each event of the audit trail, on another thread. `on_blocked(host, port)` is
    asked about a host that is not allowed, and returns "once", "run" or "no". It may be async.
    """

    def __init__(
        self,
        config: SandboxConfig | None = None,
        *,
        workspace: str | PathLike[str] | None = None,
        principal: Principal | None = None,
        resume: str | None = None,
        on_event: Callable[[dict[str, Any]], None] | None = None,
        on_blocked: OnBlocked | None = None,
    ) -> None:
        self._on_blocked = on_blocked
        files, settings = workspace_of(workspace), config or SandboxConfig.load()
        self._asked = RunRequest(settings, files, principal, resume, on_event, inherits=not config)
        self._run: LiveRun | None = None

    async def __aenter__(self) -> Self:
        if self._run:
            raise ConfigError("A Sandbox is used once. Make a new one.")
        asked = replace(
            self._asked, on_blocked=self._on_blocked and runloop.asking_back(self._on_blocked)
        )
        self._run = await runloop.keep(open_run(asked, None, self._claim), LiveRun.interrupt)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._live.aclose(error)

    @property
    def run_id(self) -> str:
        return self._live.record.id

    @property
    def status(self) -> Status:
        """Final once the block has ended."""
        return self._live.life.status

    @property
    def cost_usd(self) -> float:
        """As the gateway metered it from the provider's replies."""
        return self._live.egress.gateway.cost_usd

    @property
    def isolation(self) -> Isolation:
        return self._live.container.launched.isolation

    @asynccontextmanager
    async def client(
        self, options: "ClaudeAgentOptions | None" = None
    ) -> "AsyncIterator[ClaudeSDKClient]":
        """A connected client whose agent runs in this sandbox."""
        # The SDK takes a second to import, and `exec` does not need it.
        from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

        from orchestrator.run.transport import SandboxTransport

        options = options or ClaudeAgentOptions()
        async with ClaudeSDKClient(options, SandboxTransport(options, self._live)) as client:
            yield client

    @asynccontextmanager
    async def publish(self, port: int, *, host_port: int = 0) -> AsyncIterator[int]:
        """For this block, offer a port of the sandbox at 127.0.0.1 on the host.

        Yields the host's port, which is a free one unless `host_port` names it.
        """
        checked = self._live.plan.config.changed(network={"publish": f"{host_port}:{port}"})
        host_port, close = await self._live.publish(checked.network.publish[0])
        try:
            yield host_port
        finally:
            with shielded():
                await self._live.at_home(close())

    async def exec(
        self,
        argv: Sequence[str],
        *,
        stdin: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str = ".",
        timeout: float | None = None,
    ) -> ExecResult:
        """Run a command, with no shell. `cwd` starts at the workspace."""
        _require_arguments(argv, "exec")
        data = stdin.encode() if isinstance(stdin, str) else stdin
        limit = self._live.plan.config.limits.output

        async def attend(process: Process) -> Completed:
            try:
                with anyio.fail_after(timeout):
                    return await process.communicate(data, limit=limit)
            except TimeoutError:
                message = f"{argv[0]} was stopped at its timeout of {timeout:g} s."
                raise LimitError(message, Status.TIMED_OUT) from None

        done = await self._live.command(argv, attend, env=env, cwd=posixpath.join(WORKSPACE, cwd))
        stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
        for output in (stdout, stderr):
            self._live.egress.note_output(output)
        return ExecResult(done.exit_code, stdout, stderr)

    async def read_file(self, path: str | PathLike[str]) -> bytes:
        """A relative path starts at the workspace."""
        return await self._live.read_file(str(path))

    async def write_file(self, path: str | PathLike[str], data: str | bytes) -> None:
        """Missing folders are made."""
        await self._live.write_file(str(path), data.encode() if isinstance(data, str) else data)

    async def changes(self) -> Changes:
        """What differs from the workspace as it went in. After the run, its last save."""
        return await self._live.changes()

    async def verify(self, argv: Sequence[str], *, protect: Sequence[str] = ()) -> Verification:
        """Run a check on the changes so far, in a fresh sandbox with no agent, model or network.

        The paths that the globs in `protect` cover are as they went in. A run that ends with
        changes that have failed is `check_failed`.
        """
        _require_arguments(argv, "verify")
        settings = self._live.plan.config.changed(task={"protect": protect})  # checks the globs
        return await self._live.verify([*map(str, argv)], settings.task.protect)

    @property
    def _live(self) -> LiveRun:
        if self._run is None:
            raise ConfigError("The Sandbox has not started. Use it in an `async with` block.")
        return self._run

    def _claim(self, fits: Callable[[Spare], bool]) -> Spare | None:
        """A pool's sandbox takes a container that was started ahead."""
        return None


def _require_arguments(argv: Sequence[str], method: str) -> None:
    if isinstance(argv, str) or not argv:
        raise ConfigError(f'{method} takes a list of arguments, like ["sh", "-c", "make test"].')
