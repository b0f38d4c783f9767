"""`batch`: many tasks from a JSON Lines file."""

from __future__ import annotations

import logging
import sys
from typing import TYPE_CHECKING

import click

from orchestrator.cli import advice, output
from orchestrator.cli.options import (
    json_flag,
    with_include,
    with_principal,
    with_sandbox_config,
    with_task,
    with_variables,
)
from orchestrator.errors import Status
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.fleet.results import TaskResult
    from orchestrator.principal import Principal


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.option("--jobs", type=click.IntRange(min=1), default=4, metavar="N", help="Default: 4.")
@click.option("--results", metavar="FILE", help="Default: NAME.results.jsonl, beside FILE.")
@click.option("--budget", type=float, metavar="USD", help="The most that all tasks may spend.")
@json_flag
@with_sandbox_config
@with_include
@with_variables
@with_task
@with_principal
def batch(
    config: SandboxConfig,
    principal: Principal,
    file: str,
    jobs: int,
    results: str | None,
    budget: float | None,
    as_json: bool,
) -> None:
    """Run the tasks in a JSON Lines file. A rerun skips those that finished."""
    from collections import Counter
    from dataclasses import asdict
    from pathlib import Path

    from orchestrator.cli.loop import until_interrupted
    from orchestrator.cli.progress import status_line
    from orchestrator.fleet import tasks

    try:
        checked = tasks.read(Path(file))
    except tasks.BadTasks as error:
        for problem in error.problems:
            output.note(one_line(f"error: {file}: {problem}"))
        sys.exit(error.status.exit_code)

    if (empty := sum(not task.workspace for task in checked)) and advice.repository_here():
        output.note(f'Tasks with no "workspace" get none of your files: {empty} here.', "yellow")

    from orchestrator.fleet.batch import run_batch

    logging.getLogger("orchestrator.output").disabled = True  # many at once; `logs` has each
    results = results or str(Path(file).with_suffix(".results.jsonl"))
    statuses, cost = Counter[Status](), 0.0

    def totals() -> str:
        counts = "".join(f", {count} {status}" for status, count in list(statuses.items()))
        return f"{statuses.total()} of {len(checked)} ended{counts}, ${cost:.4f}"

    def show(result: TaskResult) -> None:
        nonlocal cost
        statuses[result.status] += 1
        cost += result.cost_usd
        if as_json:
            output.print_json({"id": result.id, **asdict(result)})
        else:
            output.result(_line(result))

    with status_line(totals):
        until_interrupted(
            run_batch(
                file,
                config,
                jobs=jobs,
                results=results,
                budget_usd=budget,
                principal=principal,
                on_result=show,
            )
        )
    output.note(f"{totals()}. Results: {results}")
    sys.exit(max(status.exit_code for status in statuses))


def _line(result: TaskResult) -> str:
    said = "(finished earlier)" if result.skipped else result.error or result.result or ""
    facts = f"{result.status:<14} ${result.cost_usd:.4f}  {result.run_id or '-':<16}"
    return f"{one_line(result.id):<16} {facts}  {one_line(said, 100)}"
