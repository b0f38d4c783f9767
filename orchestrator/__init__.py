"""Run Claude Code in a hardened container while hooks, tools and keys stay on the host."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.agent.options.variables import SandboxWarning as SandboxWarning
    from orchestrator.backends.base import Isolation as Isolation
    from orchestrator.config import SandboxConfig as SandboxConfig
    from orchestrator.errors import ConfigError as ConfigError
    from orchestrator.errors import LimitError as LimitError
    from orchestrator.errors import OrchestratorError as OrchestratorError
    from orchestrator.errors import ReplayError as ReplayError
    from orchestrator.errors import SandboxError as SandboxError
    from orchestrator.errors import Status as Status
    from orchestrator.fleet.batch import run_batch as run_batch
    from orchestrator.fleet.pool import SandboxPool as SandboxPool
    from orchestrator.fleet.results import TaskResult as TaskResult
    from orchestrator.principal import Principal as Principal
    from orchestrator.run.entry import ClaudeSDKClient as ClaudeSDKClient
    from orchestrator.run.entry import query as query
    from orchestrator.run.entry import spawn_claude_code_process as spawn_claude_code_process
    from orchestrator.run.sandbox import ExecResult as ExecResult
    from orchestrator.run.sandbox import Sandbox as Sandbox
    from orchestrator.run.verification import Verification as Verification
    from orchestrator.workspace.changes import Changes as Changes

# Loaded on first use: the SDK takes a second to import, and the command must not wait for it.
_MODULES = {
    "Changes": "workspace.changes",
    "ClaudeSDKClient": "run.entry",
    "ConfigError": "errors",
    "ExecResult": "run.sandbox",
    "Isolation": "backends.base",
    "LimitError": "errors",
    "OrchestratorError": "errors",
    "Principal": "principal",
    "ReplayError": "errors",
    "Sandbox": "run.sandbox",
    "SandboxConfig": "config",
    "SandboxError": "errors",
    "SandboxPool": "fleet.pool",
    "SandboxWarning": "agent.options.variables",
    "Status": "errors",
    "TaskResult": "fleet.results",
    "Verification": "run.verification",
    "query": "run.entry",
    "run_batch": "fleet.batch",
    "spawn_claude_code_process": "run.entry",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
