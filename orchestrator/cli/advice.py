"""What a user needs to hear about a run that did as it was told, but maybe not as they meant."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli import output
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.run.plan import Plan


def repository_here() -> str | None:
    """The way up to the repository that holds the current folder. Nothing in it is read."""
    with suppress(OSError):
        here = Path.cwd()
        for folder in (here, *here.parents):
            if (folder / ".git").exists():
                return os.path.relpath(folder)
    return None


def no_workspace() -> None:
    if top := repository_here():
        output.note(
            "With no --workspace the sandbox has none of your files. "
            f"To give it this repository: --workspace {top}",
            "yellow",
        )


def list_files(title: str, files: Sequence[str]) -> None:
    if files:
        output.note(one_line(f"{title} ({len(files)}): {', '.join(files)}", 300))


def next_steps(run_id: str, plan: "Plan", *, done: bool = True) -> None:
    then = f"apply {run_id}" + ("" if plan.folder else " --to DIR")
    if plan.remote:
        then = f"push {run_id} --branch NAME --pr" if done else f"resume {run_id} PROMPT"
    output.note(f"Next: orchestrator diff {run_id}, then orchestrator {then}")
