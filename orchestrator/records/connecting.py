"""Connects to SQLite or PostgreSQL, at today's schema. No message holds the password.

Any number of processes may do so at once, the first time too: one migrates, the others wait.
"""

import fcntl
import json
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from orchestrator.config.paths import home
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, SandboxError
from orchestrator.records.layout import DATABASE_FILE as DATABASE_FILE
from orchestrator.records.layout import DURABLE, MIGRATIONS, VERSION_TABLE, schemas

_MIGRATION_LOCK = 0x6F726368  # "orch", among PostgreSQL's advisory locks
_BUSY_SECONDS = 30
_CONNECT_SECONDS = 10
_COPY_ATTEMPTS = 5
_WAL_HEADER = 32


class Lost(SandboxError):
    """The database is damaged, or holds less than it did."""

    MEND = "Restore it, or run `orchestrator rebuild`."


def database_url(settings: RecordsSettings) -> sa.URL:
    if settings.url is None:
        return _sqlite_url(home() / DATABASE_FILE)
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(settings.url.get_secret_value())
        if (file := file_of(url)) and file.expanduser().is_absolute():
            return _sqlite_url(file.expanduser())
        is_postgres = url.drivername in ("postgres", "postgresql", "postgresql+psycopg")
        # An "@" in the host is the rest of a password, which an error would then print.
        if is_postgres and "@" not in f"{url.host}{url.database}":
            return url.set(drivername="postgresql+psycopg")
    raise ConfigError(
        "records.url is neither postgresql://USER:PASSWORD@HOST/DATABASE (with any @ or / in the "
        "password percent-encoded) nor sqlite:////ABSOLUTE/PATH."
    )


def file_of(url: sa.URL) -> Path | None:
    return Path(url.database or "") if url.drivername == "sqlite" else None


def name_of(url: sa.URL) -> str:
    """The query goes too: it is the other place where a URL may give a password."""
    plain = url.set(drivername="postgresql", query={})
    return str(file_of(url) or plain.render_as_string(hide_password=True))


@contextmanager
def explained(url: sa.URL) -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, OSError, json.JSONDecodeError) as error:
        fault = getattr(error, "orig", error)
        cause = str(fault).strip().partition("\n")[0]
        what = f"The database {name_of(url)} failed: {cause}."
        if type(fault) in (sqlite3.DatabaseError, json.JSONDecodeError):  # no subclass: corruption
            raise Lost(f"{what} {Lost.MEND}") from None
        raise SandboxError(f"{what} Check it, or records.url.") from None


def connect(url: sa.URL) -> sa.Engine:
    """Believes the database. All but `rebuild` go through `open_database`, which does not."""
    return _connect_sqlite(file) if (file := file_of(url)) else _connect_postgres(url)


def connect_to_copy(file: Path) -> sa.Engine:
    """To read a log, or to migrate, SQLite must write. So a read-only file is read in a copy."""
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
            engine = _connect_sqlite(Path(folder.name, file.name))
            weakref.finalize(engine, folder.cleanup)
            return engine
    raise SandboxError(f"The database {file} is read-only here and kept changing. Try again.")


def _sqlite_url(file: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(file))


def _connect_sqlite(file: Path) -> sa.Engine:
    url, patience = _sqlite_url(file), {"timeout": _BUSY_SECONDS}
    engine = sa.create_engine(url, connect_args=patience, max_overflow=-1, hide_parameters=True)
    sa.event.listen(engine, "connect", lambda new, _: new.execute(DURABLE))
    # SQLite does not wait for others while it switches to WAL, so this lock does.
    with open(f"{file}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            file.touch(0o600)
        with engine.begin() as connection:
            if not _is_current(connection):
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver begins none for DDL
                _migrate(connection)
    return engine


def _connect_postgres(url: sa.URL) -> sa.Engine:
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
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return False
    found = connection.scalar(sa.table(VERSION_TABLE, sa.column("version_num")).select())
    known = schemas()
    if found is not None and found not in known:
        raise ConfigError(
            f"The database {name_of(connection.engine.url)} was written by a newer release (schema "
            f"{found}; this release knows up to {known[-1]}). Upgrade sandbox-orchestrator."
        )
    return found == known[-1]


def _migrate(connection: sa.Connection) -> None:
    from alembic import command, config

    given = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    given.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(given, "head")
