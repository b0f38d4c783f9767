"""Keeps a plain copy of each artifact in the run's folder.

The copies are data: none is a link or executable, and nothing that screening holds by name is
among them, so the folder is safe to open.
"""

from contextlib import suppress
from pathlib import Path

from orchestrator.errors import SandboxError
from orchestrator.guard.files import screening
from orchestrator.guard.files.tree import LINK, Tree, ancestors
from orchestrator.store.saves import compare
from orchestrator.store.shelves import Content
from orchestrator.text import one_line


def artifacts_of(run_folder: Path) -> Path:
    return run_folder / "artifacts"


def acceptable(found: Tree) -> Tree:
    return {
        path: entry
        for path, entry in sorted(found.items())
        if entry.mode != LINK and screening.by_name(path).allowed and not _marks_repository(path)
    }


def _marks_repository(path: str) -> bool:
    return path.rpartition("/")[2].lower() == "head"


def check_copies(run_folder: Path, kept: Tree, content: Content) -> None:
    """Make a missing copy again. One that differs may hold the user's edits, so it is an error."""
    for path, entry in kept.items():
        copy = artifacts_of(run_folder) / path
        if not copy.exists():
            update(run_folder, {}, {path: entry}, content)
        with copy.open("rb") as file:
            same = all(file.read(len(piece)) == piece for piece in content.pieces(entry))
            if not same or file.read(1):
                raise SandboxError(
                    f"{one_line(str(copy))} is not the artifact that the run saved. "
                    "Delete it to get a fresh copy."
                )


def update(run_folder: Path, before: Tree, now: Tree, content: Content) -> None:
    top, changes = artifacts_of(run_folder), compare(before, now)
    for path in (path for path, change in changes.items() if change.new is None):
        with suppress(OSError):
            (top / path).unlink()
            for folder in ancestors(path):
                (top / folder).rmdir()
    for path, (_, entry) in changes.items():
        if entry:
            draft = run_folder / "workspace/artifact.draft"
            with draft.open("wb") as file:
                file.writelines(content.pieces(entry))
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(top / path)
