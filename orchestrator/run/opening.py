"""Starts a run: its record, its container and its files, all at once. Or leaves nothing."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Self

from orchestrator.agent.options.command import Command
from orchestrator.backends.teardown import to_its_end
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.policy.policy import Policy
from orchestrator.principal import Principal
from orchestrator.records.audit import Event
from orchestrator.records.run import Run
from orchestrator.records.runs import RunRecord, RunStore
from orchestrator.records.soundness import checked_save
from orchestrator.run.cell import Cell
from orchestrator.run.conversations import Conversations, earlier_run
from orchestrator.run.live import LiveRun, status_of
from orchestrator.run.notices import Notices
from orchestrator.run.resuming import not_applied
from orchestrator.store import saves
from orchestrator.text import some
from orchestrator.workspace.inbound.source import Source

log = logging.getLogger(__name__)


def workspace_folder(named: str | PathLike[str] | None) -> Path | None:
    if named is None:
        return None
    folder = Path(named).expanduser().absolute()
    if not folder.is_dir():
        raise ConfigError(f"The workspace {folder} is not a folder. Name the project's folder.")
    return folder


@dataclass(frozen=True)
class Plan:
    """What a run is to be."""

    config: SandboxConfig
    workspace: Path | None = None
    principal: Principal | None = None
    resume: str | None = None
    """The run whose files and conversation this one carries on."""
    on_event: Callable[[Event], None] | None = None
    drop_in: bool = False
    """Its program was written for the stock SDK, and knows nothing of copies and changes."""

    async def following(self, command: Command) -> Self:
        """An SDK program that resumes a conversation expects the files that it left, too."""
        if command.resume is None and not command.continues:
            return self
        asked = (self.config, self.principal or Principal.local(), command, self.folder)
        record = await asyncio.to_thread(earlier_run, *asked)
        if record is None or record.workspace != str(self.folder or ""):
            return self
        save = await asyncio.to_thread(checked_save, record.folder)
        # Once applied, they are in the folder, along with whatever the user has done since.
        missing = set(await asyncio.to_thread(not_applied, save, self.folder))
        unapplied = missing - set(save.held) or (missing and missing == set(save.changes))
        return replace(self, workspace=None, resume=record.id) if unapplied else self

    @property
    def folder(self) -> Path | None:
        return self.workspace.resolve() if self.workspace else None


async def open_run(plan: Plan, cell: Cell | None = None, command: Command | None = None) -> LiveRun:
    """Claim `cell`, or start one. With `command`, the agent starts while the files go in."""
    config = plan.config
    beginning: asyncio.Task[Run] | None = None
    scanning: asyncio.Task[Source] | None = None
    try:
        parent = await asyncio.to_thread(_parent, plan) if plan.resume else None
        principal = parent.principal if parent else plan.principal or Principal.local()
        folder = Path(parent.workspace) if parent and parent.workspace else plan.folder
        redactor, policy = Redactor(config.policy), Policy(config.policy, principal)

        def begin() -> Run:
            return RunStore(config.records).begin(
                principal,
                workspace=str(folder or ""),
                parent=parent.id if parent else None,
                group=config.budget.group,
                on_event=plan.on_event,
                redactor=redactor,
            )

        def scan() -> Source:
            return Source.saved(parent.folder, config) if parent else Source.scan(folder, config)

        beginning = asyncio.create_task(asyncio.to_thread(begin))
        if cell is None or cell.workspace is None:
            scanning = asyncio.create_task(asyncio.to_thread(scan))
        cell = cell or await Cell.start(config)
        cell.config = config  # a pool's cell takes its policy and budget from the run
        if scanning:
            if command and command.may_start_early:
                await cell.start_agent_ahead(command)
            await _load(cell, await asyncio.shield(scanning))
        run = await asyncio.shield(beginning)
        _record_start(run, cell)
        assert cell.workspace is not None
        conversations = Conversations(
            config, run, cell.guest, folder, parent, cell.workspace.resumes
        )
        notices = Notices(run.id, folder, not (folder or parent)) if plan.drop_in else None
        if notices and command and command.skips_project_settings:
            notices.note_settings_skipped()
        workspace = plan.workspace or folder
        return LiveRun(cell, run, workspace, policy, redactor, conversations, notices)
    except BaseException as error:
        await to_its_end(asyncio.create_task(_abandon(cell, beginning, scanning, error)))
        raise


def _parent(plan: Plan) -> RunRecord:
    record = RunStore(plan.config.records).find(plan.resume or "")
    if plan.workspace:
        raise ConfigError("A resumed run has its own files. Leave `workspace` out.")
    asked, owner = plan.principal or record.principal, record.principal
    if (asked.user, asked.tenant) != (owner.user, owner.tenant):
        raise ConfigError(f"Run {record.id} is not {asked.user}'s, so they cannot resume it.")
    record.require_resumable()
    if record.parent and saves.Save.read(record.folder) is None:
        log.warning("Run %s saved nothing, so this goes on from run %s.", record.id, record.parent)
        return _parent(replace(plan, resume=record.parent, principal=asked))
    return replace(record, principal=asked)


async def _load(cell: Cell, source: Source) -> None:
    try:
        await cell.load(source)
    except OrchestratorError as error:
        raise await cell.explain(error) from None


def _record_start(run: Run, cell: Cell) -> None:
    config, workspace = cell.config, cell.workspace
    assert workspace is not None
    run.trail.record(
        "sandbox.ready",
        **asdict(cell.container.isolation),
        config_sha256=hashlib.sha256(config.model_dump_json().encode()).hexdigest(),
        limits=cell.container.limits.model_dump(),
        network=config.network.mode,
    )
    run.trail.record(
        "workspace.loaded",
        files=workspace.file_count,
        withheld=workspace.withheld,
        save_version=saves.VERSION,
    )
    if workspace.withheld:
        log.warning(
            "Withheld from the sandbox: %s. To let a secret in, such as a test's fixture, name it "
            "with --include or workspace.include.",
            some(workspace.withheld),
        )


async def _abandon(
    cell: Cell | None,
    beginning: asyncio.Task[Run] | None,
    scanning: asyncio.Task[Source] | None,
    error: BaseException,
) -> None:
    if cell:
        await cell.destroy()
    await asyncio.gather(*filter(None, (beginning, scanning)), return_exceptions=True)
    if scanning and not scanning.exception():
        scanning.result().release()
    if beginning and not beginning.exception():
        await asyncio.to_thread(beginning.result().finish, status_of(error), error=str(error))
