"""What one run has cost, told by its trail or, once it is removed, by a note left in its place."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt

from orchestrator.errors import OrchestratorError
from orchestrator.guard.model.caps import MICRO
from orchestrator.principal import Principal
from orchestrator.records.caps import SpendAccount, accounts_of, removal_of
from orchestrator.records.database import Write
from orchestrator.records.ledger import post
from orchestrator.records.verify import read_events, verify
from orchestrator.records.witness import REMOVED
from orchestrator.store.disk import replace_durably

_MOST_USD = 10**9


class Spending(BaseModel):
    """Money is in millionths of a US dollar."""

    version: Literal[1] = 1
    user: str = "unknown"
    tenant: str | None = None
    group: str | None = None
    days: dict[date, NonNegativeInt] = {}
    unanswered: int = 0
    """Requests with no reply. Each counts as what it reserved, which without a cap is nothing."""
    group_unknown: bool = False
    """It ran under a cap, and its trail is too old to say whether that was a group's."""
    verified: bool

    @classmethod
    def from_trail(cls, folder: Path) -> Self:
        """A trail that does not verify gives what can be read of it."""
        verified = False
        with suppress(OrchestratorError):  # there may be no key to try
            verified = verify(folder, run=folder.name)[0].allowed
        self, names_group = cls(verified=verified), False
        waiting: dict[int, tuple[date, int]] = {}
        for event in read_events(folder):
            kind, data = event["kind"], event["data"]
            try:
                day = datetime.fromisoformat(event["time"]).date()
                if kind == "run.started":
                    who = Principal(**event["principal"])
                    self = cls(user=who.user, tenant=who.tenant, verified=verified)
                    names_group = "group" in data
                    self.group = data.get("group") and str(data["group"])[:256]
                elif kind == "model.request" and "reserved_usd" in data:
                    waiting[data["request"]] = day, _micro(data["reserved_usd"])
                    self.group_unknown |= bool(data["reserved_usd"]) and not names_group
                elif kind == "model.reply":
                    day, _ = waiting.pop(data.get("request"), (day, 0))
                    self._add(day, _micro(data["cost_usd"]))
            except (ValueError, TypeError, KeyError):
                self.verified = verified = False
        for day, reserved in waiting.values():
            self._add(day, reserved)
        self.unanswered = len(waiting)
        return self

    @classmethod
    def from_note(cls, note: Path) -> Self:
        try:
            return cls.model_validate_json(note.read_bytes())
        except ValueError:
            return cls(verified=False)

    def beyond(self, run_id: str, counted: int) -> Iterable[tuple[list[SpendAccount], int]]:
        """The charges that are left once the earliest, up to `counted`, are taken off."""
        for day, cost in sorted(self.days.items()):
            if cost > counted:
                when = datetime.combine(day, time(), UTC)
                yield accounts_of(run_id, self.user, self.tenant, self.group, when), cost - counted
            counted = max(counted - cost, 0)

    def _add(self, day: date, cost: int) -> None:
        self.days[day] = self.days.get(day, 0) + cost


def note_of(run_folder: Path) -> Path:
    return run_folder.parents[1] / REMOVED / f"{run_folder.name}.json"


def leave_note(run_folder: Path) -> None:
    """One that is there already is from a removal that was cut short, and knows more."""
    if not (note := note_of(run_folder)).exists():
        for inner in run_folder.glob("*/"):  # the note needs room on the disk
            shutil.rmtree(inner, ignore_errors=True)
        note.parent.mkdir(mode=0o700, exist_ok=True)
        replace_durably(note, Spending.from_trail(run_folder).model_dump_json().encode())


def forget(write: Write, run_id: str) -> None:
    """Delete the row of a run whose spending the ledger has counted."""
    write.delete_run(run_id)
    post(write.connection, [removal_of(run_id)])


def _micro(usd: float | None) -> int:
    if not 0 <= (usd or 0) <= _MOST_USD:
        raise ValueError(usd)
    return round((usd or 0) * MICRO)
