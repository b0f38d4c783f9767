"""Looks runs up without SQLAlchemy, whose import takes as long as all the rest of `runs`.

It answers only from the state folder's own SQLite file, and only while that is at today's schema,
has lost nothing, and holds no crash that is yet to be noted. All else is left to `RunStore`, which
migrates, mends and explains. tests/records/test_reader.py holds the two to the same answers.
"""

import fcntl
import json
import os
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from orchestrator.config.records import RecordsSettings
from orchestrator.errors import Status
from orchestrator.records.audit import has_writer
from orchestrator.records.layout import DATABASE_FILE, DURABLE, VERSION_TABLE, schemas
from orchestrator.records.lookup import RunLookup, RunRecord

# What `Witness.check` and `Witness.check_sums` ask, and whether the schema is today's.
_IS_SOUND = f"""
    SELECT (SELECT version_num FROM {VERSION_TABLE}) = :schema
        AND (SELECT writes FROM run_homes WHERE id = :home) >= :writes
        AND (SELECT count(*) FROM runs) >= sum(runs)
        AND (SELECT coalesce(sum(spent), 0) FROM spend_accounts WHERE key > '["t') >= 4 * sum(spent)
    FROM run_homes
"""
_JSON = {"attributes", "workspace", "prompt", "session_id", "error", "result", "changed_files"}
_TIMES = {"started_at", "ended_at"}


class RunReader(RunLookup):
    def __init__(self, settings: RecordsSettings) -> None:
        super().__init__()
        self._settings, self._home = settings, self._folders.parent

    @cached_property
    def _store(self) -> RunLookup:
        from orchestrator.records.runs import RunStore

        return RunStore(self._settings)

    def _select(self, where: str, limit: int | None, **values: str) -> list[RunRecord]:
        query = f"SELECT * FROM runs WHERE {where} ORDER BY started_at DESC LIMIT :limit"
        with suppress(sqlite3.Error, OSError, ValueError):
            rows = self._read(query, values | {"limit": -1 if limit is None else limit})
            if rows is not None:
                return [self._record(**row) for row in rows]
        return self._store._select(where, limit, **values)

    def _newest_here(self) -> RunRecord | None:
        newest = next(iter(self.list(limit=1)), None)
        return newest if newest is None or newest.is_here else self._store._newest_here()

    def _read(self, query: str, values: dict[str, Any]) -> list[dict[str, Any]] | None:
        """None if it is for the store to answer."""
        file = self._home / DATABASE_FILE
        if self._settings.url is not None or not (seen := self._seen()):
            return None
        writable = (os.access(path, os.W_OK, effective_ids=True) for path in (file, self._home))
        if not (all(writable) and file.stat().st_size):  # SQLite deletes an empty file's log
            return None
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as database:
            database.row_factory = sqlite3.Row
            database.execute(DURABLE)  # the last to close moves the log into the file
            if not database.execute(_IS_SOUND, seen | {"schema": schemas()[-1]}).fetchone()[0]:
                return None
            running = database.execute("SELECT id FROM runs WHERE status = ?", [Status.RUNNING])
            if not all(has_writer(self._folders / row["id"]) for row in running.fetchall()):
                return None
            return [
                {name: _decoded(name, value) for name, value in dict(row).items()}
                | {"ours": row["home"] is None or row["home"].startswith(seen["home"])}
                for row in database.execute(query, values)
            ]

    def _seen(self) -> dict[str, Any] | None:
        """The witness's note, if it is an ordinary one."""
        with (self._home / "witness/default.json").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            note = json.load(file)
        match note:
            case {"version": 1, "home": str(), "writes": int(), "spent": _, "rebuilding": False}:
                return dict(note) if len(note) == 5 else None
        return None


def _decoded(column: str, value: Any) -> Any:
    if value is not None and column in _JSON:
        return json.loads(value)
    if value is not None and column in _TIMES:
        return datetime.fromisoformat(value).replace(tzinfo=UTC)
    return value
