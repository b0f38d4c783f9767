"""Puts back into a database what it has lost, from this host's trails.

It only adds, run by run, what the database does not show as counted. So it may be repeated, and
each host that shares a database brings back its own part. The witness says that a rebuild is under
way until it has ended well, so one that is killed leaves the caps shut.
"""

import fcntl
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from orchestrator.errors import ConfigError, SandboxError, Status
from orchestrator.guard.model.caps import dollars
from orchestrator.guard.trail import Event
from orchestrator.principal import Principal
from orchestrator.records import keys
from orchestrator.records.audit import has_writer
from orchestrator.records.caps import SpendAccount, removal_of
from orchestrator.records.connecting import Lost, connect, explained, file_of
from orchestrator.records.database import Write
from orchestrator.records.ledger import post
from orchestrator.records.ledger_schema import accounts, holds
from orchestrator.records.schema import homes, runs
from orchestrator.records.spending import Spending, forget
from orchestrator.records.verify import read_events, verify
from orchestrator.records.witness import Seen, Witness, count, got_going, is_writable, locked, total
from orchestrator.store.disk import sync
from orchestrator.store.saves import Save

_OUTCOME = ("status", "error", "cost_usd", "changed_files", "patch_sha256")
_NO_EVENT: Event = {"data": {}}


@dataclass
class Rebuild:
    """Call `run` once. The fields after the first three then say what it did."""

    witness: Witness
    conversations: Callable[[Path], list[str]]
    """Gives the ids of the conversations in a run's folder, with the one to resume last."""
    accept_loss: bool

    runs: int = 0
    spent: int = 0
    kept: Path | None = None
    """Where the damaged files are now."""
    notes: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """What cannot be recovered, and only the operator may write off."""
    _waiting: int = 0
    """Found in trails, and charged once the operator accepts the doubts."""

    def run(self) -> None:
        witness = self.witness
        if not is_writable(witness.home):
            raise ConfigError(f"{witness.home} is read-only. Copy it, and rebuild the copy.")
        # No run begins or is removed meanwhile.
        with explained(witness.url), locked(witness.home / "runs", fcntl.LOCK_EX):
            if live := next(filter(has_writer, witness.run_folders()), None):
                raise ConfigError(f"Run {live.name} is still running. Stop it, then rebuild.")
            engine, seen, sound = self._salvage()
            try:
                with engine.begin() as connection:
                    write = Write(connection, witness.owner(seen.home))
                    self._recover_runs(write, seen, sound)
                    seen = self._balance(write, seen, sound)
                witness.replace(seen)
            finally:
                engine.dispose()
            if keys.is_lost():
                self.losses.append("The audit key is lost. New trails need a new one.")
                if self.accept_loss:
                    keys.replace_lost(self._aside())

    def _salvage(self) -> tuple[sa.Engine, Seen, bool]:
        """A database to add to, what was last seen of it, and whether it had lost nothing."""
        witness, aside, file = self.witness, self._aside(), file_of(self.witness.url)
        seen, sound = None, False
        with suppress(Lost):
            seen = witness.read()
        parts = [Path(f"{file}{end}") for end in ("-shm", "-wal", "") if file]
        for part in parts:
            with suppress(FileNotFoundError):
                sync(Path(shutil.copy2(part, aside)))  # before SQLite touches them
        engine = _if_usable(witness) if file else connect(witness.url)
        if engine:
            with suppress(Lost):
                witness.check(engine, witness.read())  # a damaged witness vouches for nothing
                sound = True
        if sound or (engine and seen and seen.rebuilding) or not any(aside.iterdir()):
            shutil.rmtree(aside)
            self.kept = None
        seen = seen or Seen(secrets.token_hex(8), 0, None)
        if not sound:
            witness.replace(seen := replace(seen, rebuilding=True))
        for part in () if engine else parts:
            part.unlink(missing_ok=True)
        return engine or connect(witness.url), seen, sound

    def _aside(self) -> Path:
        if self.kept is None:
            (damaged := self.witness.home / "damaged").mkdir(mode=0o700, exist_ok=True)
            when = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-"
            self.kept = Path(tempfile.mkdtemp(prefix=when, dir=damaged))
        return self.kept

    def _recover_runs(self, write: Write, seen: Seen, sound: bool) -> None:
        folders = self.witness.home / "runs"
        query = sa.select(runs.c.id, runs.c.status, self.witness.owns(seen))
        rows = {row.id: row for row in write.connection.execute(query)}
        # A row says that its run has ended or crashed only after the run's last charge.
        counted = {run for run, row in rows.items() if sound or row.status != Status.RUNNING}
        removed = {note.stem: note for note in self.witness.notes_of_rm()}
        for run, note in removed.items():
            if _spent(write, removal_of(run)) is not None:
                continue
            if run in counted or self._charge(write, run, Spending.from_note(note)):
                forget(write, run)
                shutil.rmtree(folders / run, ignore_errors=True)  # `rm` was cut short
        for folder in self.witness.run_folders():
            run = folder.name
            if run in counted or run in removed or not (run in rows or got_going(folder)):
                continue
            spending = Spending.from_trail(folder)
            if self._charge(write, run, spending) and (spending.verified or run not in rows):
                self._store(write, folder, spending.verified)
        for run, row in sorted(rows.items()):
            if row.ours and run not in removed and not (folders / run).exists():
                self.losses.append(f"The folder of run {run} is gone.")
                if self.accept_loss:
                    forget(write, run)

    def _charge(self, write: Write, run: str, spending: Spending) -> bool:
        """Add what is not counted of a run. False if that has to wait for the operator."""
        doubts = [
            *["its trail does not verify, so it may have spent more"] * (not spending.verified),
            *["its trail does not say which budget.group it was in"] * spending.group_unknown,
        ]
        counted = _spent(write, SpendAccount("run", spending.tenant or "", run)) or 0
        charges = list(spending.beyond(run, counted))
        if doubts:
            self.losses.append(f"Run {run}: {'; '.join(doubts)}.")
            if not self.accept_loss:
                self._waiting += sum(cost for _, cost in charges)
                return False
        if spending.unanswered:
            self.notes.append(
                f"Run {run} stopped with a model request open. It is charged what it had reserved, "
                "which is nothing where no cap applied."
            )
        # The trail knows how each of these ended.
        stale = holds.delete().where(sa.cast(holds.c.accounts, sa.Text).contains(f'"{run}"'))
        for row in write.connection.execute(stale.returning(holds)).all():
            post(write.connection, [SpendAccount(*each) for each in row.accounts], held=-row.amount)
        for charged, cost in charges:
            post(write.connection, charged, spent=cost)
            write.spent += cost
        return True

    def _store(self, write: Write, folder: Path, verified: bool) -> None:
        run, names = folder.name, []
        row, shortened = _row_from(folder, verified)
        if shortened:
            self.notes.append(f"Run {run}: its trail has only the start of its {shortened}.")
        try:
            names = self.conversations(folder)
        except SandboxError as error:
            self.notes.append(f"Run {run} has no conversation to resume. {error}")
        write.delete_run(run)
        write.add_run(**row, session_id=names[-1] if names else None)
        for name in names:
            write.add_session(run, name)
        self.runs += 1

    def _balance(self, write: Write, seen: Seen, sound: bool) -> Seen:
        """Open the caps again, unless something is lost that the operator has not written off."""
        connection, mine = write.connection, homes.c.id == seen.home
        if not connection.scalar(sa.select(homes.c.id).where(mine)):
            connection.execute(homes.insert().values(id=seen.home))
        writes = count(connection, seen.home, write.runs, write.spent)
        self.spent, now = write.spent, total(connection)
        if seen.spent is None and not sound:
            self.losses.append(
                "Nothing says what the ledger had counted, so runs that were deleted by hand or by "
                "an earlier release may be missing from it."
            )
        elif not sound and (missing := (seen.spent or 0) - now - self._waiting) > 0:
            others = "" if self.witness.private else ", or other hosts have yet to rebuild"
            self.losses.append(
                f"{dollars(missing)} that the ledger had counted is in no trail here: "
                f"runs were deleted by hand or by an earlier release{others}."
            )
        if self.losses and not (self.accept_loss or sound):
            return seen
        writes = max(writes, seen.writes + 1)  # ahead of any old file that a process still has open
        connection.execute(homes.update().where(mine), {"writes": writes})
        return Seen(seen.home, writes, now)


def _if_usable(witness: Witness) -> sa.Engine | None:
    """The SQLite file, if what it holds is true as far as it goes."""
    with suppress(Lost), explained(witness.url), ExitStack() as if_not:
        if_not.callback((engine := connect(witness.url)).dispose)
        witness.check_sums(engine)
        with engine.connect() as connection:
            if connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok":
                if_not.pop_all()
                return engine
    return None


def _spent(write: Write, account: SpendAccount) -> int | None:
    query = sa.select(accounts.c.spent).filter_by(key=account.key)
    return write.connection.execute(query).scalar_one_or_none()


def _row_from(folder: Path, verified: bool) -> tuple[dict[str, Any], str]:
    """A run's row as its trail tells it, and the names of any texts that the trail shortened."""
    first: dict[str, Event] = {}
    last: dict[str, Event] = {}
    for event in read_events(folder) if verified else ():
        first.setdefault(event["kind"], event)
        last[event["kind"]] = event
    started, answered = first.get("run.started", _NO_EVENT), _NO_EVENT
    facts, who = started["data"], Principal(**started.get("principal", {"user": "unknown"}))
    asked = started if facts.get("prompt") else first.get("agent.prompt", _NO_EVENT)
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
    }
    if ended := last.get("run.ended"):
        answered, (verdict, head) = last.get("agent.result", _NO_EVENT), verify(folder)
        row |= {name: ended["data"][name] for name in _OUTCOME}
        row["result"] = text if isinstance(text := answered["data"].get("result"), str) else None
        row["audit_hash"] = head.hash if head and verdict.by == "complete" else None
        row["ended_at"] = _time(ended, folder)
        if "changed_files" in ended.get("cut", ()):
            with suppress(SandboxError):
                row["changed_files"] = list((Save.read(folder) or Save(folder)).changes)
    texts = {"prompt": asked, "result": answered}
    return row, " and ".join(name for name, of in texts.items() if name in of.get("cut", ()))


def _time(event: Event, folder: Path) -> datetime:
    if "time" in event:
        return datetime.fromisoformat(event["time"])
    return datetime.fromtimestamp(folder.stat().st_mtime, UTC)
