"""Whether a run's folder holds what its signed trail says that it should."""

import hashlib
import json
from pathlib import Path
from typing import Any

from orchestrator.config.paths import runs_folder
from orchestrator.errors import SandboxError, Status
from orchestrator.records import chain
from orchestrator.records.audit import has_writer
from orchestrator.records.keys import known_keys, was_used
from orchestrator.records.verify import Finding, read_events, verify
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.saves import Save


class Unverified(SandboxError):
    """A run's changes can be read, but nothing vouches for them."""

    def __init__(self, run: str, why: str) -> None:
        super().__init__(
            f"Run {run} is damaged. {why} Restore its folder, or read `orchestrator diff {run} "
            "--unverified` and then give `apply` that flag too."
        )


def fingerprint(save: Save) -> str:
    """Of all in a save that decides what `apply` writes and where, held files included."""
    changes = {path: [each and each[:2] for each in pair] for path, pair in save.changes.items()}
    artifacts = {path: entry.oid for path, entry in save.artifacts.items()}
    facts = [str(save.folder), save.baseline, save.head, save.resumes, changes, artifacts]
    text = json.dumps([*facts, sorted(save.held)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def examine(folder: Path, last_hash: str | None = None) -> Finding:
    """Verify the trail of one of this host's runs."""
    return verify(folder, *known_keys(), run=folder.name, last_hash=last_hash)


def require_trail(folder: Path, last_hash: str | None = None) -> None:
    # A copy of a run's folder may have any name.
    found = examine(folder, last_hash) if _is_ours(folder) else verify(folder, *known_keys())
    if found.state == "tampered":
        raise Unverified(folder.name, f"Its audit trail does not verify: {found.detail}")


def checked_save(
    folder: Path, *, listed: bool = False, last_hash: str | None = None, unverified: bool = False
) -> Save:
    """A run's last save, empty only if it never saved. `unverified` excuses no missing one.

    A folder must have a trail if the run store has it `listed`, or it is among signed runs.
    """
    if not folder.is_dir():
        raise SandboxError(f"There is no run folder {folder}. Restore it, or check the path.")
    has_trail = any((folder / name).exists() for name in (chain.TRAIL_FILE, chain.HEAD_FILE))
    if not unverified and (listed or has_trail or (_is_ours(folder) and was_used())):
        require_trail(folder, last_hash)
    # The trail is read first: a run that is going on saves, and only then says so.
    saved, says_so, ended = False, False, None
    for event in read_events(folder):
        saved |= event["kind"] == "workspace.saved"
        says_so |= event["kind"] == "workspace.loaded" and "save_version" in event["data"]
        ended = event["data"] if event["kind"] == "run.ended" else ended
    expected = saved or _shows_a_save(folder, ended, by_files=not says_so)
    save = Save.read(folder)
    if save is None and expected:
        raise SandboxError(
            f"The record of run {folder.name}'s changes, {folder / 'workspace/save.json'}, is "
            f"missing. Restore it, or remove the run with `orchestrator rm {folder.name}`."
        )
    if save and ended and not unverified and not _is_sealed(save, ended):
        raise Unverified(folder.name, "Its saved changes are not those that its trail sealed.")
    return save or Save(folder)


def _is_ours(folder: Path) -> bool:
    return folder.parent == runs_folder()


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
    return ended.get("patch_sha256") in (None, Changes(save).sha256)
