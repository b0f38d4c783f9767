"""The whole configuration."""

from os import PathLike
from typing import Any, Literal, Self

from pydantic import ValidationError, model_validator

from orchestrator.config import sources
from orchestrator.config.base import Section
from orchestrator.config.bubblewrap import BubblewrapSettings
from orchestrator.config.budget import Budget
from orchestrator.config.environment import Environment
from orchestrator.config.forges import ForgeSettings
from orchestrator.config.gateway import GatewaySettings
from orchestrator.config.host_servers import HostServer
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.config.limits import Limits
from orchestrator.config.network import Network
from orchestrator.config.policy import PolicySettings
from orchestrator.config.recording import RecordingSettings
from orchestrator.config.records import RecordsSettings
from orchestrator.config.task import TaskSettings
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import ConfigError


class SandboxConfig(Section):
    """How sandboxes are made and what they may do.

    The constructor uses its arguments and nothing else; sections may be given as dictionaries.
    `load` also reads the user's configuration file and `ORCHESTRATOR_*` variables.
    """

    version: Literal[1] = 1
    """The version of this file format."""
    backend: Literal["docker", "kubernetes", "bubblewrap"] = "docker"
    """Where sandboxes run. "docker" is also for Podman, and "bubblewrap" needs no engine."""
    runtime: str | None = None
    """A runtime that the engine knows, such as "runsc" for gVisor. Unset: the engine's default."""
    image: str | None = None
    """An image made by `orchestrator image build`. Unset: the default one, built on first use."""
    seccomp: str = "default"
    """A shipped profile ("default" or "debug"), or the absolute path of your own."""
    trust_project_settings: bool = False
    """Let the workspace's own hooks, permission rules, variables and .mcp.json take effect."""
    user_settings: bool = False
    """Give the agent your own CLAUDE.md, rules, skills, agents and commands, from ~/.claude."""
    forges: tuple[ForgeSettings, ...] = ()
    """Your own instances of GitHub and GitLab, for `push --pr`."""
    host_servers: tuple[HostServer, ...] = ()
    """Stdio MCP servers that run on the host, with their tokens, behind the gate."""
    environment: Environment = Environment()
    task: TaskSettings = TaskSettings()
    limits: Limits = Limits()
    workspace: WorkspaceSettings = WorkspaceSettings()
    network: Network = Network()
    gateway: GatewaySettings = GatewaySettings()
    recording: RecordingSettings = RecordingSettings()
    budget: Budget = Budget()
    policy: PolicySettings = PolicySettings()
    records: RecordsSettings = RecordsSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    bubblewrap: BubblewrapSettings = BubblewrapSettings()

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        ports = [each.port for each in self.environment.services]
        ports += [each.port for each in self.network.forwards]
        if twice := [port for port in ports if ports.count(port) > 1]:
            raise ValueError(f"port {twice[0]} is that of two services or forwards")
        return self

    @model_validator(mode="after")
    def _servers_differ(self) -> Self:
        names = [each.name for each in self.host_servers]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two host_servers are named {twice[0]}")
        return self

    @classmethod
    def load(cls, path: str | PathLike[str] | None = None, **overrides: Any) -> Self:
        """Merge, strongest first: `overrides`, variables, the file at `path`, the user's file."""
        return sources.load(cls, path, overrides)

    def changed(self, **settings: Any) -> Self:
        """A copy with these settings on top. A section given as a dictionary is merged in."""
        values = {name: getattr(self, name) for name in self.model_fields_set}
        for key, value in settings.items():
            if isinstance(section := values.get(key), Section) and isinstance(value, dict):
                value = {name: getattr(section, name) for name in section.model_fields_set} | value
            values[key] = value
        try:
            return self.model_validate(values)
        except ValidationError as error:
            raise ConfigError(f"settings: {sources.explain(error)}") from None
