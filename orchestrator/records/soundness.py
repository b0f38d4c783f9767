"""Whether a run's folder holds what its signed trail says that it should."""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.paths import runs_folder
from orchestrator.errors import OrchestratorError, SandboxError, Status
from orchestrator.guard.trail import HEAD_FILE, TRAIL_FILE
from orchestrator.records.audit import has_writer
from orchestrator.records.keys import known_keys, was_used
from orchestrator.records.verify import has_trail, read_events, signed_head, verify
from orchestrator.store.saves import Save

log = logging.getLogger(__name__)

HashPatch = Callable[[Save], str]
"""Gives the SHA-256 of a save's patch, which is all that the first release's trails sealed."""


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


def require_trail(folder: Path, last_hash: str | None = None) -> None:
    # A copy of a run's folder may have any name.
    run, last_hash = (folder.name, last_hash) if _is_ours(folder) else (None, None)
    verdict, _ = verify(folder, run=run, last_hash=last_hash)
    if not verdict.allowed:
        raise Unverified(folder.name, f"Its audit trail does not verify: {verdict.reason}")


def doubt_about(folder: Path, last_hash: str | None = None) -> str | None:
    """As `require_trail`, but where the cause need not be damage, it is returned."""
    try:
        require_trail(folder, last_hash)
    except OrchestratorError:
        head = None
        with suppress(OrchestratorError):  # there may be no key to try
            head = signed_head(folder, *known_keys())
        if head is None and not _is_ours(folder):
            return "none of this host's keys signed it"
        unsealed = head and head.run == folder.name and not (head.sealed or last_hash)
        if unsealed and _predates_boot(folder):
            return "a power cut can leave it so, and a run that never ended has sealed nothing"
        raise
    return None


def checked_save(
    folder: Path,
    hash_patch: HashPatch,
    *,
    listed: bool = False,
    last_hash: str | None = None,
    unverified: bool = False,
) -> Save:
    """A run's last save, empty only if it never saved. `unverified` excuses no missing one.

    A folder must have a trail if the run store has it `listed`, or it is among signed runs.
    """
    if not folder.is_dir():
        raise SandboxError(f"There is no run folder {folder}. Restore it, or check the path.")
    checked = not unverified and (listed or has_trail(folder) or (_is_ours(folder) and was_used()))
    if doubt := checked and doubt_about(folder, last_hash):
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
    if save and ended and not unverified and not _is_sealed(save, ended, hash_patch):
        raise Unverified(folder.name, "Its saved changes are not those that its trail sealed.")
    return save or Save(folder)


def _is_ours(folder: Path) -> bool:
    return folder.parent.resolve() == runs_folder().resolve()


def _predates_boot(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        changed = max((folder / name).stat().st_mtime for name in (TRAIL_FILE, HEAD_FILE))
        return changed < time.time() - time.monotonic()
    return False


def _shows_a_save(folder: Path, ended: dict[str, Any] | None, *, by_files: bool) -> bool:
    """`by_files` is for trails too old to say when a run saved. One that is done always has."""
    begun = by_files and any(file.is_file() for file in folder.glob("workspace/**/*"))
    if ended is None:
        return begun and not has_writer(folder)
    done = ended.get("status") in (Status.DONE, Status.CHECK_FAILED)
    return bool(ended.get("save_sha256") or ended.get("changed_files") or (begun and done))


def _is_sealed(save: Save, ended: dict[str, Any], hash_patch: HashPatch) -> bool:
    if "save_sha256" in ended:
        return bool(ended["save_sha256"] == fingerprint(save))
    return ended.get("patch_sha256") in (None, hash_patch(save))
