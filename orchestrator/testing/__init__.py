"""Tools for testing agents with no key, no cost and no network."""

from orchestrator.script.steps import Block, Failure, ModelRequest, Reply, ToolUse
from orchestrator.testing.model import ScriptedModel

__all__ = ["Block", "Failure", "ModelRequest", "Reply", "ScriptedModel", "ToolUse"]
