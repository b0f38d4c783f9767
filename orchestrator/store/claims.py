"""What a run needs of the shared store. Its claim file only saves working that out."""

import re
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import SandboxError
from orchestrator.store import packs, store
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save

_CLAIM = re.compile(rb"(?:[0-9a-f]{64}\n)+")


def needed_by(run_folder: Path) -> list[str]:
    """Raises if the claim is damaged and the save or the baseline is too."""
    with suppress(FileNotFoundError):
        if _CLAIM.fullmatch(claim := (run_folder / store.RUN_CLAIM).read_bytes()):
            names = claim.decode().split()
            # The pack of the baseline's commit is named last, so this claim was not cut short.
            with (store.shared() / f"{names[-1]}.pack").open("rb") as last:
                if packs.holds_trees(last):
                    return names
    try:
        name = (Save.read(run_folder) or Save(run_folder)).baseline
        return [name, *Baseline.stored(name).packs] if name else []
    except SandboxError as error:
        raise SandboxError(
            f"Nothing says which stored files run {run_folder.name} needs. {error} "
            f"`orchestrator rm {run_folder.name}` gives them up."
        ) from None


def require_content(save: Save) -> None:
    """Raise unless all that a sandbox would be loaded with is intact."""
    with store.storing():
        names = Baseline.stored(save.baseline).packs if save.baseline else []
        for name in {*names, *(new.pack for _, new in save.changes.values() if new)}:
            save.content.whole(name, thorough=True)
