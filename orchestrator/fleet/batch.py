"""Runs many tasks, each in its own sandbox. However one of them ends, the rest go on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import anyio
import tenacity
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator.agent.options.fields import command_for
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError, Status
from orchestrator.fleet import tasks as task_list
from orchestrator.fleet.results import ResultsFile, TaskResult
from orchestrator.fleet.tasks import Task
from orchestrator.gateway import upstream
from orchestrator.principal import Principal
from orchestrator.run import runloop
from orchestrator.run.live import LiveRun, status_of
from orchestrator.run.opening import Plan, open_run, workspace_folder
from orchestrator.run.task import Outcome, perform, unattended

_ATTEMPTS = 3


async def run_batch(
    tasks: str | PathLike[str] | Iterable[Mapping[str, Any]],
    config: SandboxConfig | None = None,
    options: ClaudeAgentOptions | None = None,
    *,
    jobs: int = 4,
    results: str | PathLike[str] | None = None,
    budget_usd: float | None = None,
    principal: Principal | None = None,
    on_result: Callable[[TaskResult], None] | None = None,
) -> list[TaskResult]:
    """Run `tasks`, a JSON Lines file or dictionaries, `jobs` at a time. Results keep their order.

    With a `results` file, tasks that it shows as finished are skipped, and `budget_usd` counts
    what its earlier runs spent. `principal` is for the tasks that name none.
    """
    checked = (
        task_list.read(Path(tasks)) if isinstance(tasks, str | PathLike) else task_list.given(tasks)
    )
    if jobs < 1:
        raise ConfigError(f"jobs must be at least 1, not {jobs}.")
    config, options = config or SandboxConfig.load(), options or unattended()
    if not options.env.keys() & {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"}:
        await runloop.call(upstream.prepare(config.gateway))  # one error, not one for each task
    with ResultsFile(Path(results) if results else None) as file:
        if budget_usd is not None:
            config = config.changed(
                budget={"group": f"batch-{file.batch}", "group_usd": budget_usd}
            )
        batch = _Batch(config, options, principal, file, on_result)
        waiting = iter(checked)
        try:
            async with anyio.create_task_group() as workers:
                for _ in checked[:jobs]:
                    workers.start_soon(batch.work, waiting)
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return [batch.ended[task.id] for task in checked]


@dataclass
class _Batch:
    config: SandboxConfig
    options: ClaudeAgentOptions
    principal: Principal | None
    file: ResultsFile
    on_result: Callable[[TaskResult], None] | None

    def __post_init__(self) -> None:
        self.ended: dict[str, TaskResult] = {}
        self._cap_reached: str | None = None

    async def work(self, waiting: Iterator[Task]) -> None:
        for task in waiting:
            result = self.file.finished(task) or TaskResult(None, Status.INTERRUPTED, id=task.id)
            if not result.skipped:
                try:
                    await self._run(task, result)
                finally:
                    self.file.add(task, result)
            self.ended[task.id] = result
            if self.on_result:
                self.on_result(result)

    async def _run(self, task: Task, result: TaskResult) -> None:
        if self._cap_reached:
            result.status, result.error = Status.BUDGET_REACHED, self._cap_reached
            return
        # A task that failed would only be paid for twice. A sandbox that failed deserves a retry.
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda _: result.status == Status.SANDBOX_FAILED),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=tenacity.wait_random_exponential(multiplier=0.5, max=5),
            retry_error_callback=lambda _: None,
        )(self._attempt, task, result)
        if result.status == Status.BUDGET_REACHED and "group_usd" in (result.error or ""):
            self._cap_reached = result.error

    async def _attempt(self, task: Task, result: TaskResult) -> None:
        outcome = Outcome(None, Status.INTERRUPTED)
        try:
            workspace = workspace_folder(task.workspace or self.options.cwd)
            command = None if task.setup else command_for(self.options, workspace, self.config)
            plan = Plan(self.config, workspace, task.principal or self.principal)
            live = await runloop.keep(open_run(plan, command=command), LiveRun.interrupt)
            await perform(
                live, task.prompt, self.options, outcome, setup=task.setup, check=task.check
            )
        except Exception as error:
            outcome.status, outcome.error = status_of(error), str(error)
        finally:
            outcome.cost_usd += result.cost_usd
            vars(result).update(vars(outcome), attempts=result.attempts + 1)
