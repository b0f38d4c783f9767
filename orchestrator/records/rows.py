"""Makes a run's row again from its trail. One that does not verify gives no outcome."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.errors import SandboxError, Status
from orchestrator.principal import Principal
from orchestrator.records.audit import Event
from orchestrator.records.soundness import examine
from orchestrator.records.verify import read_events
from orchestrator.store.saves import Save

_OUTCOME = ("status", "error", "cost_usd", "changed_files", "patch_sha256")
_NOTHING: Event = {"data": {}}


def row_from(folder: Path, *, verified: bool) -> tuple[dict[str, Any], str]:
    """The row, and the names of any texts in it that the trail had shortened."""
    first: dict[str, Event] = {}
    last: dict[str, Event] = {}
    for event in read_events(folder) if verified else ():
        first.setdefault(event["kind"], event)
        last[event["kind"]] = event
    started, ended = first.get("run.started", _NOTHING), last.get("run.ended")
    facts = started["data"]
    who = Principal(**started.get("principal", {"user": "unknown"}))
    asked = started if facts.get("prompt") else first.get("agent.prompt", _NOTHING)
    prompt = asked["data"].get("prompt")
    row = {
        "id": folder.name,
        "status": Status.CRASHED.value,
        "error": None if verified else "Its row was lost, and its audit trail does not verify.",
        "user_name": who.user,
        "tenant": who.tenant,
        "attributes": facts.get("attributes", {}),
        "host": facts.get("host", "an unknown host"),
        "parent": facts.get("parent"),
        "workspace": facts.get("workspace"),
        "prompt": None if prompt is None else str(prompt),
        "started_at": _time(started, folder),
        "changed_files": [],
    }
    sources = {"prompt": asked}
    if ended:
        answered = sources["result"] = last.get("agent.result", _NOTHING)
        result = answered["data"].get("result")
        row |= {name: ended["data"][name] for name in _OUTCOME}
        row["result"] = result if isinstance(result, str) else None
        found = examine(folder)
        row["audit_hash"] = found.hash if found.state == "complete" else None
        row["ended_at"] = _time(ended, folder)
        if "changed_files" in ended.get("cut", ()):
            with suppress(SandboxError):
                row["changed_files"] = list((Save.read(folder) or Save(folder)).changes)
    return row, " and ".join(name for name, of in sources.items() if name in of.get("cut", ()))


def _time(event: Event, folder: Path) -> datetime:
    if "time" in event:
        return datetime.fromisoformat(event["time"])
    return datetime.fromtimestamp(folder.stat().st_mtime, UTC)
