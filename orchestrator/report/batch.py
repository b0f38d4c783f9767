"""The overview of a batch, from its results file."""

import json
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from orchestrator.errors import ConfigError, Status
from orchestrator.records import batches
from orchestrator.report.page import render


class _Result(BaseModel):
    version: Literal[1]
    id: str
    status: Status
    run_id: str | None = None
    cost_usd: float | None = None
    result: str | None = None
    error: str | None = None
    changed_files: list[str] = []
    held_files: list[str] = []


def batch_report(file: Path) -> str:
    """Shows each task's last result, and what all attempts cost."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot read the results file {file}: {error.strerror}. Check the path."
        ) from None
    batches.recall(file, content)
    latest: dict[str, _Result] = {}
    spent = 0.0
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        if result := _parse(line, f"Line {number} of {file}", first=not latest):
            latest[result.id] = result
            spent += result.cost_usd or 0
    results = sorted(latest.values(), key=lambda result: result.status is Status.DONE)
    statuses = Counter(result.status for result in latest.values())
    return render("batch.html", name=file.name, results=results, statuses=statuses, spent=spent)


def _parse(line: bytes, where: str, *, first: bool) -> _Result | None:
    try:
        return _Result.model_validate(json.loads(line)) if line.strip() else None
    except json.JSONDecodeError:
        if not first and not line.endswith(b"\n"):  # the batch is writing it, or died doing so
            return None
    except (ValueError, RecursionError):
        pass
    raise ConfigError(
        f"{where} is not a result that this release can read. "
        "Give the results file that `orchestrator batch` wrote."
    )
