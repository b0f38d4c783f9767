"""Whether a run's folder has a trail that vouches for it."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.config.paths import runs_folder
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.guard.trail import HEAD_FILE, TRAIL_FILE
from orchestrator.records.keys import known_keys
from orchestrator.records.verify import signed_head, verify
from orchestrator.store.saves import Save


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
    run, last_hash = (folder.name, last_hash) if is_among_runs(folder) else (None, None)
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
        if head is None and not is_among_runs(folder):
            return "none of this host's keys signed it"
        unsealed = head and head.run == folder.name and not (head.sealed or last_hash)
        if unsealed and _predates_boot(folder):
            return "a power cut can leave it so, and a run that never ended has sealed nothing"
        raise
    return None


def is_among_runs(folder: Path) -> bool:
    return folder.parent.resolve() == runs_folder().resolve()


def _predates_boot(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        changed = max((folder / name).stat().st_mtime for name in (TRAIL_FILE, HEAD_FILE))
        return changed < time.time() - time.monotonic()
    return False
