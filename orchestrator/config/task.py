"""The `[task]` section: what `run`, `resume` and `batch` do unless a flag or a task says else."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from orchestrator.config.base import OneOrMore, Section
from orchestrator.config.workspace import Glob


class TaskSettings(Section):
    """What `run`, `resume` and `batch` do around the prompt."""

    setup: str | None = None
    """A shell command to run before the agent, in its sandbox. It is not cached."""
    check: str | None = None
    """A shell command to run after the agent. The run is `check_failed` unless it exits with 0."""
    verify: str | None = None
    """Like `check`, but in a fresh sandbox that has only the patch and the cached environment."""
    protect: Annotated[tuple[Glob, ...], OneOrMore] = ()
    """Globs of paths, such as "tests/**", that `verify` sees without the agent's changes."""
    model: str | None = None
    """Unset: Claude Code's own choice."""
    max_turns: int | None = Field(default=None, ge=1)
    """Stop the agent after this many turns."""
    mcp_config: Path | None = None
    """A file of MCP servers, like .mcp.json. A relative path starts at the config file's folder."""
