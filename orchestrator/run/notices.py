"""Tells a program that only changed its import what differs, at the moment when that matters.

Each thing is a warning once in a process, and a debug line after that.
"""

import logging
import os

from orchestrator.agent.history import transcripts
from orchestrator.guard.gate.protocol import Json
from orchestrator.run.plan import Plan
from orchestrator.text import some
from orchestrator.workspace.changes import Changes

log = logging.getLogger(__name__)

_LOOKS_AT_FILES = ("Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read")
_PROJECT_SETTINGS = (
    ".claude/agents",
    ".claude/commands",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".claude/skills",
    ".mcp.json",
)
_said_in_process: set[str] = set()


class Notices:
    """For any other program, it says nothing."""

    def __init__(self, plan: Plan, run_id: str) -> None:
        self._run_id, self._workspace = run_id, (folder := plan.folder)
        self._to_say = {"copy"} if plan.drop_in else set()
        if plan.drop_in and not (folder or plan.parent):
            self._to_say.add("empty")
        skips = plan.drop_in and plan.command and plan.command.skips_project_settings
        found = [n for n in _PROJECT_SETTINGS if skips and folder and os.path.lexists(folder / n)]
        if found:
            self._say(
                "settings",
                f"The workspace's {some(found)} will not be loaded, since a repository's settings "
                'can run programs. If you trust them, set setting_sources=["project", "local"]; '
                "if you want none, setting_sources=[].",
            )

    def note_entries(self, entries: list[Json]) -> None:
        tools = (block.get("name") for block in transcripts.blocks(entries))
        if "empty" in self._to_say and any(tool in _LOOKS_AT_FILES for tool in tools):
            self._say(
                "empty",
                "The agent is looking for files in an empty folder: a sandbox gets none of yours "
                'unless you name them. To give it a copy of this folder, set the option cwd=".".',
            )

    def note_changes(self, changes: Changes) -> None:
        if "copy" in self._to_say and changes.files:
            where = "" if self._workspace else " --to DIR"
            self._say(
                "copy",
                f"The agent changed {some(changes.files)} in its sandbox, and not on this machine. "
                f"`orchestrator diff {self._run_id}` shows that, and "
                f"`orchestrator apply {self._run_id}{where}` writes it here.",
            )

    def _say(self, topic: str, message: str) -> None:
        log.log(logging.DEBUG if topic in _said_in_process else logging.WARNING, "%s", message)
        self._to_say.discard(topic)
        _said_in_process.add(topic)
