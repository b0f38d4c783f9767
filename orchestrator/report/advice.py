"""Answers "may I apply it?" from the records. Pure. It never says that a change is correct."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from orchestrator.errors import Status
from orchestrator.records.runs import RunRecord
from orchestrator.records.verify import Finding
from orchestrator.records.wording import count
from orchestrator.report.activity import Activity
from orchestrator.workspace.changes import Changes


class Point(NamedTuple):
    tone: Literal["good", "warn", "bad"]
    text: str


@dataclass(frozen=True)
class Advice:
    headline: Point
    points: list[Point]
    may_apply: bool


def advise(
    record: RunRecord, audit: Finding, activity: Activity, changes: Changes, *, sealed: bool
) -> Advice:
    points = [_outcome(record), _trail(audit, activity, changes, sealed)]
    if changes.held:
        held = count(len(changes.held), "file")
        points.append(Point("warn", f"{held} held back, which apply leaves out unless told."))
    kinds = {"tool.verdict": "tool call", "network.request": "network request"}
    kinds["model.request"] = "model request"
    refused = [count(n, noun) for kind, noun in kinds.items() if (n := activity.refused[kind])]
    if refused:
        points.append(Point("warn", f"Refused: {', '.join(refused)}."))
    if unrecorded := activity.facts.get("run.ended", {}).get("unrecorded"):
        points.append(Point("warn", f"{count(unrecorded, 'event')} could not be recorded."))

    tones = {point.tone for point in points}
    if "bad" in tones:
        return Advice(Point("bad", "Do not apply"), points, False)
    if record.status is Status.RUNNING:
        return Advice(Point("warn", "Still running"), points, False)
    tone: Literal["good", "warn"] = "warn" if "warn" in tones else "good"
    if not changes.files:
        return Advice(Point(tone, "Nothing to apply"), points, False)
    if changes.applied:
        return Advice(Point(tone, "Already applied"), points, False)
    headline = "Look closely before you apply" if tone == "warn" else "Ready for your review"
    return Advice(Point(tone, headline), points, True)


def _outcome(record: RunRecord) -> Point:
    match record.status:
        case Status.DONE:
            return Point("good", "The run finished.")
        case Status.RUNNING:
            return Point("warn", "The run has not ended. The changes are those of its last save.")
        case Status.CRASHED:
            return Point("warn", "The host process died. The changes are those of its last save.")
        case status:
            return Point("warn", record.error or f"The run ended as {status.replace('_', ' ')}.")


def _trail(audit: Finding, activity: Activity, changes: Changes, sealed: bool) -> Point:
    if audit.state == "tampered":
        return Point("bad", f"The audit trail does not verify. {audit.detail}")
    if not sealed:
        return Point("bad", "The patch is not the one that the audit trail names.")
    signed = activity.facts.get("run.ended", {}).get("patch_sha256")
    if audit.state != "complete" or (signed is None and changes.files):
        return Point("warn", "The audit trail verifies, but it does not name this patch.")
    return Point(
        "good", "The audit trail verifies" + (", and names this patch." if changes.files else ".")
    )
