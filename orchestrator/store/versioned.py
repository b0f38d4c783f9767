"""The small JSON records of a run's workspace. Each has a version, and is replaced whole."""

import json
from pathlib import Path
from typing import Any

from orchestrator.errors import SandboxError
from orchestrator.store import disk


class Damaged(SandboxError):
    """The file is there, and is not such a record."""


def write(path: Path, record: dict[str, Any], version: int = 1) -> None:
    with disk.storing():
        disk.replace_durably(path, json.dumps({"version": version, **record}).encode())


def read(path: Path, newest: int = 1) -> dict[str, Any] | None:
    with disk.storing():
        try:
            record: dict[str, Any] = json.loads(path.read_bytes())
            version = record.pop("version")
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(
                f"{path} is damaged. Restore it, or remove the run with `orchestrator rm`."
            ) from None
    if version not in range(1, newest + 1):
        raise SandboxError(f"{path} was written by a newer version. Upgrade sandbox-orchestrator.")
    return record
