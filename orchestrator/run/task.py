"""One unattended task in a live run: set-up, the agent, then the check."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator.errors import OrchestratorError, Status
from orchestrator.run.lifecycle import status_of
from orchestrator.run.live import LiveRun
from orchestrator.tasks import in_thread
from orchestrator.wire.process import Process

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions, Message

log = logging.getLogger(__name__)

_TAIL = 4000  # of a command's output: where test runners put their summary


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
    """The end of what the check, or a failed set-up command, printed."""


def unattended(**options: Any) -> "ClaudeAgentOptions":
    """Claude Code as it comes, with the container and the policy in place of its prompts."""
    from claude_agent_sdk import ClaudeAgentOptions

    return ClaudeAgentOptions(
        system_prompt={"type": "preset", "preset": "claude_code"},
        permission_mode="bypassPermissions",
        disallowed_tools=["AskUserQuestion"],
        **options,
    )


class UnattendedTask:
    def __init__(self, prompt: str, *, setup: str | None, check: str | None) -> None:
        self.run: LiveRun | None = None
        self._prompt, self._setup, self._check = prompt, setup, check
        self._output: str | None = None

    async def perform(
        self,
        live: LiveRun,
        options: "ClaudeAgentOptions",
        show: "Callable[[Message], None] | None" = None,
    ) -> None:
        """Ends the run."""
        async with live as self.run:
            await in_thread(live.record.update, prompt=self._prompt)
            if self._setup and (code := await self._shell(live, self._setup)):
                raise OrchestratorError(f"The set-up command exited with code {code}.")
            self._output = None
            await _converse(live, self._prompt, options, show)
            if self._check and (code := await self._shell(live, self._check)):
                raise CheckFailed(f"The check exited with code {code}.")

    def outcome(self, error: Exception | None = None) -> Outcome:
        """However it ended, a cancellation included. `error` is what was raised on the way."""
        said = str(error) if error else None
        if (run := self.run) is None:
            return Outcome(None, status_of(error) if error else Status.INTERRUPTED, error=said)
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
            self._output,
        )

    async def _shell(self, live: LiveRun, command: str) -> int:
        async def attend(process: Process) -> int:
            done = await process.communicate(limit=live.plan.config.limits.output)
            self._output = done.stdout[-_TAIL:].decode(errors="replace")
            live.egress.note_output(self._output)
            return done.exit_code

        log.info("$ %s", command)
        return await live.command(["/bin/sh", "-c", f"exec 2>&1\n{command}"], attend)


async def _converse(
    live: LiveRun,
    prompt: str,
    options: "ClaudeAgentOptions",
    show: "Callable[[Message], None] | None",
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
