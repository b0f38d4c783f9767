"""Puts back into a database what it has lost, from this host's trails.

It only adds, run by run, what the database does not show as counted. So it may be repeated, and
each host that shares a database brings back its own part. The witness says that a rebuild is under
way until it has ended well, so one that is killed leaves the caps shut.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, SandboxError, Status
from orchestrator.records import keys
from orchestrator.records.audit import has_writer
from orchestrator.records.caps import Account, dollars, removal_of
from orchestrator.records.database import (
    Write,
    database_url,
    explained,
    open_unchecked,
    witness_for,
)
from orchestrator.records.ledger import post
from orchestrator.records.ledger_schema import accounts, holds
from orchestrator.records.rows import row_from
from orchestrator.records.runs import forget, spending_of
from orchestrator.records.schema import homes, runs, sessions
from orchestrator.records.spending import Spending
from orchestrator.records.witness import (
    REMOVED,
    Lost,
    Seen,
    Witness,
    count,
    got_going,
    locked,
    run_folders,
    total,
)
from orchestrator.store.disk import sync

Conversations = Callable[[Path], list[str]]
"""The ids of the conversations in a run's folder, with the one to resume last."""


@dataclass
class Rebuilt:
    runs: int = 0
    spent: int = 0
    kept: Path | None = None
    """Where the damaged files are now."""
    notes: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """What cannot be recovered, and only the operator may write off."""


def rebuild(settings: RecordsSettings, conversations: Conversations, *, accept: bool) -> Rebuilt:
    url = database_url(settings)
    witness, done = witness_for(url), Rebuilt()
    if not os.access(witness.home, os.W_OK, effective_ids=True):
        raise ConfigError(f"{witness.home} is read-only. Copy it, and rebuild the copy.")
    with explained(url):
        (witness.home / "runs").mkdir(mode=0o700, exist_ok=True)
        with locked(witness.home / "runs", fcntl.LOCK_EX):  # no run begins or is removed
            if live := next(filter(has_writer, run_folders(witness.home)), None):
                raise ConfigError(f"Run {live.name} is still running. Stop it, then rebuild.")
            with _salvaged(url, witness, done) as (engine, seen, sound):
                with engine.begin() as connection:
                    recovery = _Recovery(connection, witness, seen, done, accept)
                    recovery.take_all(conversations, sound=sound)
                    seen = recovery.close(sound=sound)
                witness.replace(seen)
            if keys.is_lost():
                done.losses.append("The audit key is lost. New trails need a new one.")
                if accept:
                    keys.replace_lost(_aside(witness.home, done))
    return done


@contextmanager
def _salvaged(
    url: sa.URL, witness: Witness, done: Rebuilt
) -> Iterator[tuple[sa.Engine, Seen, bool]]:
    """A database to add to, what was last seen of it, and whether it had lost nothing."""
    seen, sound, aside = None, False, _aside(witness.home, done)
    with suppress(Lost):
        seen, sound = witness.read(), True
    parts = [Path(f"{url.database}{end}") for end in ("-shm", "-wal", "")]
    for part in parts if url.drivername == "sqlite" else ():
        with suppress(FileNotFoundError):
            sync(Path(shutil.copy2(part, aside)))  # before SQLite touches them
    engine = open_unchecked(url) if _is_usable(url, witness) else None
    try:
        if engine is None:
            raise witness.lost()
        witness.check(engine, seen)
    except Lost:
        sound = False
    if sound or (engine and seen and seen.rebuilding) or not any(aside.iterdir()):
        shutil.rmtree(aside)
        done.kept = None
    seen = seen or Seen(secrets.token_hex(8), 0, None)
    if not sound:
        witness.replace(seen := replace(seen, rebuilding=True))
    if engine is None:
        for part in parts:
            part.unlink(missing_ok=True)
        engine = open_unchecked(url)
    try:
        yield engine, seen, sound
    finally:
        engine.dispose()


def _is_usable(url: sa.URL, witness: Witness) -> bool:
    """Whether what the database holds is true as far as it goes."""
    if url.drivername != "sqlite":
        return True
    with suppress(Lost), explained(url):
        engine = open_unchecked(url)
        try:
            witness.check_sums(engine)
            with engine.connect() as connection:
                return connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        finally:
            engine.dispose()
    return False


def _aside(home: Path, done: Rebuilt) -> Path:
    if done.kept is None:
        (home / "damaged").mkdir(mode=0o700, exist_ok=True)
        when = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-"
        done.kept = Path(tempfile.mkdtemp(prefix=when, dir=home / "damaged"))
    return done.kept


class _Recovery:
    def __init__(
        self, connection: sa.Connection, witness: Witness, seen: Seen, done: Rebuilt, accept: bool
    ) -> None:
        self._write, self._connection = Write(connection, witness.holder(seen.home)), connection
        self._witness, self._seen, self._done, self._accept = witness, seen, done, accept
        self._waiting = 0  # found in trails, and charged once the operator accepts the doubts

    def take_all(self, conversations: Conversations, *, sound: bool) -> None:
        home, connection = self._witness.home, self._connection
        query = sa.select(
            runs.c.id, runs.c.status, self._witness.holds(self._seen.home).label("ours")
        )
        rows = {row.id: row for row in connection.execute(query)}
        # A row says that its run has ended or crashed only after the run's last charge.
        counted = {run for run, row in rows.items() if sound or row.status != Status.RUNNING}
        removed = {note.stem: note for note in (home / REMOVED).glob("*.json")}
        for run, note in sorted(removed.items()):
            if self._spent(removal_of(run)) is not None:
                continue
            if run in counted or self._charge(run, Spending.read(note)):
                forget(self._write, run)
                shutil.rmtree(home / "runs" / run, ignore_errors=True)  # `rm` was cut short
        for folder in run_folders(home):
            run = folder.name
            if run in counted or run in removed or not (run in rows or got_going(folder)):
                continue
            spending = spending_of(folder)
            if self._charge(run, spending) and (spending.verified or run not in rows):
                self._store(folder, spending, conversations, is_new=run not in rows)
        for run, row in sorted(rows.items()):
            if row.ours and run not in removed and not (home / "runs" / run).exists():
                self._done.losses.append(f"The folder of run {run} is gone.")
                if self._accept:
                    forget(self._write, run)

    def close(self, *, sound: bool) -> Seen:
        """Open the caps again, unless something is lost that the operator has not written off."""
        connection, write, seen, done = self._connection, self._write, self._seen, self._done
        mine = homes.c.id == seen.home
        if not connection.scalar(sa.select(homes.c.id).where(mine)):
            connection.execute(homes.insert().values(id=seen.home, writes=0, runs=0, spent=0))
        before = total(connection)
        writes = count(connection, seen.home, write.runs, write.spent)
        done.spent, now = write.spent, before + write.spent
        if seen.spent is None and not sound:
            done.losses.append(
                "Nothing says what the ledger had counted, so runs that were deleted by hand or by "
                "an earlier release may be missing from it."
            )
        elif not sound and (missing := (seen.spent or 0) - now - self._waiting) > 0:
            others = "" if self._witness.private else ", or other hosts have yet to rebuild"
            done.losses.append(
                f"{dollars(missing)} that the ledger had counted is in no trail here: "
                f"runs were deleted by hand or by an earlier release{others}."
            )
        if done.losses and not (self._accept or sound):
            return seen
        writes = max(writes, seen.writes + 1)  # ahead of any old file that a process still has open
        connection.execute(homes.update().where(mine), {"writes": writes})
        return Seen(seen.home, writes, now)

    def _charge(self, run: str, spending: Spending) -> bool:
        """Add what is not counted of a run. False if that has to wait for the operator."""
        doubts = [
            *["its trail does not verify, so it may have spent more"] * (not spending.verified),
            *["its trail does not say which budget.group it was in"] * spending.group_unknown,
        ]
        counted = self._spent(Account("run", spending.tenant or "", run)) or 0
        charges = list(spending.beyond(run, counted))
        if doubts:
            self._done.losses.append(f"Run {run}: {'; '.join(doubts)}.")
            if not self._accept:
                self._waiting += sum(cost for _, cost in charges)
                return False
        if spending.unanswered:
            self._done.notes.append(
                f"Run {run} stopped with a model request open. It is charged what it had reserved, "
                "which is nothing where no cap applied."
            )
        # The trail knows how each of these ended.
        stale = holds.delete().where(sa.cast(holds.c.accounts, sa.Text).contains(f'"{run}"'))
        for hold in self._connection.execute(stale.returning(holds)).all():
            post(self._connection, [Account(*each) for each in hold.accounts], held=-hold.amount)
        for charged, cost in charges:
            post(self._connection, charged, spent=cost)
            self._write.spent += cost
        return True

    def _store(
        self, folder: Path, spending: Spending, conversations: Conversations, *, is_new: bool
    ) -> None:
        connection, run = self._connection, folder.name
        row, shortened = row_from(folder, verified=spending.verified)
        if shortened:
            self._done.notes.append(f"Run {run}: its trail has only the start of its {shortened}.")
        try:
            held = conversations(folder)
        except SandboxError as error:
            held = []
            self._done.notes.append(f"Run {run} has no conversation to resume. {error}")
        connection.execute(runs.delete().filter_by(id=run))
        connection.execute(sessions.delete().filter_by(run_id=run))
        newest = held[-1] if held else None
        connection.execute(runs.insert(), row | {"home": self._write.holder, "session_id": newest})
        for session in held:
            connection.execute(sessions.insert(), {"run_id": run, "session_id": session})
        self._write.runs += is_new
        self._done.runs += 1

    def _spent(self, account: Account) -> int | None:
        query = sa.select(accounts.c.spent).filter_by(key=account.key)
        spent: int | None = self._connection.scalar(query)
        return spent
