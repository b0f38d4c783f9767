"""Folders of immutable files, each named by the SHA-256 of its content.

What went into sandboxes is kept in one such folder for all runs. A file there stays while a claim
names it: a run's claim is a file in its folder, and a living process's is one that it keeps
locked. A name is claimed before its file is looked for, and never while a sweep is under way.
"""

import fcntl
import hashlib
import os
import secrets
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.config.paths import home
from orchestrator.errors import SandboxError
from orchestrator.store import packs
from orchestrator.store.tree import Entry
from orchestrator.text import one_line

RUN_CLAIM = "workspace/claim"
"""Within a run's folder."""


def shared() -> Path:
    return home() / "store" / "v1"


_CANNOT_USE = (
    "Cannot use the stored files of the workspace: {error}. "
    "Check the free space and permissions of ORCHESTRATOR_HOME."
)


@contextmanager
def storing(message: str = _CANNOT_USE) -> Iterator[None]:
    """Report a failure of the host's own disk as such."""
    try:
        yield
    except OSError as error:
        facts = {"error": one_line(str(error)), "reason": error.strerror}
        raise SandboxError(message.format(**facts)) from None


def damaged(path: Path) -> SandboxError:
    mend = (
        "delete it and start a run on the same files, which stores them again"
        if path.parent == shared()
        else "remove the run with `orchestrator rm`"
    )
    return SandboxError(f"{path} is damaged or missing. Restore it, or {mend}.")


class Shelf:
    """Adds files to one folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self.written: list[str] = []

    def draft(self) -> Path:
        """Where to write a file before its name is known."""
        return self.folder / f"{secrets.token_hex(8)}.draft"

    def put(self, data: bytes | bytearray, suffix: str) -> str:
        name = hashlib.sha256(data).hexdigest()
        self.place(name + suffix, data)
        return name

    def put_pack(self, pack: packs.Pack) -> str:
        data, index = pack.finish()
        name = self.put(data, ".pack")
        self.place(f"{name}.idx", index)
        return name

    def place(self, name: str, content: bytes | bytearray | Path) -> None:
        """Store bytes, or a finished draft, unless an intact copy is there already."""
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        with suppress(FileNotFoundError):
            if (self.folder / name).stat().st_size == size:
                return
        if not isinstance(content, Path):
            data, content = content, self.draft()
            content.write_bytes(data)
        content.replace(self.folder / name)
        self.written.append(name)

    def flush(self) -> None:
        """Make what was added survive a power cut."""
        for name in [*self.written, "."] if self.written else []:
            with suppress(FileNotFoundError):
                sync(self.folder / name)


class Claim(Shelf):
    """Adds files to the shared store, and keeps them there until released or collected."""

    def __init__(self) -> None:
        super().__init__(shared())
        self._id = secrets.token_hex(8)
        with _turn(fcntl.LOCK_SH):
            path = self.folder / f"{self._id}.claim"
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self.release = weakref.finalize(self, _release, self._file, path)

    @contextmanager
    def released_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    def draft(self) -> Path:
        return self.folder / f"{self._id}.{secrets.token_hex(8)}.draft"

    def keep(self, names: Iterable[str]) -> None:
        with _turn(fcntl.LOCK_SH):
            os.write(self._file, "".join(f"{name}\n" for name in names).encode())

    def place(self, name: str, content: bytes | bytearray | Path) -> None:
        self.keep([name.partition(".")[0]])
        super().place(name, content)


def sweep(runs: Path) -> int:
    """Delete what no run in `runs` and no living process needs. Returns the bytes freed."""
    from orchestrator.store.claims import needed_by  # which reads saves, and they this store

    if not shared().exists():
        return 0
    with storing(), _turn(fcntl.LOCK_EX):
        # Living claims first: a process lets go of its own only after its run's is written.
        needed = {"lock"}
        for claim in shared().glob("*.claim"):
            with suppress(FileNotFoundError), claim.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    needed.update([claim.stem, *file.read().split()])
        for folder in runs.glob("*/workspace"):
            needed.update(needed_by(folder.parent))
        return prune(shared(), needed)


def prune(folder: Path, needed: set[str]) -> int:
    freed = 0
    for file in list(folder.iterdir()):
        if file.name.partition(".")[0] not in needed:
            with suppress(FileNotFoundError):
                freed += file.stat().st_size
                file.unlink()
    return freed


class Content:
    """Reads entries from packs that may be in any of several folders."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def locate(self, pack: str) -> Path:
        for folder in self._folders:
            if (path := folder / f"{pack}.pack").exists():
                return path
        raise SandboxError(
            f"The run's stored files are gone: there is no {pack}.pack in its folder or the store. "
            "Restore it, unless the run was removed with `rm`."
        )

    def whole(self, pack: str, *, thorough: bool = False) -> Path:
        """As `locate`, for a pack that git will read through its index."""
        path = self.locate(pack)
        index = path.with_suffix(".idx")
        with path.open("rb") as file:
            if not (index.exists() and packs.is_whole(file, index.read_bytes(), thorough=thorough)):
                raise damaged(path.with_suffix(".*"))
        return path

    def pieces(self, entry: Entry) -> Iterator[bytes]:
        path = self.locate(entry.pack)
        with path.open("rb") as pack:
            try:
                yield from packs.read(pack, entry)
            except ValueError:
                raise damaged(path) from None

    def read(self, entry: Entry) -> bytes:
        return b"".join(self.pieces(entry))


def replace_durably(path: Path, data: bytes) -> None:
    """After a crash or a power cut, the file is whole: either as it was, or `data`."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}.draft")
    draft.write_bytes(data)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _turn(kind: int) -> Iterator[None]:
    with (shared() / "lock").open("ab") as lock:
        fcntl.flock(lock, kind)
        yield


def _release(descriptor: int, path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)
