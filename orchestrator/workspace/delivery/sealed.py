"""Reads a run's last save, and believes it only if it is the one that the run's trail sealed."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import SandboxError, Status
from orchestrator.records.audit import has_writer
from orchestrator.records.keys import was_used
from orchestrator.records.soundness import Unverified, doubt_about, fingerprint, is_among_runs
from orchestrator.records.verify import has_trail, read_events
from orchestrator.store.saves import Save
from orchestrator.workspace.delivery.patch import hash_patch

if TYPE_CHECKING:  # a folder can be read without the database's library
    from orchestrator.records.runs import RunRecord

log = logging.getLogger(__name__)


def save_of(run: "RunRecord", *, unverified: bool = False) -> Save:
    """As `checked_save`, with the trail checked against the run store too."""
    run.require_folder()
    return checked_save(run.folder, listed=True, last_hash=run.audit_hash, unverified=unverified)


def checked_save(
    folder: Path, *, listed: bool = False, last_hash: str | None = None, unverified: bool = False
) -> Save:
    """A run's last save, empty only if it never saved. `unverified` excuses no missing one.

    A folder must have a trail if the run store has it `listed`, or it is among signed runs.
    """
    if not folder.is_dir():
        raise SandboxError(f"There is no run folder {folder}. Restore it, or check the path.")
    signed = listed or has_trail(folder) or (is_among_runs(folder) and was_used())
    if doubt := not unverified and signed and doubt_about(folder, last_hash):
        log.warning("The audit trail of run %s is not verified: %s.", folder.name, doubt)
    # The trail is read first: a run that is going on saves, and only then says so.
    facts = {
        event["kind"]: event["data"] for event in read_events(folder, "workspace.", "run.ended")
    }
    says_so = "save_version" in facts.get("workspace.loaded", {}) and not doubt
    ended = facts.get("run.ended")
    expected = "workspace.saved" in facts or _shows_a_save(folder, ended, by_files=not says_so)
    save = Save.read(folder)
    if save is None and expected:
        raise SandboxError(
            f"The record of run {folder.name}'s changes, {folder / 'workspace/save.json'}, is "
            f"missing. Restore it, or remove the run with `orchestrator rm {folder.name}`."
        )
    if save and ended and not unverified and not _is_sealed(save, ended):
        raise Unverified(folder.name, "Its saved changes are not those that its trail sealed.")
    return save or Save(folder)


def _shows_a_save(folder: Path, ended: dict[str, Any] | None, *, by_files: bool) -> bool:
    """`by_files` is for trails too old to say when a run saved. One that is done always has."""
    begun = by_files and any(file.is_file() for file in folder.glob("workspace/**/*"))
    if ended is None:
        return begun and not has_writer(folder)
    done = ended.get("status") in (Status.DONE, Status.CHECK_FAILED)
    return bool(ended.get("save_sha256") or ended.get("changed_files") or (begun and done))


def _is_sealed(save: Save, ended: dict[str, Any]) -> bool:
    if "save_sha256" in ended:
        return bool(ended["save_sha256"] == fingerprint(save))
    # The patch is all that the first release's trails sealed.
    shown = {path: change for path, change in save.changes.items() if path not in save.held}
    return ended.get("patch_sha256") in (None, hash_patch(shown, save.content))
