"""A state folder's own memory of a database, by which one that has lost something is known.

The database counts each state folder's writes, and after each the folder notes the count in a
file. A database that shows fewer was emptied, replaced or put back to an older copy. Every
database has a file of its own, so a change of `records.url` is no loss.

Two losses go unseen: a state folder that is put back together with its database, and a database
that was emptied before this host first used it.
"""

import fcntl
import hashlib
import json
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import sqlalchemy as sa

from orchestrator.config.paths import home
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError
from orchestrator.records.audit import has_writer
from orchestrator.records.connecting import DATABASE_FILE, Lost, database_url, name_of
from orchestrator.records.ledger_schema import accounts
from orchestrator.records.schema import homes, runs
from orchestrator.records.verify import read_events
from orchestrator.store.disk import replace_durably

VERSION = 1
REMOVED = "removed"  # the folder for the notes that `rm` leaves
NOBODY = ""  # the row for what was there before writes were counted, and for abandoned requests

_BYTES = 256  # always the same, so that one write replaces the file whole
_TOTAL = sa.select(sa.func.sum(homes.c.spent))
_COUNT = (
    homes.update()
    .where(homes.c.id == sa.bindparam("home"))
    .values({name: homes.c[name] + sa.bindparam(name) for name in ("writes", "runs", "spent")})
    .returning(homes.c.writes)
)


@dataclass(frozen=True)
class Seen:
    home: str
    """This state folder's name in the database."""
    writes: int
    spent: int | None
    """All that the ledger had counted, for every host. None if that was lost too."""
    rebuilding: bool = False


class Witness:
    def __init__(self, settings: RecordsSettings) -> None:
        self.home, self.url = home(), database_url(settings)
        self.name = name_of(self.url)
        self.private = self.url.database == str(self.home / DATABASE_FILE)
        """The database is the state folder's own, and moves with it."""
        place = self.url.difference_update_query(["password"])
        where = repr([place.host, place.port, place.database, sorted(place.query.items())])
        file = "default" if self.private else hashlib.sha256(where.encode()).hexdigest()[:16]
        self._file = self.home / "witness" / f"{file}.json"

    def read(self) -> Seen | None:
        try:
            with self._file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                return self._parse(file.read())
        except FileNotFoundError:
            return None

    def advance(self, seen: Seen) -> None:
        """The write stands even if this fails, and a count that is behind raises no alarm."""
        with suppress(OSError), self._file.open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if self._parse(file.readall()).writes < seen.writes:
                os.pwrite(file.fileno(), _encode(seen), 0)

    def replace(self, seen: Seen) -> None:
        self._file.parent.mkdir(mode=0o700, exist_ok=True)
        replace_durably(self._file, _encode(seen))

    def owner(self, name: str) -> str:
        """For a run's row. A copy of the state folder has its `name`, but not its later runs."""
        place = f"{socket.gethostname()} {self.home.stat().st_ino}"
        return name + hashlib.sha256(os.fsencode(place)).hexdigest()[:16]

    def owns(self, seen: Seen | None) -> sa.Label[bool]:
        """True of the runs whose folders belong here, whether or not they are there."""
        if self.private:
            mine = runs.c.home.startswith(seen.home if seen else "")
            return (runs.c.home.is_(None) | mine).label("ours")
        return (runs.c.home == self.owner(seen.home) if seen else sa.false()).label("ours")

    def run_folders(self) -> list[Path]:
        return sorted((self.home / "runs").glob("[0-9a-f]" * 16))

    def notes_of_rm(self) -> list[Path]:
        return sorted((self.home / REMOVED).glob("*.json"))

    def check(self, engine: sa.Engine, seen: Seen | None) -> None:
        """Raise Lost unless the database has all that was `seen` before it was opened."""
        self.require_rebuilt(seen)
        with engine.connect() as connection:
            if seen is None:
                self._check_folders(connection)
            elif not connection.scalar(
                sa.select(homes.c.writes >= seen.writes).where(homes.c.id == seen.home)
            ):
                raise self.lost()

    def require_rebuilt(self, seen: Seen | None) -> None:
        if seen and seen.rebuilding:
            raise Lost(
                f"The rebuild of the database {self.name} is not finished, so spend caps cannot be "
                "kept. Run `orchestrator rebuild`, which says what is missing."
            )

    def check_sums(self, engine: sa.Engine) -> None:
        """A write-ahead log laid over an older file gives today's count above yesterday's rows."""
        people = sa.select(sa.func.coalesce(sa.func.sum(accounts.c.spent), 0))
        sums = sa.select(
            sa.select(sa.func.count()).select_from(runs).scalar_subquery()
            >= sa.func.sum(homes.c.runs),
            # Keys sort by scope. A charge goes to a user and a tenant, for a day and a month.
            people.where(accounts.c.key > '["t').scalar_subquery()
            >= 4 * sa.func.sum(homes.c.spent),
        )
        with engine.connect() as connection:
            if not all(connection.execute(sums).one()):
                raise self.lost()

    def meet(self, engine: sa.Engine) -> Seen:
        """Start to remember a database, if it is sound."""
        with locked(self.home, fcntl.LOCK_EX):
            if seen := self.read():
                return seen
            self.check(engine, None)
            with engine.begin() as connection:
                seen = Seen(secrets.token_hex(8), 0, total(connection))
                connection.execute(homes.insert().values(id=seen.home))
            self.replace(seen)
            return seen

    def lost(self, how: str = "has lost runs or spending that it once held") -> Lost:
        return Lost(f"The database {self.name} {how}, so spend caps cannot be kept. {Lost.MEND}")

    def _check_folders(self, connection: sa.Connection) -> None:
        """With no memory of it, the run folders must be its own unless another is known."""
        others = set(self._file.parent.glob("*.json")) - {self._file}
        if others or (not self.private and (self.home / DATABASE_FILE).exists()):
            return
        folders = self.run_folders()  # first: a run's row is written after its folder
        known = set(connection.scalars(sa.select(runs.c.id)))
        # Earlier releases noted no database, so one that came with runs may be one of several.
        inherited = connection.scalar(sa.select(homes.c.runs).filter_by(id=NOBODY))
        for folder in folders:
            if folder.name in known or not got_going(folder) or has_writer(folder):
                continue
            if not inherited or "group" in next(read_events(folder), {}).get("data", {}):
                raise self.lost(f"does not know run {folder.name}, whose folder is here")
        unused = connection.scalar(sa.select(sa.func.count()).select_from(homes)) == 1
        if unused and self.notes_of_rm():
            raise self.lost()

    def _parse(self, data: bytes) -> Seen:
        try:
            fields = json.loads(data)
            if fields.pop("version") != VERSION:
                raise ConfigError(f"{self._file} is from a newer release. Upgrade to read it.")
            return Seen(**fields)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise Lost(
                f"{self._file} is damaged, so the database cannot be checked. {Lost.MEND}"
            ) from None


def count(connection: sa.Connection, home: str, runs: int = 0, spent: int = 0) -> int:
    """Count a write, and return its number: 0 if the database does not know `home`."""
    return connection.scalar(_COUNT, {"home": home, "writes": 1, "runs": runs, "spent": spent}) or 0


def total(connection: sa.Connection) -> int:
    return int(connection.scalar(_TOTAL) or 0)


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)


def got_going(folder: Path) -> bool:
    """False for what a process leaves that dies before its run has a row."""
    return len(list(islice(read_events(folder), 2))) == 2 or len(list(folder.iterdir())) > 2


@contextmanager
def locked(folder: Path, kind: int) -> Iterator[None]:
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _encode(seen: Seen) -> bytes:
    return json.dumps({"version": VERSION, **vars(seen)}).encode().ljust(_BYTES)
