"""The run store: one row for each run, and a folder on the host that ran it.

Rows may be shared between hosts. Only the host with a run's folder can tell that it has crashed.
"""

import fcntl
import os
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from orchestrator.config.paths import runs_folder
from orchestrator.config.policy import PolicySettings
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, OrchestratorError, SandboxError, Status
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.principal import Principal
from orchestrator.records import soundness, telemetry
from orchestrator.records.audit import AuditTrail, Event, has_writer
from orchestrator.records.caps import removal_of
from orchestrator.records.database import (
    Write,
    is_ours,
    open_database,
    require_writable,
    transaction,
    writing,
)
from orchestrator.records.ledger import post
from orchestrator.records.run import TEXT_ROOM, Run
from orchestrator.records.schema import runs, sessions
from orchestrator.records.spending import Spending, note_of
from orchestrator.records.verify import read_events
from orchestrator.records.witness import locked
from orchestrator.records.wording import summarise
from orchestrator.store.claims import require_content, sweep
from orchestrator.store.saves import Save
from orchestrator.text import one_line
from orchestrator.workspace.changes import Changes

__all__ = ["Run", "RunRecord", "RunStore"]

_MODEL_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_OPENING_EVENTS = 50  # what a run was for comes early in its trail, which may be long


@dataclass(frozen=True)
class RunRecord:
    """A run as it is stored."""

    id: str
    status: Status
    principal: Principal
    host: str
    folder: Path
    parent: str | None
    workspace: str | None
    prompt: str | None
    session_id: str | None
    started_at: datetime
    ended_at: datetime | None
    error: str | None
    result: str | None
    cost_usd: float | None
    changed_files: list[str]
    patch_sha256: str | None
    audit_hash: str | None
    ours: bool
    """Its folder belongs in this state folder. Otherwise another host has it."""

    def asked(self) -> tuple[str | None, str | None]:
        """The run's prompt or, if it had none, its first command. The row may hold neither."""
        if self.prompt or not (self.ours or self.folder.is_dir()):
            return self.prompt, None
        try:
            return self._asked_in_trail()
        except OrchestratorError:
            if note_of(self.folder).exists():  # `rm` is at work on it
                return None, None
            raise

    def _asked_in_trail(self) -> tuple[str | None, str | None]:
        self.require_folder()
        command, last, events = None, None, read_events(self.folder)
        for event in islice(events, _OPENING_EVENTS):
            last = event["kind"]
            if event["kind"] == "agent.prompt":
                return summarise(event).detail, None
            if event["kind"] == "command.started":
                command = command or summarise(event).detail
        if next(events, None) is None and last != "run.ended":
            soundness.doubt_about(self.folder, self.audit_hash)  # the rest may have been cut off
        return None, command

    def require_folder(self) -> None:
        """Raise unless the run's trail and changes are on this host."""
        if self.folder.is_dir():
            return
        if self.ours:
            raise SandboxError(
                f"The folder of run {self.id}, {self.folder}, is gone. Restore it, or forget the "
                f"run with `orchestrator rm {self.id}`."
            )
        raise ConfigError(
            f"The files of run {self.id} are not at {self.folder}. It ran on {self.host}: "
            "look there, or copy its folder and that host's keys/*.pub here."
        )

    def changes(self, *, unverified: bool = False) -> Changes:
        """The run's last save, checked against its trail, and the trail against this row."""
        return Changes(self._save(unverified), stored=True, unverified=unverified)

    def require_resumable(self) -> None:
        """Raise unless the trail, the save and all the content that it starts from are whole."""
        require_content(self._save(unverified=False))

    def _save(self, unverified: bool) -> Save:
        self.require_folder()
        return soundness.checked_save(
            self.folder, listed=True, last_hash=self.audit_hash, unverified=unverified
        )


class RunStore:
    """All runs. Its methods block, so call them from a thread."""

    def __init__(self, settings: RecordsSettings) -> None:
        self._settings = settings
        self._database = open_database(settings)
        self._folders = runs_folder()

    def begin(
        self,
        principal: Principal,
        *,
        workspace: str | None = None,
        prompt: str | None = None,
        parent: str | None = None,
        group: str | None = None,
        on_event: Callable[[Event], None] | None = None,
        redactor: Redactor | None = None,
    ) -> Run:
        """Start a run's records. What `redactor` knows stays out of them from the first event."""
        folder = self._folders / secrets.token_hex(8)
        try:
            with self._no_rebuild():
                folder.mkdir(mode=0o700)
                try:
                    trail = AuditTrail(
                        folder,
                        principal,
                        redactor=redactor or Redactor(PolicySettings()),
                        max_bytes=self._settings.audit_size,
                        observers=[each for each in (telemetry.observer(), on_event) if each],
                    )
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)  # with no row, `rm` cannot find it
                    raise
        except OSError as error:
            raise SandboxError(
                f"Cannot make the run's folder {folder}: {error.strerror}. "
                "Check the disk that holds ORCHESTRATOR_HOME."
            ) from None
        for name in _MODEL_KEYS:
            trail.conceal(os.environ.get(name, ""))
        facts: dict[str, Any] = {
            "host": socket.gethostname(),
            "workspace": workspace,
            "parent": parent,
        }
        row: dict[str, Any] = {
            "id": folder.name,
            "status": Status.RUNNING.value,
            "user_name": principal.user,
            "tenant": principal.tenant,
            "attributes": trail.excerpt(principal.attributes, TEXT_ROOM),
            "prompt": trail.excerpt(prompt, TEXT_ROOM),
            "started_at": datetime.now(UTC),
            "changed_files": [],
        }
        try:
            trail.record(
                "run.started", **facts, attributes=principal.attributes, prompt=prompt, group=group
            )
            with writing(self._database) as write:
                write.connection.execute(runs.insert(), row | facts | {"home": write.holder})
                write.runs = 1
        except BaseException:
            trail.close()
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return Run(folder, principal, trail, self._database)

    def find(self, name: str) -> RunRecord:
        """The run with this id or unique prefix, or for "last" the newest one on this host."""
        if name == "last":
            if newest := self._newest_here():
                return newest
            raise ConfigError("There are no runs yet. `orchestrator run` starts one.")
        is_hex = name and not name.strip("0123456789abcdef")
        # A range, because LIKE would not use the index.
        found = (
            self._select(runs.c.id.between(name, name.ljust(32, "f")), limit=5) if is_hex else []
        )
        if not found:
            raise ConfigError(f"There is no run {one_line(name, 40)!r}. See `orchestrator runs`.")
        if len(found) > 1:
            ids = ", ".join(record.id for record in found)
            raise ConfigError(f"{name!r} starts several ids ({ids}). Give more of it.")
        return found[0]

    def latest(
        self, principal: Principal, *, session_id: str | None = None, workspace: str | None = None
    ) -> RunRecord | None:
        """The newest run on this host that has a session and is this user's and tenant's own."""
        held = sa.select(sessions.c.run_id).filter_by(session_id=session_id)
        return self._newest_here(
            runs.c.user_name == principal.user,
            runs.c.tenant == principal.tenant,
            runs.c.session_id.is_not(None) if session_id is None else runs.c.id.in_(held),
            *_equal(workspace=workspace),
        )

    def remove(self, run_id: str) -> None:
        """Delete a run's row and its folder, audit trail included. What it spent stays counted."""
        record = self.find(run_id)
        if has_writer(record.folder):
            raise ConfigError(f"Run {record.id} is still running. Stop it, then remove it.")
        require_writable(self._database)
        try:
            with self._no_rebuild():
                if record.folder.exists():
                    if not note_of(record.folder).exists():  # from an attempt that was cut short
                        for inner in record.folder.glob("*/"):  # the note needs room on the disk
                            shutil.rmtree(inner, ignore_errors=True)
                        spending_of(record.folder).write(note_of(record.folder))
                    shutil.rmtree(record.folder)
                with writing(self._database) as write:
                    forget(write, record.id)
        except OSError as error:
            raise SandboxError(f"Cannot remove {record.folder}: {error.strerror}.") from None

    def sweep(self) -> int:
        """Delete the stored files that no run needs. Returns the bytes freed."""
        require_writable(self._database)
        self._folders.mkdir(mode=0o700, exist_ok=True)
        with locked(self._folders, fcntl.LOCK_EX), transaction(self._database) as connection:
            ours = set(connection.scalars(sa.select(runs.c.id).where(is_ours(self._database))))
            gone = sorted(ours.difference(os.listdir(self._folders)))
        if gone:
            raise SandboxError(
                f"No stored files were removed: the folder of run {gone[0]} is gone, and may need "
                f"them. Restore it, or forget the run with `orchestrator rm {gone[0]}`, or all "
                f"{len(gone):,} such with `orchestrator rebuild --accept-loss`."
            )
        return sweep(self._folders)

    @contextmanager
    def _no_rebuild(self) -> Iterator[None]:
        self._folders.mkdir(mode=0o700, exist_ok=True)
        with locked(self._folders, fcntl.LOCK_SH):
            yield

    def _newest_here(self, *conditions: sa.ColumnElement[bool]) -> RunRecord | None:
        """One whose folder is gone still counts, or an older run would pass for it."""
        query = sa.select(runs.c.id, is_ours(self._database)).where(*conditions)
        query = query.order_by(runs.c.started_at.desc())
        with transaction(self._database) as connection, connection.execute(query) as rows:
            newest = next((run for run, ours in rows if self._is_here(run, ours)), None)
        return next(iter(self._select(runs.c.id == newest, limit=1)), None)

    def _select(self, *conditions: sa.ColumnElement[bool], limit: int | None) -> list[RunRecord]:
        self._mark_crashed()
        query = sa.select(runs, is_ours(self._database).label("ours")).where(*conditions)
        query = query.order_by(runs.c.started_at.desc()).limit(limit)
        with transaction(self._database) as connection:
            return [self._record(dict(row)) for row in connection.execute(query).mappings()]

    def _mark_crashed(self) -> None:
        running = runs.c.status == Status.RUNNING.value
        query = sa.select(runs.c.id, is_ours(self._database)).where(running)
        with transaction(self._database) as connection:
            for run_id, ours in connection.execute(query).all():
                if self._is_here(run_id, ours) and not has_writer(self._folders / run_id):
                    # Still "running", or it ended honestly between the query and the probe.
                    crashed = runs.update().where(runs.c.id == run_id, running)
                    connection.execute(crashed, {"status": Status.CRASHED.value})

    def _is_here(self, run_id: str, ours: bool | None) -> bool:
        return ours or (self._folders / run_id).is_dir()

    def _record(self, row: dict[str, Any]) -> RunRecord:
        principal = Principal(
            user=row.pop("user_name"), tenant=row.pop("tenant"), attributes=row.pop("attributes")
        )
        status, row["ours"] = Status(row.pop("status")), bool(row["ours"])
        del row["home"]
        return RunRecord(
            **row, status=status, principal=principal, folder=self._folders / row["id"]
        )

    def list(
        self,
        *,
        user: str | None = None,
        tenant: str | None = None,
        status: Status | None = None,
        limit: int | None = None,
    ) -> list[RunRecord]:
        """Runs, newest first."""
        return self._select(*_equal(user_name=user, tenant=tenant, status=status), limit=limit)


def spending_of(folder: Path) -> Spending:
    try:
        verified = soundness.examine(folder).state != "tampered"
    except OrchestratorError:  # there is no key to try
        verified = False
    return Spending.of(read_events(folder), verified=verified)


def forget(write: Write, run_id: str) -> None:
    """Delete the row of a run whose spending the ledger has counted."""
    write.runs -= write.connection.execute(runs.delete().filter_by(id=run_id)).rowcount
    write.connection.execute(sessions.delete().filter_by(run_id=run_id))
    post(write.connection, [removal_of(run_id)])


def _equal(**wanted: str | None) -> list[sa.ColumnElement[bool]]:
    return [runs.c[name] == value for name, value in wanted.items() if value is not None]
