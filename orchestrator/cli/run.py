"""`run` and `resume`: one task, with its progress on stderr and its result on stdout."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import advice, output
from orchestrator.cli.devcontainer import with_devcontainer
from orchestrator.cli.options import (
    Command,
    json_flag,
    with_include,
    with_principal,
    with_sandbox_config,
    with_task,
    with_variables,
    workspace_option,
)
from orchestrator.cli.prompt import compose, warn_of_unread_stdin
from orchestrator.errors import OrchestratorError, Status
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.principal import Principal
    from orchestrator.run.plan import RunRequest
    from orchestrator.run.task import Outcome


def _task_options(command: Command) -> Command:
    options: list[Callable[[Command], Command]] = [
        click.option(
            "--attach",
            "attachments",
            metavar="FILE",
            multiple=True,
            help="Add this text to the prompt; - for stdin. May be repeated.",
        ),
        click.option("--setup", metavar="CMD", help="A shell command to run before the agent."),
        click.option(
            "--check", metavar="CMD", help="A shell command to run after it. Sets the exit code."
        ),
        click.option(
            "--artifact",
            "artifacts",
            metavar="GLOB",
            multiple=True,
            help="Also bring back these ignored files. May be repeated.",
        ),
        click.option("--budget", type=float, metavar="USD", help="The most that it may spend."),
        click.option("--max-turns", type=click.IntRange(min=1), metavar="N", help="Then stop."),
        json_flag,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("prompt")
@workspace_option
@_task_options
@with_sandbox_config
@with_include
@with_variables
@with_task
@with_devcontainer
@with_principal
def run(config: SandboxConfig, principal: Principal, workspace: str | None, **task: Any) -> None:
    """Run one task in a sandbox. With - as PROMPT, read it from stdin."""
    from orchestrator.run.plan import RunRequest, workspace_folder

    _perform(lambda: RunRequest(config, workspace_folder(workspace), principal), **task)


@click.command()
@click.argument("resumed", metavar="RUN")
@click.argument("prompt")
@_task_options
@with_sandbox_config
@with_include
@with_variables
@with_task
def resume(config: SandboxConfig, resumed: str, **task: Any) -> None:
    """Carry on a run's files, conversation and settings in a new sandbox."""
    from orchestrator.run.plan import RunRequest

    if click.get_current_context().params["include"]:
        output.note("A resumed run has its own files, so --include copies none in.", "yellow")
    _perform(lambda: RunRequest(config, resume=resumed), **task)


def _perform(
    make_request: Callable[[], RunRequest],
    prompt: str,
    attachments: tuple[str, ...],
    artifacts: tuple[str, ...],
    budget: float | None,
    as_json: bool,
) -> None:
    import warnings
    from dataclasses import replace

    from orchestrator.cli.loop import blocking, until_interrupted
    from orchestrator.cli.progress import Progress
    from orchestrator.gateway import upstream
    from orchestrator.run.supervisor import open_run
    from orchestrator.run.task import Outcome, UnattendedTask, unattended
    from orchestrator.tasks import task_group

    progress, task, agent = Progress(), None, dict[str, Any]()
    stdin_settled = "-" in (prompt, *attachments)
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        agent["can_use_tool"] = progress.ask
        warnings.filterwarnings("ignore", "can_use_tool")  # the policy's "ask" does reach it

    async def work(asked: RunRequest, task: UnattendedTask) -> None:
        nonlocal stdin_settled
        await upstream.prepare(asked.config.gateway)  # a missing key should not wait for an image
        async with task_group() as tasks:
            # The SDK is imported while the container starts.
            importing = tasks.start_soon(blocking, lambda: unattended(asked.config.task, **agent))
            async with await open_run(asked) as live:
                options = await importing
                if not (live.plan.workspace or asked.resume):
                    advice.no_workspace()
                stdin_settled = stdin_settled or warn_of_unread_stdin()
                with progress.shown():
                    await task.perform(live, options, progress.on_message)

    try:
        asked = make_request()
        config = _with_flags(asked.config, artifacts, budget)
        text = compose(prompt, attachments, config.gateway.request_size)
        task = UnattendedTask(text, setup=config.task.setup, check=config.task.check)
        asked = replace(asked, config=config, on_event=progress.on_event)
        until_interrupted(work(asked, task))
        outcome = task.outcome()
    except OrchestratorError as error:
        outcome = task.outcome(error) if task else Outcome(None, error.status, error=str(error))
    except KeyboardInterrupt:
        outcome = task.outcome() if task else Outcome(None, Status.INTERRUPTED)
        outcome = replace(outcome, error="The run was interrupted.")
    had_workspace = bool(task and task.run and task.run.plan.workspace)
    if outcome.run_id and not stdin_settled:  # a slow writer may have had nothing ready at first
        warn_of_unread_stdin()
    _report(outcome, str(progress), as_json, had_workspace)
    sys.exit(outcome.status.exit_code)


def _with_flags(config: SandboxConfig, globs: tuple[str, ...], usd: float | None) -> SandboxConfig:
    artifacts = [*dict.fromkeys([*config.workspace.artifacts, *globs])]
    budget = {} if usd is None else {"run_usd": str(usd)}
    return config.changed(workspace={"artifacts": artifacts}, budget=budget)


def _report(outcome: Outcome, totals: str, as_json: bool, had_workspace: bool) -> None:
    from dataclasses import asdict

    try:
        if as_json:
            output.print_json(asdict(outcome))
        elif outcome.result and outcome.result not in (outcome.error or ""):
            output.result(outcome.result)
    finally:  # whatever became of stdout, say where the work is
        _summarise(outcome, totals, had_workspace)


def _summarise(outcome: Outcome, totals: str, had_workspace: bool) -> None:
    if run_id := outcome.run_id:
        done = outcome.status == Status.DONE
        output.note(f"{outcome.status.replace('_', ' ')}: {totals}", "green" if done else "red")
        advice.list_files("Changed", outcome.changed_files)
        advice.list_files("Held", outcome.held_files)
        for copy in outcome.artifacts.values():
            output.note(one_line(f"Artifact: {copy}"))
        if outcome.changed_files:
            advice.next_steps(run_id, had_workspace=had_workspace)
    if outcome.error:
        output.note(f"error: {one_line(outcome.error)}")
    if outcome.output and outcome.status != Status.DONE and "logs" not in (outcome.error or ""):
        output.note(f"What it printed: orchestrator logs {outcome.run_id}")
