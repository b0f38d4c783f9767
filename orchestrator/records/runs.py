"""The run store: one row for each run, and a folder on the host that ran it.

Rows may be shared between hosts. Only the host with a run's folder can tell that it has crashed.
"""

import fcntl
import os
import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime

import sqlalchemy as sa

from orchestrator.config.policy import PolicySettings
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, SandboxError, Status
from orchestrator.guard.model import choice
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.trail import Event
from orchestrator.principal import Principal
from orchestrator.records import database, spending, telemetry
from orchestrator.records.audit import AuditTrail, has_writer
from orchestrator.records.lookup import RunLookup
from orchestrator.records.lookup import RunRecord as RunRecord
from orchestrator.records.run import TEXT_ROOM, Run
from orchestrator.records.schema import runs, sessions
from orchestrator.records.witness import locked
from orchestrator.store.claims import sweep

_RUN_IDS = sa.select(runs.c.id)
_RUNNING = runs.c.status == Status.RUNNING.value


class RunStore(RunLookup):
    """All runs. Its methods block, so call them from a thread.

    A run's folder is made or removed under a shared lock on `runs/`, which keeps `rebuild` out.
    """

    def __init__(self, settings: RecordsSettings) -> None:
        super().__init__()
        self._settings = settings
        self._database = database.open_database(settings)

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
        facts: Event = {"host": socket.gethostname(), "workspace": workspace, "parent": parent}
        with ExitStack() as on_failure:  # with no row, `rm` could not find the folder
            try:
                with locked(self._folders, fcntl.LOCK_SH):
                    folder.mkdir(mode=0o700)
                    on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
                    trail = AuditTrail(
                        folder,
                        principal,
                        redactor=redactor or Redactor(PolicySettings()),
                        max_bytes=self._settings.audit_size,
                        observers=[each for each in (telemetry.observer(), on_event) if each],
                    )
            except OSError as error:
                raise SandboxError(
                    f"Cannot make the run's folder {folder}: {error.strerror}. "
                    "Check the disk that holds ORCHESTRATOR_HOME."
                ) from None
            on_failure.callback(trail.close)
            for name in choice.KEYS:
                trail.conceal(os.environ.get(name, ""))
            row = facts | {
                "id": folder.name,
                "status": Status.RUNNING.value,
                "user_name": principal.user,
                "tenant": principal.tenant,
                "attributes": trail.excerpt(principal.attributes, TEXT_ROOM),
                "prompt": trail.excerpt(prompt, TEXT_ROOM),
                "started_at": datetime.now(UTC),
            }
            trail.record(
                "run.started", **facts, attributes=principal.attributes, prompt=prompt, group=group
            )
            with database.writing(self._database) as write:
                write.add_run(**row)
            on_failure.pop_all()
        return Run(folder.name, folder, principal, trail, self._database)

    def latest(
        self, principal: Principal, *, session_id: str | None = None, workspace: str | None = None
    ) -> RunRecord | None:
        """The newest run on this host that has a session and is this user's and tenant's own."""
        with_it = sa.select(sessions.c.run_id).filter_by(session_id=session_id)
        return self._newest_here(
            runs.c.user_name == principal.user,
            runs.c.tenant == principal.tenant,
            runs.c.session_id.is_not(None) if session_id is None else runs.c.id.in_(with_it),
            sa.true() if workspace is None else runs.c.workspace == workspace,
        )

    def remove(self, run_id: str) -> None:
        """Delete a run's row and its folder, audit trail included. What it spent stays counted."""
        record = self.find(run_id)
        if has_writer(record.folder):
            raise ConfigError(f"Run {record.id} is still running. Stop it, then remove it.")
        database.require_writable(self._database)
        try:
            with locked(self._folders, fcntl.LOCK_SH):
                if record.folder.exists():
                    spending.leave_note(record.folder)
                    shutil.rmtree(record.folder)
                with database.writing(self._database) as write:
                    spending.forget(write, record.id)
        except OSError as error:
            raise SandboxError(f"Cannot remove {record.folder}: {error.strerror}.") from None

    def sweep(self) -> int:
        """Delete the stored files that no run needs. Returns the bytes freed."""
        database.require_writable(self._database)
        with locked(self._folders, fcntl.LOCK_EX), database.transaction(self._database) as reading:
            ours = reading.scalars(_RUN_IDS.where(database.is_ours(self._database)))
            gone = sorted(set(ours).difference(os.listdir(self._folders)))
        if gone:
            raise SandboxError(
                f"No stored files were removed: the folder of run {gone[0]} is gone, and may need "
                f"them. Restore it, or forget the run with `orchestrator rm {gone[0]}`, or all "
                f"{len(gone):,} such with `orchestrator rebuild --accept-loss`."
            )
        return sweep(self._folders)

    def _newest_here(self, *conditions: sa.ColumnElement[bool]) -> RunRecord | None:
        newest = database.runs_here(self._database, _RUN_IDS.where(*conditions), 1)
        found = self._select("id = :id", 1, id=newest[0].id) if newest else []
        return found[0] if found else None

    def _select(self, where: str, limit: int | None, **values: str) -> list[RunRecord]:
        self._mark_crashed()
        query = sa.select(runs, database.is_ours(self._database)).where(sa.text(where))
        query = query.order_by(runs.c.started_at.desc()).limit(limit)
        with database.transaction(self._database) as connection:
            return [self._record(**row) for row in connection.execute(query, values).mappings()]

    def _mark_crashed(self) -> None:
        for run in database.runs_here(self._database, _RUN_IDS.where(_RUNNING)):
            if not has_writer(self._folders / run.id):
                # Still "running", or it ended honestly between the query and the probe.
                crashed = runs.update().where(runs.c.id == run.id, _RUNNING)
                with database.transaction(self._database) as connection:
                    connection.execute(crashed, {"status": Status.CRASHED.value})
