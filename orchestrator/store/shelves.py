"""Folders of immutable files, each named by the SHA-256 of its content.

What went into sandboxes is kept in one such folder for all runs, and what came back in each run's.
"""

import hashlib
import itertools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.config.paths import home
from orchestrator.errors import SandboxError
from orchestrator.guard.files.tree import Entry, Tree, decode
from orchestrator.store import packs


def shared() -> Path:
    return home() / "store" / "v1"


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

    def beginnings(self, files: Tree, most: int) -> Iterator[tuple[str, bytes]]:
        """Each path, with up to `most` bytes of its content."""
        for name, group in itertools.groupby(files.items(), lambda item: item[1].pack):
            with self.locate(name).open("rb", buffering=0) as pack:
                for path, entry in group:
                    yield path, packs.beginning(pack.fileno(), entry, most)

    def targets(self, links: Tree) -> dict[str, str]:
        return {path: decode(self.read(entry)) for path, entry in links.items()}
