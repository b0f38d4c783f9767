"""A run in a few lines of text or as JSON, for `runs` and `show`. The words are still untrusted."""

from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.errors import OrchestratorError
from orchestrator.records import logs
from orchestrator.records.lookup import RunRecord
from orchestrator.records.soundness import doubt_about
from orchestrator.records.verify import read_events
from orchestrator.records.wording import duration, money, summarise
from orchestrator.text import one_line
from orchestrator.workspace.changes import changes_of

COLUMNS = ("RUN", "STARTED", "STATUS", "USER", "COST", "FILES", "WORKSPACE", "PROMPT")

_FILES_SHOWN = 20
_FOLDER_WIDTH = 28
_LOG_SHOWN = 1600
_OPENING_EVENTS = 50  # what a run was for comes early in its trail, which may be long


class Overview:
    """A run's row, filled out from its folder.

    One damaged run must not hide the others, so what goes wrong there is only put in `faults`.
    """

    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._prompt, self._files = run.prompt, run.changed_files
        self._command: str | None = None
        self._unreadable = False
        self.faults: list[OrchestratorError] = []
        # Only a run's end puts its files in its row. Before that, its last checkpoint has them.
        if run.ended_at is None and run.is_here:
            try:
                self._files = changes_of(run).files
            except OrchestratorError as error:
                self.faults.append(error)
        if not run.prompt and run.is_here:
            try:
                self._prompt, self._command = _asked_in_trail(run)
            except OrchestratorError as error:
                from orchestrator.records.spending import note_of  # which imports SQLAlchemy

                self._prompt = None
                if not note_of(run.folder).exists():  # else `rm` is at work on it
                    self.faults.append(error)
                    self._unreadable = True

    def row(self) -> tuple[object, ...]:
        run, command = self._run, self._command
        purpose = self._prompt or (f"$ {command}" if command else f"({run.error or 'no prompt'})")
        if run.parent:
            purpose = f"(resumes {run.parent[:6]}) {purpose}"
        return (
            run.id,
            f"{run.started_at.astimezone():%Y-%m-%d %H:%M}",
            run.status,
            run.principal,
            money(run.cost_usd),
            len(self._files),
            _short(run.workspace or ""),
            "(damaged)" if self._unreadable else one_line(purpose, 48),
        )

    def text(self) -> str:
        run, files = self._run, self._files
        more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
        facts = {
            "Run": run.id,
            "Status": run.status,
            "Error": run.error,
            "User": run.principal,
            "Started": f"{run.started_at.astimezone():%Y-%m-%d %H:%M:%S %Z} on {run.host}",
            "Took": run.ended_at and duration((run.ended_at - run.started_at).total_seconds()),
            "Cost": run.cost_usd is not None and money(run.cost_usd),
            "Resumes": run.parent,
            "Workspace": run.workspace,
            "Command": self._command,
            "Changed": ", ".join(files[:_FILES_SHOWN]) + more,
            "Records": run.folder.is_dir() and run.folder,
        }
        lines = [f"{name:<11}{one_line(str(value))}" for name, value in facts.items() if value]
        printed = [(f"Log: {name}", text) for name, text in self.logs().items()]
        for name, text in [("Prompt", self._prompt), ("Result", run.result), *printed]:
            if text:  # indented, so that the agent's words cannot pass for the lines above
                lines.append("\n    ".join([f"\n{name}", *text.split("\n")]))
        return "\n".join(lines)

    def logs(self) -> dict[str, str]:
        """The start and the end of each."""
        found = logs.read(self._run.folder)
        return {name: logs.in_brief(text, _LOG_SHOWN).rstrip() for name, text in found}

    def as_json(self) -> dict[str, Any]:
        run = self._run
        return {
            "run_id": run.id,
            "status": run.status,
            "principal": run.principal.model_dump(),
            "host": run.host,
            "parent": run.parent,
            "workspace": run.workspace,
            "session_id": run.session_id,
            "started_at": run.started_at.isoformat(),
            "ended_at": run.ended_at and run.ended_at.isoformat(),
            "prompt": self._prompt,
            "command": self._command,
            "result": run.result,
            "error": run.error,
            "cost_usd": run.cost_usd,
            "changed_files": self._files,
            "patch_sha256": run.patch_sha256,
        }


def _asked_in_trail(run: RunRecord) -> tuple[str | None, str | None]:
    """The run's prompt or, if it had none, its first command."""
    run.require_folder()
    command, last, events = None, None, read_events(run.folder)
    for event in islice(events, _OPENING_EVENTS):
        last = event["kind"]
        if last == "agent.prompt":
            return summarise(event).detail, None
        if last == "command.started":
            command = command or summarise(event).detail
    if next(events, None) is None and last != "run.ended":
        doubt_about(run.folder, run.audit_hash)  # the rest may have been cut off
    return None, command


def _short(folder: str) -> str:
    """Cut at the front, because its end tells one project from another."""
    if folder and Path(folder).is_relative_to(home := Path.home()):
        folder = str("~" / Path(folder).relative_to(home))
    return folder if len(folder) <= _FOLDER_WIDTH else f"…{folder[1 - _FOLDER_WIDTH :]}"
