"""The report of one run, and its answer to "may I apply it?". It never calls a change correct."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from orchestrator.errors import OrchestratorError, Status
from orchestrator.guard.verdict import Verdict
from orchestrator.guard.verification import standing
from orchestrator.records import logs
from orchestrator.records.runs import RunRecord
from orchestrator.records.soundness import Unverified
from orchestrator.records.verify import read_events, verify
from orchestrator.records.wording import command_in_words, count
from orchestrator.report import receipt
from orchestrator.report.activity import Activity
from orchestrator.report.attempts import Row
from orchestrator.report.diff import lay_out
from orchestrator.report.page import render
from orchestrator.text import some
from orchestrator.workspace.changes import Changes, changes_of

MAX_FILES = 1000
_LOG_SHOWN = 40_000

_REFUSABLE = {
    "tool.verdict": "tool call",
    "network.request": "network request",
    "model.request": "model request",
}


class Point(NamedTuple):
    tone: Literal["good", "warn", "bad"]
    text: str
    invites_apply: bool = False


def run_report(run: RunRecord, attempts: Sequence[Row] = ()) -> str:
    run.require_folder()
    audit, head = verify(run.folder, run=run.id, last_hash=run.audit_hash)
    activity = Activity(run.started_at)
    for event in read_events(run.folder):
        activity.add(event)
    try:
        changes, sealed = changes_of(run), True
    except Unverified:
        changes, sealed = changes_of(run, unverified=True), False
    points = [
        _outcome(run),
        _trail(audit, activity, changes, sealed),
        *_verification(activity, changes),
        *_warnings(activity, changes),
    ]
    try:
        stated = receipt_of(run) if sealed else []
    except OrchestratorError as error:
        stated = []
        if audit.allowed:  # else that is said already
            points.append(Point("bad", f"It can have no receipt. {error}"))
    return render(
        "run.html",
        run=run,
        audit=audit,
        head=head,
        activity=activity,
        headline=_headline(run, changes, {point.tone for point in points}),
        points=points,
        attempts=attempts,
        receipt=stated,
        logs=[(name, logs.in_brief(text, _LOG_SHOWN)) for name, text in logs.read(run.folder)],
        files=lay_out(changes),
        max_files=MAX_FILES,
    )


def receipt_of(run: RunRecord) -> list[tuple[str, str]]:
    """Empty until it has ended. Raises if its trail, or that of an earlier run, is damaged."""
    return receipt.in_words(receipt.statement(run)) if run.audit_hash and run.patch_sha256 else []


def _headline(run: RunRecord, changes: Changes, tones: set[str]) -> Point:
    if "bad" in tones:
        return Point("bad", "Do not apply")
    if run.status is Status.RUNNING:
        return Point("warn", "Still running")
    tone: Literal["good", "warn"] = "warn" if "warn" in tones else "good"
    if not changes.files:
        return Point(tone, "Nothing to apply")
    if changes.applied:
        return Point(tone, "Already applied")
    text = "Look closely before you apply" if tone == "warn" else "Ready for your review"
    return Point(tone, text, invites_apply=True)


def _outcome(run: RunRecord) -> Point:
    match run.status:
        case Status.DONE:
            return Point("good", "The run finished.")
        case Status.RUNNING:
            return Point("warn", "The run has not ended. The changes are those of its last save.")
        case Status.CRASHED:
            return Point("warn", "The host process died. The changes are those of its last save.")
        case status:
            return Point("warn", run.error or f"The run ended as {status.replace('_', ' ')}.")


def _trail(audit: Verdict, activity: Activity, changes: Changes, sealed: bool) -> Point:
    if not audit.allowed:
        return Point("bad", f"The audit trail does not verify. {audit.reason}")
    if not sealed:
        return Point("bad", "The patch is not the one that the audit trail names.")
    signed = activity.facts.get("run.ended", {}).get("patch_sha256")
    if audit.by != "complete" or (signed is None and changes.files):
        return Point("warn", "The audit trail verifies, but it does not name this patch.")
    rest = ", and names this patch." if changes.files else "."
    return Point("good", f"The audit trail verifies{rest}")


def _verification(activity: Activity, changes: Changes) -> Iterator[Point]:
    if not activity.verifications:
        return
    state, checks = standing(activity.verifications, changes.sha256)
    if state == "stale":
        yield Point("warn", "The files changed after the verification.")
    for check in checks:
        passed, command = check.get("passed") is True, command_in_words(check.get("argv"))
        how = "passed" if passed else "failed"
        yield Point("good" if passed else "warn", f"In a fresh sandbox, this {how}: {command}")
        if isinstance(paths := check.get("protected_changes"), list) and paths:
            yield Point("warn", f"Protected, so verified without: {some([*map(str, paths)])}.")


def _warnings(activity: Activity, changes: Changes) -> Iterator[Point]:
    if held := len(changes.held):
        yield Point("warn", f"{count(held, 'file')} held back, which apply leaves out unless told.")
    if refused := [
        count(n, of) for kind, of in _REFUSABLE.items() if (n := activity.refused[kind])
    ]:
        yield Point("warn", f"Refused: {', '.join(refused)}.")
    if unrecorded := activity.facts.get("run.ended", {}).get("unrecorded"):
        yield Point("warn", f"{count(unrecorded, 'event')} could not be recorded.")
