"""What the state folder remembers of a batch's results file, which lives outside it."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from orchestrator.config.paths import home
from orchestrator.errors import SandboxError
from orchestrator.store import disk, versioned


def remember(results: Path, batch: str, lines: int) -> None:
    if results.is_file():  # not /dev/null
        with disk.storing():
            disk.sync(results)  # first, or a power cut would look like a file that was cut short
            _note(results).parent.mkdir(mode=0o700, exist_ok=True)
        versioned.write(_note(results), {"batch": batch, "lines": lines})


def recall(results: Path, content: bytes | None) -> str | None:
    """The batch's name in the ledger. Raises if `content`, the file's, was emptied or cut.

    Whole lines may be taken out, or the file deleted, to have tasks run again.
    """
    try:
        note = versioned.read(_note(results))
    except SandboxError:
        if content:  # its lines name the batch too
            return None
        raise SandboxError(
            f"{_note(results)}, which names the batch of {results}, is damaged. Restore it, or "
            "delete it to start the batch's budget afresh."
        ) from None
    if note is None:
        return None
    if content is not None and not content.endswith(b"\n"):
        lines = content.count(b"\n")
        with suppress(ValueError):  # an editor may leave the last newline out
            json.loads(content.rpartition(b"\n")[2])
            lines = note["lines"]
        if lines < note["lines"]:
            raise SandboxError(
                f"{results} was cut short: it holds {lines:,} of its {note['lines']:,} results. "
                "Restore it, or delete it to run every task again."
            )
    return str(note["batch"])


def _note(results: Path) -> Path:
    name = hashlib.sha256(os.fsencode(results.resolve())).hexdigest()[:32]
    return home() / "batches" / f"{name}.json"
