"""A batch's results file: a versioned JSON line for each ended task. An id's last one counts."""

import fcntl
import json
import logging
import os
import secrets
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

from orchestrator.errors import ConfigError, SandboxError, Status
from orchestrator.fleet.tasks import Task
from orchestrator.records import batches
from orchestrator.run.task import Outcome

log = logging.getLogger(__name__)

VERSION = 1

# The task had its chance. After any other end it is the batch's fault, and a rerun tries again.
_FINISHED = (
    Status.DONE,
    Status.FAILED,
    Status.CHECK_FAILED,
    Status.TIMED_OUT,
    Status.OUT_OF_MEMORY,
    Status.LIMIT_REACHED,
)


@dataclass(kw_only=True)
class TaskResult(Outcome):
    """How one task of a batch ended."""

    id: str
    attempts: int = 0
    skipped: bool = False
    """It had finished in an earlier run of the batch."""


class ResultsFile:
    """With no path it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self.batch = secrets.token_hex(8)
        """Names the batch in the spend ledger, so that one cap holds across reruns."""
        self._path = path
        self._earlier: dict[str, tuple[str, TaskResult]] = {}
        self._lines = 0

    def __enter__(self) -> Self:
        if self._path:
            is_new = not self._path.exists()
            try:
                self._file = open(self._path, "a+b", buffering=0)
            except OSError as error:
                raise ConfigError(
                    f"Cannot open {self._path}: {error.strerror}. Name another results file."
                ) from None
            with ExitStack() as on_failure:
                on_failure.push(self._file)
                self._take_over(self._path, is_new)
                on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._path:
            self._file.close()

    def finished(self, task: Task) -> TaskResult | None:
        fingerprint, result = self._earlier.get(task.id, ("", None))
        same = result and fingerprint == task.fingerprint and result.status in _FINISHED
        return result if same else None

    def add(self, task: Task, result: TaskResult) -> None:
        if not self._path:
            return
        line = {"version": VERSION, "id": task.id, **asdict(result)}
        line |= {"batch": self.batch, "task": task.fingerprint}
        del line["skipped"]
        data = json.dumps(line).encode() + b"\n"
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise SandboxError(f"Cannot write to {self._path}: {error.strerror}.") from None
        self._lines += 1
        batches.remember(self._path, self.batch, self._lines)

    def _take_over(self, path: Path, is_new: bool) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another batch is writing {self._path}. Wait for it.") from None
        self._file.seek(0)
        content = self._file.readall()
        known = batches.recall(path, None if is_new else content)
        self.batch = known or self.batch
        if known and is_new:
            log.warning(
                "%s is gone, so every task runs again. A budget still counts what the batch has "
                "spent: for a fresh one, name another results file.",
                path,
            )
        *lines, unfinished = content.split(b"\n")
        if unfinished.startswith(b'{"version"') and not unfinished.rstrip().endswith(b"}"):
            os.truncate(self._file.fileno(), self._file.tell() - len(unfinished))  # a cut write
        elif unfinished:
            lines.append(unfinished)
        for number, line in enumerate(lines, 1):
            if line.strip():
                self._read(number, line)
                self._lines += 1
        if unfinished and lines[-1:] == [unfinished]:
            self._file.write(b"\n")
        batches.remember(path, self.batch, self._lines)

    def _read(self, number: int, line: bytes) -> None:
        try:
            row = json.loads(line)
            if row["version"] != VERSION:
                raise ConfigError(f"{self._path} is from a newer release. Upgrade to read it.")
            row |= {"status": Status(row["status"]), "skipped": True}
            row = {"verified": None, "protected_changes": []} | row  # older lines have neither
            result = TaskResult(**{field.name: row[field.name] for field in fields(TaskResult)})
            self.batch, self._earlier[result.id] = row["batch"], (row["task"], result)
        except (ValueError, KeyError, TypeError):
            raise ConfigError(
                f"Line {number} of {self._path} is not a result. Name another results file."
            ) from None
