"""One task that takes a run from its plan to its sealed record, and owns all its other tasks.

The blocks of `_start` and `_serve` are the run. They open from the outside in, and whatever happens
they close from the inside out: ways out closed, agents stopped, work saved, container removed.
"""

import hashlib
import json
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskStatus
from anyio.lowlevel import checkpoint

from orchestrator.agent.options.command import Command
from orchestrator.errors import LimitError, OrchestratorError, SandboxError, Status
from orchestrator.guard.verification import standing
from orchestrator.policy.policy import Policy, redactor_for
from orchestrator.records.run import Run
from orchestrator.records.runs import RunStore
from orchestrator.run import inheritance, runloop
from orchestrator.run.agents import Agents
from orchestrator.run.container import BootedContainer
from orchestrator.run.conversations import Conversations
from orchestrator.run.egress import open_egress
from orchestrator.run.furnishing import Order, furnished
from orchestrator.run.lifecycle import Lifecycle, status_of
from orchestrator.run.live import LiveRun
from orchestrator.run.notices import Notices
from orchestrator.run.plan import Plan, RunRequest, make_plan
from orchestrator.run.saver import Saver
from orchestrator.run.spare import Claim, no_pool
from orchestrator.run.verification import Verifier
from orchestrator.store import saves
from orchestrator.tasks import background, in_thread, shielded, task_group
from orchestrator.text import some
from orchestrator.wire.process import NoRoom
from orchestrator.workspace.inbound.loading import Workspace
from orchestrator.workspace.inbound.source import Source

log = logging.getLogger(__name__)

T = TypeVar("T")

_COMMITS = '[ -e .git/logs/HEAD ] && git log -z --reverse -n 20 --no-merges --format=%B "$1"..'
_COMMITS_SECONDS = 5


async def open_run(
    asked: RunRequest,
    command: Command | None = None,
    claim: Claim = no_pool,
    *,
    needs: Callable[[], runloop.Work[None]] = checkpoint,
) -> LiveRun:
    """Start a run, or leave nothing but its record. Await this on the runs' loop.

    What it `needs`, such as a login, is awaited while its container starts, and may fail the start.
    """
    supervisor = Supervisor(await make_plan(asked, command), claim, needs)
    live: LiveRun = await runloop.start(supervisor.run)
    return live


class Supervisor:
    def __init__(self, plan: Plan, claim: Claim, needs: Callable[[], runloop.Work[None]]) -> None:
        self._plan, self._claim, self._needs = plan, claim, needs
        self._redactor = redactor_for(plan.config.policy)
        self._policy = Policy(plan.config.policy, plan.principal)
        self._life = Lifecycle()
        self._record: Run | None = None
        self._run: LiveRun | None = None

    async def run(self, *, task_status: TaskStatus[LiveRun]) -> None:
        try:
            with self._keeping_faults():
                await self._start(task_status)
        finally:
            with shielded():
                await self._end(sys.exception())

    async def _start(self, task_status: TaskStatus[LiveRun]) -> None:
        """The record is begun, the workspace is read and the container starts, all at once."""
        plan, claim = self._plan, self._claim
        tenant = plan.principal.tenant
        async with AsyncExitStack() as claims, task_group() as tasks:
            beginning, needed = tasks.start_soon(self._begin), tasks.start_soon(self._needs)
            starting: AbstractAsyncContextManager[BootedContainer] | None
            if not (starting := claim(lambda spare: spare.is_ready_for(tenant))):
                scanning = tasks.start_soon(self._scan, claims)
                order = Order(plan.config, tenant, _of(scanning), _of(beginning), plan.command)
                starting = furnished(order, lambda: claim(lambda s: not s.container.workspace))
            async with starting as container:
                await needed
                with self._keeping_faults():
                    await self._serve(container, await beginning, task_status)
                await self._save_last()

    async def _serve(
        self, container: BootedContainer, record: Run, task_status: TaskStatus[LiveRun]
    ) -> None:
        plan, life, workspace = self._plan, self._life, container.workspace
        assert workspace is not None
        _record_start(plan, record, container, workspace)
        conversations = Conversations(plan, record, container.guest, workspace.resumes)
        saver = Saver(plan, record, container.guest, workspace, conversations)
        notices = Notices(plan, record.id)
        async with task_group() as sessions, open_egress(plan, record, container, life) as egress:
            parts = (plan, life, record, container, egress, saver)
            agents = Agents(*parts, conversations, notices, self._policy, self._redactor, sessions)

            async def watch_clock() -> None:
                await anyio.sleep(seconds := plan.config.limits.timeout)
                said = f"The run reached its time limit of {seconds:g} s. Raise limits.timeout."
                life.stop(LimitError(said + egress.gateway.trouble.lately, Status.TIMED_OUT))

            async def watch_pipe() -> None:
                life.stop(await container.explain(await container.guest.wait_ended()))

            async def watch_limits() -> None:
                life.stop(await container.launched.overflow())

            saving = partial(saver.follow, life.stop)
            async with background(watch_clock, watch_pipe, watch_limits, saving):
                self._run = LiveRun(*parts, agents, Verifier(plan, record))
                life.begin(record.id)
                task_status.started(self._run)
                await life.stopping()
                agents.close_sessions()

    async def _save_last(self) -> None:
        assert self._run is not None
        life, container, saver = self._life, self._run.container, self._run.saver
        try:
            if container.guest.alive:
                try:
                    await saver.save(last=True)
                except NoRoom as error:  # a flood of processes must not cost the work
                    life.fail(error)
                    container.guest.kill_everyone()
                    await saver.save(last=True)
                if saver.changes.files and self._run.agents.result:
                    await _record_commits(self._run)
            elif not life.fault:  # it was lost just before the end, and some work with it
                raise await container.guest.wait_ended()
        except OrchestratorError as error:
            raise error if life.fault else await container.explain(error) from None

    async def _end(self, error: BaseException | None) -> None:
        """Seal the record. `error` is what kept the run from starting."""
        life, run, failure = self._life, self._run, None
        summary: dict[str, Any] = {}
        if run:
            await life.idle()  # a save that its owner began must not land after the seal
            # If there is anything to salvage, the run has a fault to report already.
            with self._keeping_faults(), suppress(OrchestratorError):
                await run.saver.salvage()
            with self._keeping_faults():
                summary = _sum_up(run)
                await self._policy.aclose()
            with self._keeping_faults():
                await _leave_tape(run)
        cause = error or life.fault or life.owners_error or (run.agents.last_error if run else None)
        status = status_of(cause) if cause else run.agents.status if run else Status.FAILED
        said = "" if isinstance(cause, anyio.get_cancelled_exc_class()) else str(cause or "")
        if run and status is Status.DONE and _failed_verification(run):
            status, said = Status.CHECK_FAILED, "Its verification failed."
        try:
            if self._record:
                await in_thread(self._record.finish, status, error=said or None, **summary)
        except Exception as unsealed:
            failure = unsealed
        life.end(status, failure)
        if life.fault and self._plan.drop_in:  # its program may have dropped the client
            runloop.forget(run)

    async def _begin(self) -> Run:
        plan = self._plan
        with shielded():  # a run that fails to start has a record too
            self._record = await in_thread(
                lambda: RunStore(plan.config.records).begin(
                    plan.principal,
                    workspace=plan.origin,
                    parent=plan.parent.id if plan.parent else None,
                    group=plan.config.budget.group,
                    on_event=plan.on_event,
                    redactor=self._redactor,
                )
            )
        assert self._record is not None
        await in_thread(inheritance.keep, self._record.folder, plan.chosen, self._redactor)
        return self._record

    async def _scan(self, claims: AsyncExitStack) -> Source:
        plan = self._plan
        if plan.parent:
            source = await in_thread(Source.saved, plan.parent.folder, plan.config)
        else:
            source = await in_thread(Source.of, plan.remote or plan.folder, plan.config)
        claims.callback(source.release)
        return source

    @contextmanager
    def _keeping_faults(self) -> Iterator[None]:
        """A failure to start is raised. A later one is kept for the owner, and the run winds on."""
        try:
            yield
        except Exception as error:
            if not self._run:
                raise
            if self._life.fault:
                log.warning("The run could not be wound down in full. %s", error)
            unclean = SandboxError(f"The run did not end cleanly: {error!r}")
            self._life.fail(error if isinstance(error, OrchestratorError) else unclean)


def _of(task: Awaitable[T]) -> Callable[[], Awaitable[T]]:
    return lambda: task


def _digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _record_start(plan: Plan, record: Run, container: BootedContainer, files: Workspace) -> None:
    record.trail.record(
        "sandbox.ready",
        **asdict(container.launched.isolation),
        config_sha256=hashlib.sha256(plan.config.model_dump_json().encode()).hexdigest(),
        policy_sha256=_digest(plan.config.policy.model_dump(mode="json", exclude_defaults=True)),
        limits=container.launched.limits.model_dump(),
        network=plan.config.network.mode,
        forwards=[forward.to for forward in plan.config.network.forwards],
    )
    if result := container.prepared and container.prepared.result:
        record.trail.record("setup.used", key=result.key, sha256=result.sha256, made_by=result.run)
        cached = "" if result.run == record.id else f", from run {result.run}"
        left = f" No part of the patch: {some(files.leftovers)}." if files.leftovers else ""
        log.info("Set-up is in place%s.%s", cached, left)
    record.trail.record(
        "workspace.loaded",
        files=files.file_count,
        withheld=files.withheld,
        save_version=saves.VERSION,
    )
    if files.withheld:
        log.warning(
            "Withheld from the sandbox: %s. To let a secret in, such as a test's fixture, name it "
            "with --include or workspace.include.",
            some(files.withheld),
        )


async def _record_commits(run: LiveRun) -> None:
    """The agent's commits stay inside, but their messages can go on the run's own."""
    workspace, guest = run.container.workspace, run.container.guest
    with anyio.move_on_after(_COMMITS_SECONDS), suppress(OrchestratorError):
        if workspace and workspace.baseline_commit:
            async with await guest.spawn_script(_COMMITS, workspace.baseline_commit) as git:
                said = (await git.communicate(limit=2**16)).stdout.decode(errors="replace")
            if messages := [text.strip() for text in said.split("\0") if text.strip()]:
                run.record.trail.record("agent.commits", source="container", messages=messages)


async def _leave_tape(run: LiveRun) -> None:
    """A run with no agent, such as `exec`, leaves a recording as it is."""
    life, tape = run.life, run.plan.tape
    if tape and (run.agents.any_started or tape.takes):
        error = life.fault or life.owners_error or run.agents.last_error
        status = status_of(error) if error else run.agents.status
        cut_short = bool(life.fault) or status is Status.INTERRUPTED
        await in_thread(tape.leave, cut_short=cut_short, went_well=not error)


def _failed_verification(run: LiveRun) -> bool:
    ended = run.verifier.ended
    return bool(ended) and standing(ended, run.saver.changes.sha256).state == "failed"


def _sum_up(run: LiveRun) -> dict[str, Any]:
    changes = run.saver.changes
    run.agents.notices.note_changes(changes)
    run.egress.report_blocked()
    return {
        "result": run.agents.answer,
        "cost_usd": run.egress.gateway.cost_usd,
        "changed_files": changes.files,
        "patch_sha256": changes.sha256 if changes else None,
    }
