"""`run` and `resume`: one task, with its progress on stderr and its result on stdout."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import advice, imports, output
from orchestrator.cli.devcontainer import with_devcontainer
from orchestrator.cli.options import (
    Command,
    budget_option,
    capped,
    json_flag,
    with_principal,
    with_recording,
    with_run_config,
    with_task,
    workspace_option,
)
from orchestrator.cli.prompt import compose, warn_of_unread_stdin
from orchestrator.errors import ConfigError, OrchestratorError, Status
from orchestrator.text import one_line

if TYPE_CHECKING:
    from pathlib import Path

    from orchestrator.config import SandboxConfig
    from orchestrator.principal import Principal
    from orchestrator.run.attempts import Attempts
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
        budget_option,
        click.option("--max-turns", type=click.IntRange(min=1), metavar="N", help="Then stop."),
        click.option(
            "--attempts",
            "count",
            type=click.IntRange(1, 32),
            default=1,
            metavar="N",
            help="Run N at once, under one budget, and keep the first that verifies.",
        ),
        json_flag,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("prompt")
@workspace_option
@_task_options
@with_run_config
@with_task
@with_recording
@with_devcontainer
@with_principal
def run(config: SandboxConfig, principal: Principal, workspace: str | None, **task: Any) -> None:
    """Run one task in a sandbox. With - as PROMPT, read it from stdin."""
    with imports.uncollected():
        from orchestrator.run.plan import RunRequest, workspace_of

    _perform(lambda: RunRequest(config, workspace_of(workspace), principal), **task)


@click.command()
@click.argument("resumed", metavar="RUN")
@click.argument("prompt", required=False)
@_task_options
@with_run_config
@with_task
@with_recording
def resume(config: SandboxConfig, resumed: str, **task: Any) -> None:
    """Carry on a run's files, conversation and settings in a new sandbox.

    With no PROMPT, in Claude Code's own interface.
    """
    with imports.uncollected():
        from orchestrator.run.plan import RunRequest

    if click.get_current_context().params["include"]:
        output.note("A resumed run has its own files, so --include copies none in.", "yellow")
    if task["prompt"] is not None:
        return _perform(lambda: RunRequest(config, resume=resumed), **task)
    from orchestrator.cli.interactive import converse

    turns = click.get_current_context().params["max_turns"]
    if task["attachments"] or task["count"] > 1 or task["as_json"] or turns:
        raise ConfigError("--attach, --attempts, --json and --max-turns need a PROMPT.")
    config = _with_flags(config, task["artifacts"], task["budget"])
    return converse(RunRequest(config, resume=resumed))


def _perform(
    make_request: Callable[[], RunRequest],
    prompt: str,
    attachments: tuple[str, ...],
    artifacts: tuple[str, ...],
    budget: float | None,
    count: int,
    as_json: bool,
) -> None:
    with imports.uncollected():
        import logging
        import warnings
        from dataclasses import replace

        from orchestrator.cli.loop import blocking, until_interrupted
        from orchestrator.cli.progress import Progress
        from orchestrator.gateway import upstream
        from orchestrator.run.attempts import Attempts
        from orchestrator.run.supervisor import open_run
        from orchestrator.run.task import Outcome, foreseen, unattended
        from orchestrator.tasks import task_group

    progress, attempts, agent = Progress(count), None, dict[str, Any]()
    stdin_settled = "-" in (prompt, *attachments)
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        agent["can_use_tool"] = progress.ask
        warnings.filterwarnings("ignore", "can_use_tool")  # the policy's "ask" does reach it
    logging.getLogger("orchestrator.output").disabled = count > 1  # `logs` has each

    async def work(config: SandboxConfig, folder: Path | None, attempts: Attempts) -> None:
        async def attempt(index: int, asked: RunRequest) -> None:
            nonlocal stdin_settled
            asked = replace(asked, on_event=partial(progress.on_event, index))
            if agent and config.network.mode == "proxy":
                asked = replace(asked, on_blocked=progress.questions.may_reach)
            command = foreseen(asked, can_use_tool=bool(agent))
            async with await open_run(asked, command, needs=log_in) as live:
                options = await importing
                if not (live.plan.origin or asked.resume or index):
                    advice.no_workspace()
                stdin_settled = stdin_settled or warn_of_unread_stdin()
                with progress.shown():
                    show = partial(progress.on_message, index)
                    await attempts.tasks[index].perform(live, options, show)

        log_in = partial(upstream.prepare, config, {}, [folder])
        await log_in(wait=False)  # a missing key should start nothing
        async with task_group() as tasks:
            # The SDK is imported while the container and the binary start.
            make_options = imports.uncollected()(partial(unattended, config.task, **agent))
            importing = tasks.start_soon(blocking, make_options)
            await attempts.perform(attempt)
            importing.cancel()

    try:
        asked = make_request()
        config = _with_flags(asked.config, artifacts, budget)
        _require_verification(config, count)
        text = compose(prompt, attachments, config.gateway.request_size)
        attempts = Attempts(text, replace(asked, config=config), count)
        until_interrupted(work(config, asked.folder, attempts))
        outcome = attempts.outcome()
    except OrchestratorError as error:
        outcome = attempts.outcome() if attempts else Outcome(None, error.status)
        outcome = replace(outcome, status=error.status, error=str(error))
    except KeyboardInterrupt:
        outcome = attempts.outcome() if attempts else Outcome(None, Status.INTERRUPTED)
        outcome = replace(outcome, error="The run was interrupted.")
    if outcome.run_id and not stdin_settled:  # a slow writer may have had nothing ready at first
        warn_of_unread_stdin()
    _report(outcome, attempts, str(progress), as_json)
    sys.exit(outcome.status.exit_code)


def _require_verification(config: SandboxConfig, count: int) -> None:
    protects = any(click.get_current_context().params["protect"])
    if not config.task.verify and (count > 1 or protects):
        flag = "--protect" if protects else "--attempts"
        raise ConfigError(f"{flag} is for a verification. Add --verify CMD.")


def _with_flags(config: SandboxConfig, globs: tuple[str, ...], usd: float | None) -> SandboxConfig:
    artifacts = [*dict.fromkeys([*config.workspace.artifacts, *globs])]
    return capped(config.changed(workspace={"artifacts": artifacts}), usd)


def _report(outcome: Outcome, attempts: Attempts | None, totals: str, as_json: bool) -> None:
    from dataclasses import asdict

    from orchestrator.cli import summary

    every = attempts.outcomes() if attempts and len(attempts.tasks) > 1 else []
    try:
        if as_json:
            output.print_json(
                asdict(outcome) | ({"attempts": [*map(asdict, every)]} if every else {})
            )
        elif outcome.result and outcome.result not in (outcome.error or ""):
            output.result(outcome.result)
    finally:  # whatever became of stdout, say where the work is
        for number, each in enumerate(every, 1):
            state = "stopped" if each.status is Status.INTERRUPTED else each.error or each.status
            state = "kept" if each.run_id == outcome.run_id and each.verified else state
            facts = f"Attempt {number}, run {each.run_id or '-'}, ${each.cost_usd:.4f}: {state}"
            output.note(one_line(facts, 200))
        run = attempts.tasks[attempts.chosen].run if attempts else None
        summary.show(outcome, totals, run.plan if run else None)
