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
from orchestrator.guard.files.tree import Entry
from orchestrator.store import packs
from orchestrator.text import one_line

RUN_CLAIM = "workspace/claim"
"""Within a run's folder."""


def shared() -> Path:
    return home() / "store" / "v1"


@contextmanager
def storing() -> Iterator[None]:
    """Report a failure of the host's own disk as such."""
    try:
        yield
    except OSError as error:
        raise SandboxError(
            f"Cannot use the stored files of the workspace: {one_line(str(error))}. "
            "Check the free space and permissions of ORCHESTRATOR_HOME."
        ) from None


def damaged(path: Path) -> SandboxError:
    mend = (
        "delete it and start a run on the same files, which stores them again"
        if path.parent == shared()
        else "remove the run with `orchestrator rm`"
    )
    return SandboxError(f"{path} is damaged or missing. Restore it, or {mend}.")


class Shelf:
    """Adds files to one folder. Each is given as bytes, or as a finished draft."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder, self._id = folder, secrets.token_hex(8)
        self.written: list[Path] = []

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Where to write a file before its name is known."""
        path = self.folder / f"{self._id}.{secrets.token_hex(8)}.draft"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def put(self, content: bytes | bytearray | Path, suffix: str) -> str:
        if isinstance(content, Path):
            with content.open("rb") as file:
                name = hashlib.file_digest(file, "sha256").hexdigest()
        else:
            name = hashlib.sha256(content).hexdigest()
        self._place(self.folder / (name + suffix), content)
        return name

    def put_pack(self, pack: bytearray | Path, index: bytes) -> str:
        name = self.put(pack, ".pack")
        self._place(self.folder / f"{name}.idx", index)
        return name

    def _place(self, path: Path, content: bytes | bytearray | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        with suppress(FileNotFoundError):
            if path.stat().st_size == size:  # an intact copy is there already
                return
        if isinstance(content, Path):
            content.replace(path)
        else:
            with self.draft() as draft:
                draft.write_bytes(content)
                draft.replace(path)
        self.written.append(path)


class Claim(Shelf):
    """Adds files to the shared store, and keeps them there until released or collected."""

    def __init__(self) -> None:
        super().__init__(shared())
        with _turn(fcntl.LOCK_SH):
            path = self.folder / f"{self._id}.claim"
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self.release = weakref.finalize(self, _release, self._file, path)

    def keep(self, names: Iterable[str]) -> None:
        with _turn(fcntl.LOCK_SH):
            os.write(self._file, _lines(names))

    def _place(self, path: Path, content: bytes | bytearray | Path) -> None:
        self.keep([path.stem])
        super()._place(path, content)


def claim_for_run(run_folder: Path, name: str, packs: list[str]) -> None:
    """The run keeps this baseline from now on."""
    replace_durably(run_folder / RUN_CLAIM, _lines([name, *packs]))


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


def flush(files: list[Path]) -> None:
    """Make new files in one folder survive a power cut."""
    for path in [*files, *(file.parent for file in files[:1])]:
        with suppress(FileNotFoundError):
            sync(path)


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


@contextmanager
def _turn(kind: int) -> Iterator[None]:
    with (shared() / "lock").open("ab") as lock:
        fcntl.flock(lock, kind)
        yield


def _release(descriptor: int, path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)
