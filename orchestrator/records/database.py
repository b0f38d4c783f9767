"""The database as others use it: it opens, and takes a write, only if it has lost nothing."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from orchestrator.config.records import RecordsSettings
from orchestrator.errors import SandboxError
from orchestrator.records.connecting import Lost, connect, connect_to_copy, explained, file_of
from orchestrator.records.schema import runs, sessions
from orchestrator.records.witness import Seen, Witness, count, is_writable, total

_KEPT_OPEN = 8  # a test suite has a state folder, and so a database, for each test

_opening = threading.Lock()
_engines: dict[tuple[int, sa.URL, Path], sa.Engine] = {}
_witnesses = weakref.WeakKeyDictionary[sa.Engine, Witness]()


def open_database(settings: RecordsSettings) -> sa.Engine:
    """One engine serves a whole process, and no child forked from it."""
    witness = Witness(settings)
    key = os.getpid(), witness.url, witness.home
    with _opening, explained(witness.url):
        seen = witness.read()
        if engine := _engines.pop(key, None):
            try:
                witness.check(engine, seen)
            except (Lost, sa.exc.DBAPIError):  # it may since have been rebuilt, in another file
                engine.dispose()
                engine = None
        engine = engine or _open_checked(witness, seen)
        _witnesses[engine] = witness
        if engine.url == witness.url:  # a copy would go stale
            _engines[key] = engine
        close_databases(keep=_KEPT_OPEN)
        return engine


def close_databases(*, keep: int) -> None:
    """All but the last few to be opened. A run that still uses one connects again."""
    for key in [key for key in reversed(_engines) if key[0] == os.getpid()][keep:]:
        _engines.pop(key).dispose()


def _open_checked(witness: Witness, seen: Seen | None) -> sa.Engine:
    file = file_of(witness.url)
    # SQLite would make it anew, and delete its log.
    if file and seen and not (file.exists() and file.stat().st_size):
        raise witness.lost("is empty or missing")
    read_only = file and any(
        path.exists() and not is_writable(path) for path in (file, file.parent)
    )
    engine = connect_to_copy(file) if file and read_only else connect(witness.url)
    with ExitStack() as on_failure:
        on_failure.callback(engine.dispose)
        if file:
            witness.check_sums(engine)
        if seen is None and not read_only and is_writable(witness.home):
            seen = witness.meet(engine)
        witness.check(engine, seen)
        on_failure.pop_all()
    return engine


@contextmanager
def transaction(engine: sa.Engine) -> Iterator[sa.Connection]:
    """For reading, and for writing what could be worked out again.

    Commits at the end; a fault is a SandboxError. SQLite locks from the first write on.
    """
    with explained(engine.url), engine.begin() as connection:
        yield connection


@dataclass
class Write:
    """A transaction that must not be lost, and what it adds to the database's totals."""

    connection: sa.Connection
    owner: str
    """What a new run's row has for its `home`."""
    runs: int = 0
    spent: int = 0

    def add_run(self, **row: object) -> None:
        self.connection.execute(runs.insert(), row | {"home": self.owner})
        self.runs += 1

    def update_run(self, run_id: str, **values: object) -> None:
        self.connection.execute(runs.update().filter_by(id=run_id), values)

    def delete_run(self, run_id: str) -> None:
        self.runs -= self.connection.execute(runs.delete().filter_by(id=run_id)).rowcount
        self.connection.execute(sessions.delete().filter_by(run_id=run_id))

    def add_session(self, run_id: str, session_id: str) -> None:
        self.delete_session(run_id, session_id)
        self.connection.execute(sessions.insert(), {"run_id": run_id, "session_id": session_id})

    def delete_session(self, run_id: str, session_id: str) -> None:
        self.connection.execute(sessions.delete().filter_by(run_id=run_id, session_id=session_id))


@contextmanager
def writing(engine: sa.Engine) -> Iterator[Write]:
    """A transaction that is witnessed, and is undone if the database has lost an earlier one."""
    witness = require_writable(engine)
    with explained(engine.url):
        seen = witness.read() or witness.meet(engine)
        witness.require_rebuilt(seen)
        with engine.connect() as connection:
            write = Write(connection, witness.owner(seen.home))
            yield write
            # Locked last by everyone, so it makes no deadlock.
            number = count(connection, seen.home, write.runs, write.spent)
            if number <= seen.writes:
                connection.invalidate()  # `rebuild` may put another file in its place
                raise witness.lost()
            spent = total(connection)
            connection.commit()
        witness.advance(Seen(seen.home, number, spent))


def require_writable(engine: sa.Engine) -> Witness:
    witness = _witnesses[engine]
    if engine.url != witness.url or not is_writable(witness.home):
        raise SandboxError(
            f"The database {witness.name} or the state folder is read-only, and this needs to "
            "write. Check ORCHESTRATOR_HOME and records.url."
        )
    return witness


def is_ours(engine: sa.Engine) -> sa.Label[bool]:
    """True of the runs whose folders belong in this state folder, whether or not they are there."""
    with explained(engine.url):
        return _witnesses[engine].owns(_witnesses[engine].read())


def runs_here(engine: sa.Engine, query: sa.Select[Any], most: int | None = None) -> list[Any]:
    """The rows of `query` whose run's `id` is ours or has a folder here, newest first.

    One whose folder is gone still counts, or an older run would pass for it.
    """
    folders = _witnesses[engine].home / "runs"
    query = query.add_columns(is_ours(engine)).order_by(runs.c.started_at.desc())
    with transaction(engine) as connection, connection.execute(query) as rows:
        return list(islice((row for row in rows if row.ours or (folders / row.id).is_dir()), most))
