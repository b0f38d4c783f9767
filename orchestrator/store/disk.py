"""Writes to the host's own disk that survive a power cut, and what a failure there is called."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import SandboxError
from orchestrator.text import one_line

_CANNOT_USE = (
    "Cannot use the stored files of the workspace: {error}. "
    "Check the free space and permissions of ORCHESTRATOR_HOME."
)


@contextmanager
def storing(message: str = _CANNOT_USE) -> Iterator[None]:
    """Report a failure of the host's own disk as such."""
    try:
        yield
    except OSError as error:
        facts = {"error": one_line(str(error)), "reason": error.strerror}
        raise SandboxError(message.format(**facts)) from None


def replace_durably(path: Path, data: bytes) -> None:
    """After a crash or a power cut, the file is whole: either as it was, or `data`."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}.draft")
    draft.write_bytes(data)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush(files: list[Path]) -> None:
    """Make new files in one folder survive a power cut."""
    for path in [*files, *(file.parent for file in files[:1])]:
        with suppress(FileNotFoundError):
            sync(path)
