"""One task in a live run: set-up, the agent, the check, then the verification."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from orchestrator.agent.options.command import Command, translate
from orchestrator.config.task import TaskSettings
from orchestrator.environment.output import Output, shell
from orchestrator.errors import OrchestratorError, Status
from orchestrator.run.lifecycle import status_of
from orchestrator.run.live import LiveRun
from orchestrator.run.plan import RunRequest, attended
from orchestrator.run.verification import Verification
from orchestrator.tasks import in_thread

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions, Message

log = logging.getLogger(__name__)


class CheckFailed(OrchestratorError):
    status = Status.CHECK_FAILED


@dataclass
class Outcome:
    """How a task ended."""

    run_id: str | None
    """None if the task failed before it had a run."""
    status: Status
    result: str | None = None
    cost_usd: float = 0
    changed_files: list[str] = field(default_factory=list)
    held_files: list[str] = field(default_factory=list)
    artifacts: dict[str, str] = field(default_factory=dict)
    """Each artifact's path inside, with its copy on the host."""
    error: str | None = None
    output: str | None = None
    """The start and the end of what the last check, or a set-up or service that failed, printed."""
    verified: bool | None = None
    """Whether the verification passed. None if none came to an end."""
    protected_changes: list[str] = field(default_factory=list)
    """The protected paths that the agent changed. The verification went without those changes."""


def unattended(task: TaskSettings, **options: Any) -> "ClaudeAgentOptions":
    """Claude Code as it comes, with the container and the policy in place of its prompts."""
    from claude_agent_sdk import ClaudeAgentOptions

    return ClaudeAgentOptions(
        system_prompt={"type": "preset", "preset": "claude_code"},
        permission_mode="bypassPermissions",
        disallowed_tools=["AskUserQuestion"],
        model=task.model,
        max_turns=task.max_turns,
        mcp_servers=str(task.mcp_config) if task.mcp_config else {},
        **options,
    )


def foreseen(asked: RunRequest, *, can_use_tool: bool) -> Command | None:
    """What the SDK will make of `unattended`, so that the binary can start during its import.

    It is only a guess: an agent that was started with any other command is dropped unused.
    """
    config, task = attended(asked.config, asked), asked.config.task
    # These need the files first or, for the user's own, would be looked for and reported twice.
    if asked.resume or task.setup or task.mcp_config or config.user_settings:
        return None
    arguments = [
        *("--output-format", "stream-json", "--verbose"),
        *([f"--max-turns={task.max_turns}"] if task.max_turns else []),
        "--disallowedTools=AskUserQuestion",
        *([f"--model={task.model}"] if task.model else []),
        *(["--permission-prompt-tool=stdio"] if can_use_tool else []),
        *("--permission-mode=bypassPermissions", "--input-format", "stream-json"),
    ]
    sdk = metadata.version("claude-agent-sdk")
    variables = {"CLAUDE_CODE_ENTRYPOINT": "sdk-py", "CLAUDE_AGENT_SDK_VERSION": sdk}
    return translate(arguments, variables, asked.folder, config)


class RunTask:
    def __init__(self, settings: TaskSettings, prompt: str | None = None) -> None:
        self.run: LiveRun | None = None
        self._prompt, self._settings = prompt, settings
        self._verified: Verification | None = None
        self._output: str | None = None

    async def perform(
        self,
        live: LiveRun,
        options: "ClaudeAgentOptions",
        show: "Callable[[Message], None] | None" = None,
    ) -> None:
        """With nobody present. Ends the run."""
        await self.around(live, partial(_converse, self._prompt or "", options, show))

    async def around(self, live: LiveRun, converse: Callable[[LiveRun], Awaitable[None]]) -> None:
        """Ends the run."""
        task = self._settings
        if task.protect and task.check and not task.verify:
            log.warning("`protect` is for `verify`. A check runs among the agent's own files.")
        async with live as self.run:
            await in_thread(live.record.update, prompt=self._prompt)
            if task.setup:
                await live.do(partial(live.saver.hold, for_good=False))
                if code := await self._shell(live, "setup", task.setup):
                    raise OrchestratorError(f"The set-up command exited with code {code}.")
                await live.do(live.saver.release)
                self._output = None
            await converse(live)
            if task.check or task.verify:
                await live.do(partial(live.saver.hold, for_good=True))
            if task.check and (code := await self._shell(live, "check", task.check)):
                raise CheckFailed(f"The check exited with code {code}.")
            if task.verify:
                await self._verify(live, task.verify)

    def outcome(self, error: Exception | None = None) -> Outcome:
        """However it ended, a cancellation included. `error` is what was raised on the way."""
        said = str(error) if error else None
        run_id, output = getattr(error, "run_id", None), getattr(error, "output", None)
        if (run := self.run) is None:
            status = status_of(error) if error else Status.INTERRUPTED
            return Outcome(run_id, status, error=said, output=output)
        status, changes = run.life.status, run.saver.changes
        return Outcome(
            run.record.id,
            status_of(error) if error and status is Status.DONE else status,  # its record failed
            run.agents.answer,
            run.egress.gateway.cost_usd,
            changes.files,
            list(changes.held),
            {name: str(copy) for name, copy in changes.artifacts.items()},
            said,
            output or self._output,
            self._verified.passed if self._verified else None,
            self._verified.protected_changes if self._verified else [],
        )

    async def _verify(self, live: LiveRun, command: str) -> None:
        log.info("Verifying in a fresh sandbox: %s", command)
        self._verified = verified = await live.verify(shell(command), self._settings.protect)
        self._output = verified.output
        if not verified.passed:
            hint = (
                " It goes without the set-up command: move that to [[environment.setup]]."
                if self._settings.setup
                else ""
            )
            raise CheckFailed(f"The verification exited with code {verified.exit_code}.{hint}")

    async def _shell(self, live: LiveRun, name: str, command: str) -> int:
        log.info("$ %s", command)
        output = Output(live.record, name, live.plan.config.limits.log)

        async def work() -> int:
            try:
                async with output.kept():
                    return await live.command(shell(command), output.follow)
            finally:
                self._output = output.brief
                live.egress.note_output(output.brief)

        return await live.at_home(work())


async def _converse(
    prompt: str,
    options: "ClaudeAgentOptions",
    show: "Callable[[Message], None] | None",
    live: LiveRun,
) -> None:
    from claude_agent_sdk import query

    from orchestrator.run.transport import SandboxTransport

    transport = SandboxTransport(options, live)
    try:
        async for message in query(prompt=prompt, options=options, transport=transport):
            if show:
                show(message)
    except OrchestratorError:
        raise
    except Exception as error:  # the SDK raises bare ones too, and the container can provoke them
        raise OrchestratorError(" ".join(str(error).split())) from error
    if live.agents.result.get("is_error"):
        raise OrchestratorError(f"The agent failed: {live.agents.result.get('result')}")
