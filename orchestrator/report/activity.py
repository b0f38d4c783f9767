"""What happened in a run, gathered in one pass over its events. Pure, and bounded in memory.

Totals count every event. Lists stop at a limit, and keep room for refusals, so that a flood of
harmless events cannot push one off the page.
"""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator.guard.trail import Event
from orchestrator.records.wording import Summary, summarise

MAX_STEPS = 1000  # and as many refusals again
MAX_REQUESTS = 200  # likewise

_MILESTONES = ("sandbox.ready", "workspace.loaded", "agent.prompt", "run.ended")
_ROUTINE = ("run.started", "model.request", "model.reply", "network.request", "service.connection")
_MAX_VERDICTS = 4  # for one call: the policy's, a hook's, a person's, and the gate's own


@dataclass
class TimelineRow:
    """One event, or the verdicts on one tool call."""

    seconds: float
    kind: str
    data: dict[str, Any]
    words: Summary
    verdicts: list[dict[str, Any]]
    seen_by_host: bool
    shortened: bool


@dataclass
class Activity:
    started_at: datetime
    steps: list[TimelineRow] = field(default_factory=list)
    steps_left_out: int = 0
    requests: Counter[Summary] = field(default_factory=Counter)
    """Network requests, alike ones together."""
    totals: Counter[str] = field(default_factory=Counter)
    """By kind of event. The verdicts on one call count once."""
    refused: Counter[str] = field(default_factory=Counter)
    cost_usd: float = 0
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The data of the last milestone of each kind."""
    verifications: list[dict[str, Any]] = field(default_factory=list)
    _calls: dict[str, TimelineRow] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        kind, data, words = event["kind"], event["data"], summarise(event)
        refused = words.decision == "deny"
        self.refused[kind] += refused
        earlier = self._calls.get(str(data.get("tool_use_id")))
        if earlier and _continues(earlier, data):
            earlier.verdicts.append(data)
            earlier.words = words
            earlier.seen_by_host |= event["source"] == "host"
            return
        self.totals[kind] += 1
        if kind in _MILESTONES:
            self.facts[kind] = data
        elif kind == "verify.ended":
            self.verifications.append(data)
        elif kind == "model.reply" and isinstance(cost := data.get("cost_usd"), int | float):
            self.cost_usd += cost
        elif kind == "network.request" and (
            words in self.requests or len(self.requests) < MAX_REQUESTS * (1 + refused)
        ):
            self.requests[words] += 1
        if refused or kind not in _ROUTINE:
            self._add_step(event, words, MAX_STEPS * (1 + refused))

    def _add_step(self, event: Event, words: Summary, limit: int) -> None:
        if len(self.steps) >= limit and event["kind"] != "run.ended":
            self.steps_left_out += 1
            return
        data = event["data"]
        if self.steps and _ends(self.steps[-1], event):
            self.steps.pop()
        step = TimelineRow(
            seconds=_seconds(event, self.started_at),
            kind=event["kind"],
            data=data,
            words=words,
            verdicts=[data] if words.decision else [],
            seen_by_host=event["source"] == "host",
            shortened="cut" in event,
        )
        self.steps.append(step)
        if event["kind"] == "tool.verdict":
            self._calls[str(data.get("tool_use_id") or id(step))] = step


def _continues(step: TimelineRow, verdict: dict[str, Any]) -> bool:
    """The container chooses the ids, so an id alone must not fold one call into another."""
    same = all(step.data.get(key) == verdict.get(key) for key in ("tool", "input"))
    return same and step.words.decision != "deny" and len(step.verdicts) < _MAX_VERDICTS


def _ends(step: TimelineRow, event: Event) -> bool:
    """A command needs one row, unless something happened while it ran."""
    kinds = (step.kind, event["kind"]) == ("command.started", "command")
    return kinds and step.data.get("argv") == event["data"].get("argv")


def _seconds(event: Event, started_at: datetime) -> float:
    try:
        return max(0, (datetime.fromisoformat(event["time"]) - started_at).total_seconds())
    except (ValueError, TypeError):  # an edited trail is shown too, under its warning
        return 0
