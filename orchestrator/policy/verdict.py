"""The question put to the policy, and its answer."""

from dataclasses import dataclass
from typing import Any

from orchestrator.config.policy import Decision
from orchestrator.layout import WORKSPACE

STRICTEST_FIRST: tuple[Decision, ...] = ("deny", "ask", "allow")


@dataclass(frozen=True)
class ToolCall:
    """A call that the agent wants to make. All of it comes from the container."""

    tool: str
    input: dict[str, Any]
    tool_use_id: str | None = None
    session: str | None = None
    agent: str | None = None
    mode: str | None = None
    mcp_server: str | None = None
    cwd: str = WORKSPACE


@dataclass(frozen=True)
class Verdict:
    """A decision, why it was made, and by whom: "rule 3", "default", "service" and so on."""

    decision: Decision
    reason: str
    by: str
