"""`runs` and `show`: what the run store knows."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, run_argument, with_config
from orchestrator.errors import OrchestratorError, Status
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.records.runs import RunRecord

_FILES_SHOWN = 20
_FOLDER_WIDTH = 28


@click.command()
@click.option("--user", help="Only this user's runs.")
@click.option("--tenant", help="Only this tenant's runs.")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status]),
    metavar="STATUS",
    help="Only runs with this status, such as running, done or crashed.",
)
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(0, 10**9),
    default=20,
    metavar="N",
    help="The newest N runs: 20 unless given, 0 for all.",
)
@json_flag
@with_config
def runs(
    config: SandboxConfig,
    user: str | None,
    tenant: str | None,
    status: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, newest first."""
    from orchestrator.records.runs import RunStore
    from orchestrator.records.wording import money

    found = RunStore(config.records).list(
        user=user, tenant=tenant, status=Status(status) if status else None, limit=limit or None
    )
    faults: list[OrchestratorError] = []
    if as_json:
        output.print_json([_as_json(record, faults) for record in found])
    elif not found:
        output.note("No runs match." if user or tenant or status else "There are no runs yet.")
    else:
        rows = [
            (
                record.id,
                f"{record.started_at.astimezone():%Y-%m-%d %H:%M}",
                record.status,
                record.principal,
                money(record.cost_usd),
                len(_changed(record, faults)),
                _folder(record.workspace),
                one_line(_purpose(record, faults), 48),
            )
            for record in found
        ]
        output.table(
            ("RUN", "STARTED", "STATUS", "USER", "COST", "FILES", "WORKSPACE", "PROMPT"), rows
        )
    if faults:
        raise faults[0]


@click.command()
@run_argument
@json_flag
@with_config
def show(config: SandboxConfig, run: str, as_json: bool) -> None:
    """Show how a run went. RUN is an id, a unique prefix or `last`."""
    from orchestrator.records.runs import RunStore

    record = RunStore(config.records).find(run)
    faults: list[OrchestratorError] = []
    if as_json:
        output.print_json(_as_json(record, faults))
    else:
        _describe(record, faults)
    if record.ours or record.folder.is_dir():
        record.changes()  # raises if the run is damaged
    if faults:
        raise faults[0]


def _describe(record: RunRecord, faults: list[OrchestratorError]) -> None:
    from orchestrator.records.wording import duration, money

    files, ended = _changed(record, faults), record.ended_at
    more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
    prompt, command = _asked(record, faults)
    facts = {
        "Run": record.id,
        "Status": record.status,
        "Error": record.error,
        "User": record.principal,
        "Started": f"{record.started_at.astimezone():%Y-%m-%d %H:%M:%S %Z} on {record.host}",
        "Took": ended and duration((ended - record.started_at).total_seconds()),
        "Cost": record.cost_usd is not None and money(record.cost_usd),
        "Resumes": record.parent,
        "Workspace": record.workspace,
        "Command": command,
        "Changed": ", ".join(files[:_FILES_SHOWN]) + more,
        "Records": record.folder.is_dir() and record.folder,
    }
    for name, value in facts.items():
        if value:
            output.result(f"{name:<11}{one_line(str(value))}")
    for name, text in [("Prompt", prompt), ("Result", record.result)]:
        if text:  # indented, so that the agent's words cannot pass for the lines above
            output.result("\n    ".join([f"\n{name}", *text.split("\n")]))


def _folder(workspace: str | None) -> str:
    """Short, and cut at the front, because its end tells one project from another."""
    if not workspace:
        return ""
    if Path(workspace).is_relative_to(home := Path.home()):
        workspace = str("~" / Path(workspace).relative_to(home))
    return workspace if len(workspace) <= _FOLDER_WIDTH else f"…{workspace[1 - _FOLDER_WIDTH :]}"


def _asked(record: RunRecord, faults: list[OrchestratorError]) -> tuple[str | None, str | None]:
    """One damaged run must not hide the others, so its error waits until they are printed."""
    try:
        return record.asked()
    except OrchestratorError as error:
        faults.append(error)
        return None, None


def _changed(record: RunRecord, faults: list[OrchestratorError]) -> list[str]:
    """Only a run's end puts its files in its row. Before that, its last checkpoint has them."""
    if record.ended_at is None and (record.ours or record.folder.is_dir()):
        try:
            return record.changes().files
        except OrchestratorError as error:
            faults.append(error)
    return record.changed_files


def _purpose(record: RunRecord, faults: list[OrchestratorError]) -> str:
    known = len(faults)
    prompt, command = _asked(record, faults)
    if len(faults) > known:
        return "(damaged)"
    text = prompt or (f"$ {command}" if command else f"({record.error or 'no prompt'})")
    return f"(resumes {record.parent[:6]}) {text}" if record.parent else text


def _as_json(record: RunRecord, faults: list[OrchestratorError]) -> dict[str, Any]:
    prompt, command = _asked(record, faults)
    return {
        "run_id": record.id,
        "status": record.status,
        "principal": record.principal.model_dump(),
        "host": record.host,
        "parent": record.parent,
        "workspace": record.workspace,
        "session_id": record.session_id,
        "started_at": record.started_at.isoformat(),
        "ended_at": record.ended_at and record.ended_at.isoformat(),
        "prompt": prompt,
        "command": command,
        "result": record.result,
        "error": record.error,
        "cost_usd": record.cost_usd,
        "changed_files": _changed(record, faults),
        "patch_sha256": record.patch_sha256,
    }
