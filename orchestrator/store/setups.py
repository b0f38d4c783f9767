"""What set-up steps left, by key, under `setups/v1/` in the state folder.

A result is an archive and a record, which is written last. The archive came from a sandbox, so the
host never parses it: it is only ever unpacked in another. Whoever uses one holds a shared lock on
it, and whoever makes or removes one holds the key's own lock.
"""

import fcntl
import functools
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from anyio.abc import ByteStream

from orchestrator.config.paths import home
from orchestrator.errors import SandboxError
from orchestrator.guard.files.leftovers import Names
from orchestrator.state_folder import state_folder
from orchestrator.store import disk, versioned
from orchestrator.tasks import in_thread, lock

_UNUSED_SECONDS = 30 * 24 * 3600
_CHUNK = 2**20

storing = functools.partial(
    disk.storing,
    "Cannot use the cache of set-up: {error}. Check the disk that holds ORCHESTRATOR_HOME.",
)


def _folder() -> Path:
    return state_folder().absolute() / "setups" / "v1"


def _path(key: str, suffix: str) -> Path:
    return _folder() / f"{key}.{suffix}"


@dataclass(frozen=True)
class Result:
    """The home folder and the workspace after a step. It is a back end's `Layer`."""

    key: str
    sha256: str
    size: int
    names: Names
    """What it has in the workspace."""
    run: str
    """The run that made it, which has its log."""

    @property
    def name(self) -> str:
        return self.key[:24] + self.sha256[:16]

    @property
    def file(self) -> Path:
        return _path(self.key, f"{self.sha256[:16]}.tar")

    @property
    def record(self) -> Path:
        return _path(self.key, "json")

    @classmethod
    def find(cls, key: str, uses: ExitStack) -> Self | None:
        """It stays in the store until `uses` is closed. One that is cut short is none."""
        with storing(), suppress(FileNotFoundError, TypeError, versioned.Damaged):
            result = cls(key, **versioned.read(_path(key, "json")) or {})
            archive = uses.enter_context(result.file.open("rb"))
            fcntl.flock(archive, fcntl.LOCK_SH)
            if result.file.stat().st_size == result.size:
                os.utime(result.file)
                return result
        return None

    async def send(self, stream: ByteStream) -> None:
        """Raises at the end if what was sent is not what was stored, and then forgets it."""
        digest = hashlib.sha256()

        def piece() -> bytes:
            with storing():
                digest.update(data := archive.read(_CHUNK))
            return data

        with storing():
            archive = self.file.open("rb")
        with archive:
            while data := await in_thread(piece):
                await stream.send(data)
        if digest.hexdigest() != self.sha256:
            self.record.unlink(missing_ok=True)
            raise SandboxError(f"{self.file} was damaged. The next run does its set-up again.")


class Draft:
    """An archive as it arrives. Its maker has the key's `turn`."""

    def __init__(self, key: str, file: IO[bytes]) -> None:
        self.size = 0
        self._key, self._file, self._digest = key, file, hashlib.sha256()

    def add(self, data: bytes) -> None:
        with storing():
            self._file.write(data)
        self._digest.update(data)
        self.size += len(data)

    def keep(self, names: Names, run: str, uses: ExitStack) -> Result:
        result = Result(self._key, self._digest.hexdigest(), self.size, names, run)
        with storing():
            self._file.flush()
            os.fsync(self._file.fileno())
            _path(self._key, "draft").replace(result.file)
            fcntl.flock(uses.enter_context(result.file.open("rb")), fcntl.LOCK_SH)
            record = {"sha256": result.sha256, "size": self.size, "names": names, "run": run}
            versioned.write(result.record, record)
        return result


@contextmanager
def draft(key: str) -> Iterator[Draft]:
    with storing():
        file = _path(key, "draft").open("wb")
    try:
        yield Draft(key, file)
    finally:
        with suppress(OSError):
            _path(key, "draft").unlink(missing_ok=True)
            file.close()


@dataclass(frozen=True)
class Turn:
    """The right to make one key's result."""

    failed: str | None
    """The run that tried and failed while this one waited."""
    _lock: IO[bytes]

    def note_failure(self, run: str) -> None:
        with storing():
            self._lock.truncate(0)
            self._lock.write(run.encode())


@asynccontextmanager
async def turn(key: str, on_wait: Callable[[], object]) -> AsyncIterator[Turn]:
    while True:
        with storing():
            home()  # which is closed to other users
            _folder().mkdir(parents=True, exist_ok=True)
            file = _path(key, "lock").open("a+b", buffering=0)
        with file:
            before = os.pread(file.fileno(), 64, 0)
            await lock(file, on_wait)
            if os.fstat(file.fileno()).st_nlink:  # or `trim` took it, and it keeps nobody out
                last = os.pread(file.fileno(), 64, 0)
                yield Turn(last.decode() if last != before else None, file)
                return


def trim(most: int, *, dry_run: bool = False) -> list[tuple[str, int, str]]:
    """Keep the store within `most` bytes, but for what is in use. Each key, its size, and why."""
    if not _folder().exists():
        return []
    with storing():
        files: dict[str, dict[Path, os.stat_result]] = {}
        for path in _folder().iterdir():
            with suppress(FileNotFoundError):
                files.setdefault(path.name.partition(".")[0], {})[path] = path.stat()
        used = {key: max((s.st_mtime for s in f.values()), default=0) for key, f in files.items()}
        removed, total = [], 0
        for key in sorted(files, key=lambda key: -used[key]):
            size, why = sum(status.st_size for status in files[key].values()), None
            if _path(key, "json") not in files[key]:
                why = "it was never finished"
            elif time.time() - used[key] > _UNUSED_SECONDS:
                why = "no run has used it for a month"
            elif total + size > most:
                why = "the cache is past environment.cache_size"
            if not (why and _remove([*files[key]], dry_run)):
                total += size
            elif size:
                removed.append((key, size, why))
        return removed


def _remove(files: list[Path], dry_run: bool) -> bool:
    with ExitStack() as locks, suppress(BlockingIOError, FileNotFoundError):
        for path in (file for file in files if file.suffix in (".lock", ".tar")):
            fcntl.flock(locks.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        for path in [] if dry_run else sorted(files, key=lambda file: file.suffix):  # .json early
            path.unlink(missing_ok=True)
        return True
    return False
