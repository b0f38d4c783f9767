"""A run beside the other attempts at its task."""

from contextlib import suppress
from typing import NamedTuple

from orchestrator.errors import OrchestratorError, Status
from orchestrator.records.attempts import Race
from orchestrator.records.runs import RunRecord, RunStore
from orchestrator.records.verify import read_events
from orchestrator.records.wording import duration, money
from orchestrator.report.diff import lay_out
from orchestrator.workspace.changes import changes_of


class Row(NamedTuple):
    number: int
    run: str
    outcome: str
    files: int
    lines: str
    protected: int
    """How many protected paths it changed."""
    cost: str
    time: str


def compared(run: RunRecord, store: RunStore) -> list[Row]:
    """Empty if it was the only attempt. One that was removed, or is damaged, is left out."""
    race, rows = Race.read(run.folder) or Race([], run.id), []
    for number, run_id in enumerate(race.runs, 1):
        with suppress(OrchestratorError):
            rows.append(_row(number, store.find(run_id), chosen=run_id == race.chosen))
    return rows


def _row(number: int, run: RunRecord, chosen: bool) -> Row:
    files = lay_out(changes_of(run))
    checks = [event["data"] for event in read_events(run.folder, "verify.ended")]
    words = {Status.DONE: "kept" if chosen else "verified", Status.INTERRUPTED: "stopped"}
    return Row(
        number,
        run.id,
        words.get(run.status, run.status),
        len(files),
        f"+{sum(file.added for file in files)} -{sum(file.removed for file in files)}",
        max((check.get("protected_count", 0) for check in checks), default=0),
        money(run.cost_usd),
        duration((run.ended_at - run.started_at).total_seconds()) if run.ended_at else "-",
    )
