"""The question put to the policy: who calls which tool, on what."""

from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.layout import WORKSPACE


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


class Caller(Protocol):
    """The data of a `Principal`. None of it comes from the container."""

    user: str
    tenant: str | None
    attributes: dict[str, Any]
