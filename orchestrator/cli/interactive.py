"""`claude` and `shell`: the user's terminal, in a sandbox."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from orchestrator.cli import advice, output
from orchestrator.cli.devcontainer import with_devcontainer
from orchestrator.cli.options import (
    Command,
    budget_option,
    capped,
    with_principal,
    with_run_config,
    with_task,
)
from orchestrator.errors import OrchestratorError

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.principal import Principal
    from orchestrator.run.plan import RunRequest


def _workspace_option(command: Command) -> Command:
    def or_here(context: click.Context, _: object, named: str | None) -> str | None:
        if named is not None or context.params.get("resumed"):
            return named
        top = advice.repository_here()
        return None if not top or os.path.abspath(top) == os.path.expanduser("~") else top

    return click.option(
        "--workspace",
        metavar="DIR|URL[#REF]",
        type=click.Path(readable=False),
        callback=or_here,
        help="The folder or git URL to copy in. Default: the repository that you are in.",
    )(command)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS]")
@_workspace_option
@budget_option
@with_run_config
@with_task
@with_devcontainer
@with_principal
def claude(
    config: SandboxConfig,
    principal: Principal,
    workspace: str | None,
    arguments: tuple[str, ...],
    budget: float | None,
) -> None:
    """Open Claude Code's own interface in a sandbox. Its ARGUMENTS go behind --."""
    from orchestrator.run.plan import RunRequest, workspace_of

    converse(RunRequest(capped(config, budget), workspace_of(workspace), principal), arguments)


@click.command()
@click.argument("resumed", metavar="[RUN]", required=False, is_eager=True)
@_workspace_option
@with_run_config
@with_devcontainer
@with_principal
def shell(
    config: SandboxConfig, principal: Principal, workspace: str | None, resumed: str | None
) -> None:
    """Open a shell in a sandbox. With RUN, on that run's files."""
    from dataclasses import replace

    from orchestrator.cli.loop import until_interrupted
    from orchestrator.cli.questions import Questions
    from orchestrator.cli.terminal import Terminal
    from orchestrator.run.live import LiveRun
    from orchestrator.run.plan import RunRequest, workspace_of
    from orchestrator.run.supervisor import open_run

    terminal, opened = Terminal("To run a command, use `orchestrator exec`."), list[LiveRun]()
    asked = RunRequest(config, workspace_of(workspace), None if resumed else principal, resumed)
    asked = replace(asked, at_terminal=True, on_blocked=Questions(terminal).may_reach)

    async def work() -> int:
        async with await open_run(asked) as live:
            opened.append(live)
            _greet(live.record.id, live.plan.origin)
            seat = {**terminal.variables, **config.environment.variables}
            return await live.command(["bash"], terminal.attend, env=seat, window=terminal.window())

    try:
        sys.exit(until_interrupted(work()))
    finally:
        for live in opened:
            advice.list_files("Held", list(live.saver.changes.held))
            if changed := live.saver.changes.files:
                advice.list_files("Changed in the sandbox", changed)
                advice.next_steps(live.record.id, live.plan)


def converse(asked: RunRequest, arguments: Sequence[str] = ()) -> None:
    """Exits."""
    from dataclasses import replace
    from functools import partial

    from orchestrator.agent.options.interface import interface_for
    from orchestrator.cli import summary
    from orchestrator.cli.loop import until_interrupted
    from orchestrator.cli.progress import Progress
    from orchestrator.cli.questions import Questions
    from orchestrator.cli.terminal import Terminal
    from orchestrator.gateway import upstream
    from orchestrator.run.interface import AtTerminal
    from orchestrator.run.plan import attended
    from orchestrator.run.supervisor import open_run
    from orchestrator.run.task import RunTask

    terminal = Terminal("Without one, give a PROMPT to `orchestrator run` or `resume`.")
    questions, progress, task = Questions(terminal), Progress(), RunTask(asked.config.task)
    asked = replace(asked, at_terminal=True, on_blocked=questions.may_reach)
    asked = replace(asked, on_event=progress.on_event_at_terminal)

    async def work() -> None:
        log_in = partial(upstream.prepare, asked.config, {}, [asked.folder])
        await log_in(wait=False)  # a missing key should start nothing
        # The folder of a run that is resumed is not known yet.
        early = (
            None
            if asked.resume
            else interface_for(arguments, asked.folder, attended(asked.config, asked))
        )
        async with await open_run(asked, early.adapter if early else None, needs=log_in) as live:
            _greet(live.record.id, live.plan.origin)
            interface = early or interface_for(arguments, live.plan.workspace, live.plan.config)
            await task.around(live, AtTerminal(interface, terminal, questions.may_call).converse)

    try:
        until_interrupted(work())
        outcome = task.outcome()
    except OrchestratorError as error:
        outcome = task.outcome(error)
    except KeyboardInterrupt:
        outcome = replace(task.outcome(), error="The run was interrupted.")
    summary.show(outcome, str(progress), task.run.plan if task.run else None)
    if task.run and task.run.agents.conversations.newest:
        output.note(f"To go on: orchestrator resume {outcome.run_id}")
    sys.exit(outcome.status.exit_code)


def _greet(run_id: str, origin: str) -> None:
    from orchestrator.text import one_line

    files = f"a copy of {one_line(origin)}" if origin else "no files of yours: see --workspace"
    output.note(f"Run {run_id}, with {files}. Ctrl-] three times ends it.")
