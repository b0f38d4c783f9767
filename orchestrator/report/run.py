"""The report of one run."""

from orchestrator.records.runs import RunRecord
from orchestrator.records.soundness import Unverified, examine
from orchestrator.records.verify import read_events
from orchestrator.report.activity import gather
from orchestrator.report.advice import advise
from orchestrator.report.diff import lay_out
from orchestrator.report.page import render

MAX_FILES = 1000


def run_report(record: RunRecord) -> str:
    record.require_folder()
    audit = examine(record.folder, record.audit_hash)
    activity = gather(read_events(record.folder), record.started_at)
    try:
        changes, sealed = record.changes(), True
    except Unverified:
        changes, sealed = record.changes(unverified=True), False
    return render(
        "run.html",
        run=record,
        audit=audit,
        activity=activity,
        advice=advise(record, audit, activity, changes, sealed=sealed),
        files=lay_out(changes),
        max_files=MAX_FILES,
    )
