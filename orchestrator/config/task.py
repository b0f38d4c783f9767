"""The `[task]` section: what `run`, `resume` and `batch` do unless a flag or a task says else."""

from pathlib import Path

from pydantic import Field

from orchestrator.config.base import Section


class TaskSettings(Section):
    """What `run`, `resume` and `batch` do around the prompt."""

    setup: str | None = None
    """A shell command to run before the agent, in its sandbox. It is not cached."""
    check: str | None = None
    """A shell command to run after the agent. The run is `check_failed` unless it exits with 0."""
    model: str | None = None
    """Unset: Claude Code's own choice."""
    max_turns: int | None = Field(default=None, ge=1)
    """Stop the agent after this many turns."""
    mcp_config: Path | None = None
    """A file of MCP servers, like .mcp.json. A relative path starts at the config file's folder."""
