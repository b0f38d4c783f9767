"""One unattended task in a live run: set-up, the agent, then the check."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import anyio

from orchestrator.errors import OrchestratorError, Status
from orchestrator.run.live import LiveRun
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


async def perform(
    live: LiveRun,
    prompt: str,
    options: "ClaudeAgentOptions",
    outcome: Outcome,
    *,
    setup: str | None = None,
    check: str | None = None,
    show: "Callable[[Message], None] | None" = None,
) -> None:
    """Ends the run, and fills in `outcome` however it ends, a cancellation included."""
    outcome.run_id = live.run.id
    try:
        async with live:
            await anyio.to_thread.run_sync(lambda: live.run.update(prompt=prompt))
            if setup and (code := await _shell(live, setup, outcome)):
                raise OrchestratorError(f"The set-up command exited with code {code}.")
            outcome.output = None
            await _converse(live, prompt, options, show)
            if check and (code := await _shell(live, check, outcome)):
                raise CheckFailed(f"The check exited with code {code}.")
    except OrchestratorError as error:
        outcome.error = str(error)
        if live.status in (Status.RUNNING, Status.DONE):  # it was its record that failed
            live.status = error.status
    finally:
        text, changes = live.result.get("result"), live.saver.changes
        outcome.status = live.status
        outcome.result = text if isinstance(text, str) else None
        outcome.cost_usd = live.egress.gateway.cost_usd
        outcome.changed_files, outcome.held_files = changes.files, list(changes.held)
        outcome.artifacts = {name: str(copy) for name, copy in changes.artifacts.items()}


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
    if live.result.get("is_error"):
        raise OrchestratorError(f"The agent failed: {live.result.get('result')}")


async def _shell(live: LiveRun, command: str, outcome: Outcome) -> int:
    async def attend(process: Process) -> int:
        done = await process.communicate(limit=live.config.limits.output)
        outcome.output = done.stdout[-_TAIL:].decode(errors="replace")
        live.egress.note_output(outcome.output)
        return done.exit_code

    log.info("$ %s", command)
    return await live.command(["/bin/sh", "-c", f"exec 2>&1\n{command}"], attend)
