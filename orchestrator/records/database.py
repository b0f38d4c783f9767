"""Opens the database, SQLite or PostgreSQL, at today's schema. No message holds its password.

Any number of processes may do so at once, the first time too: one migrates, the others wait.
"""

import fcntl
import json
import os
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from orchestrator.config.paths import home
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, SandboxError
from orchestrator.records.witness import DATABASE_FILE, REBUILD, Lost, Seen, Witness, count, total

VERSION_TABLE = "orchestrator_version"  # not Alembic's default: the database may be shared

_MIGRATIONS = Path(__file__).parent / "migrations"
_MIGRATION_LOCK = 0x6F726368  # "orch", among PostgreSQL's advisory locks
_BUSY_SECONDS = 30
_CONNECT_SECONDS = 10
_COPY_ATTEMPTS = 5
_WAL_HEADER = 32
_KEPT_OPEN = 8  # a test suite has a state folder, and so a database, for each test

_opening = threading.Lock()
_engines: dict[tuple[int, sa.URL, Path], sa.Engine] = {}
_witnesses = weakref.WeakKeyDictionary[sa.Engine, Witness]()
_copies = weakref.WeakSet[sa.Engine]()


@dataclass
class Write:
    """A transaction that must not be lost, and what it adds to the database's totals."""

    connection: sa.Connection
    holder: str
    """What a new run's row has for its `home`."""
    runs: int = 0
    spent: int = 0


def open_database(settings: RecordsSettings) -> sa.Engine:
    """The migrated database, unless it has lost something.

    One engine serves a whole process, and no child forked from it.
    """
    url = database_url(settings)
    key, witness = (os.getpid(), url, home()), witness_for(url)
    with _opening, explained(url):
        seen = witness.read()
        if engine := _engines.pop(key, None):
            try:
                witness.check(engine, seen)
            except (Lost, sa.exc.DBAPIError):  # it may since have been rebuilt, in another file
                engine.dispose()
                engine = None
        engine = engine or _open_checked(url, witness, seen)
        _witnesses[engine] = witness
        if engine not in _copies:  # a copy would go stale
            _engines[key] = engine
        for old in [each for each in _engines if each[0] == key[0]][:-_KEPT_OPEN]:
            _engines.pop(old).dispose()  # a run that still uses it connects again
        return engine


def open_unchecked(url: sa.URL) -> sa.Engine:
    return _open_sqlite(url) if url.drivername == "sqlite" else _open_postgres(url)


def witness_for(url: sa.URL) -> Witness:
    return Witness(home(), url, _name(url))


@contextmanager
def transaction(engine: sa.Engine) -> Iterator[sa.Connection]:
    """For reading, and for writing what could be worked out again.

    Commits at the end; a fault is a SandboxError. SQLite locks from the first write on.
    """
    with explained(engine.url), engine.begin() as connection:
        yield connection


@contextmanager
def writing(engine: sa.Engine) -> Iterator[Write]:
    """A transaction that is witnessed, and is undone if the database has lost an earlier one."""
    witness = require_writable(engine)
    with explained(engine.url):
        seen = witness.read() or witness.meet(engine)
        witness.require_rebuilt(seen)
        with engine.connect() as connection:
            write = Write(connection, witness.holder(seen.home))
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
    if engine in _copies or not os.access(witness.home, os.W_OK, effective_ids=True):
        raise SandboxError(
            f"The database {witness.name} or the state folder is read-only, and this needs to "
            "write. Check ORCHESTRATOR_HOME and records.url."
        )
    return witness


def is_ours(engine: sa.Engine) -> sa.ColumnElement[bool]:
    """True of the runs whose folders belong in this state folder, whether or not they are there."""
    witness = _witnesses[engine]
    with explained(engine.url):
        seen = witness.read()
        return witness.holds(seen.home if seen else None)


def database_url(settings: RecordsSettings) -> sa.URL:
    if settings.url is None:
        return sa.URL.create("sqlite", database=str(home() / DATABASE_FILE))
    try:
        url = sa.make_url(settings.url.get_secret_value())
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unreadable")
    if url.drivername == "sqlite" and (file := Path(url.database or "").expanduser()).is_absolute():
        return sa.URL.create("sqlite", database=str(file))
    # An "@" in the host is the rest of a password, which an error would then print.
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg") and (
        "@" not in f"{url.host}{url.database}"
    ):
        return url.set(drivername="postgresql+psycopg")
    raise ConfigError(
        "records.url is neither postgresql://USER:PASSWORD@HOST/DATABASE (with any @ or / in the "
        "password percent-encoded) nor sqlite:////ABSOLUTE/PATH."
    )


def _open_checked(url: sa.URL, witness: Witness, seen: Seen | None) -> sa.Engine:
    file, is_file = Path(str(url.database)), url.drivername == "sqlite"
    if is_file and seen and not _size(file):  # SQLite would make it anew, and delete its log
        raise witness.lost("is empty or missing")
    read_only = is_file and any(
        p.exists() and not os.access(p, os.W_OK, effective_ids=True) for p in (file, file.parent)
    )
    engine = _open_copy(file) if read_only else open_unchecked(url)
    try:
        if is_file:
            witness.check_sums(engine)
        if seen is None and not read_only and os.access(witness.home, os.W_OK, effective_ids=True):
            seen = witness.meet(engine)
        witness.check(engine, seen)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0


def _open_copy(file: Path) -> sa.Engine:
    """To read a log, or to migrate, SQLite must write. So it gets a copy, only for reading."""
    log, folder = Path(f"{file}-wal"), tempfile.TemporaryDirectory(prefix="orchestrator-records-")

    def generation() -> object:
        """Commits only add to the log. One of these changes when the log is moved to the file."""
        with suppress(FileNotFoundError), log.open("rb") as start:
            return file.stat().st_mtime_ns, start.read(_WAL_HEADER)
        return file.exists() and file.stat().st_mtime_ns

    for _ in range(_COPY_ATTEMPTS):
        before = generation()
        for part in (file, log):
            Path(folder.name, part.name).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.copyfile(part, Path(folder.name, part.name))
        if generation() == before:
            engine = _open_sqlite(sa.URL.create("sqlite", database=f"{folder.name}/{file.name}"))
            weakref.finalize(engine, folder.cleanup)
            _copies.add(engine)
            return engine
    raise SandboxError(f"The database {file} is read-only here and kept changing. Try again.")


def _open_sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1, hide_parameters=True
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute(
            "PRAGMA synchronous = FULL"
        )  # or the witness could get ahead of the disk

    # SQLite does not wait for others while it switches to WAL, so this lock does.
    with open(f"{url.database}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (file := Path(str(url.database))).exists():
            file.touch(0o600)
        with engine.begin() as connection:
            if not _is_current(connection):
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver begins none for DDL
                _migrate(connection)
    return engine


def _open_postgres(url: sa.URL) -> sa.Engine:
    patience = {} if "connect_timeout" in url.query else {"connect_timeout": _CONNECT_SECONDS}
    try:
        engine = sa.create_engine(
            url, connect_args=patience, pool_pre_ping=True, hide_parameters=True
        )
    except ImportError:
        raise ConfigError(
            "records.url names PostgreSQL, whose driver is not installed. "
            "Install this package with its [postgres] extra."
        ) from None
    with engine.begin() as connection:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if not _is_current(connection):
            _migrate(connection)
    return engine


def _is_current(connection: sa.Connection) -> bool:
    """Told from the migrations' file names, since importing Alembic would slow every start."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return False
    found = connection.scalar(
        sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
    )
    known = sorted(file.name.partition("_")[0] for file in _MIGRATIONS.glob("versions/[0-9]*.py"))
    if found is not None and found not in known:
        raise ConfigError(
            f"The database {_name(connection.engine.url)} was written by a newer release (schema "
            f"{found}; this release knows up to {known[-1]}). Upgrade sandbox-orchestrator."
        )
    return found == known[-1]


def _migrate(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


@contextmanager
def explained(url: sa.URL) -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, OSError, json.JSONDecodeError) as error:
        fault = getattr(error, "orig", error)
        cause = str(fault).strip().partition("\n")[0]
        if type(fault) in (sqlite3.DatabaseError, json.JSONDecodeError):  # no subclass: corruption
            raise Lost(f"The database {_name(url)} failed: {cause}. {REBUILD}") from None
        raise SandboxError(
            f"The database {_name(url)} failed: {cause}. Check it, or records.url."
        ) from None


def _name(url: sa.URL) -> str:
    """The query goes too: it is the other place where a URL may give a password."""
    if url.drivername == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)
