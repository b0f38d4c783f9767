"""Translates the options that an SDK sends as requests, as `command` does for arguments.

The TypeScript SDK sends its MCP servers this way, and on demand its settings, rules and folders.
"""

from dataclasses import dataclass

from orchestrator.agent import mcp_servers, settings
from orchestrator.agent.messages import Json, table
from orchestrator.agent.paths import Paths
from orchestrator.errors import ConfigError
from orchestrator.layout import WORKSPACE


@dataclass(frozen=True)
class Requests:
    paths: Paths
    has_proxy: bool
    adds_workspace: bool
    """The workspace must be among the added folders, for its CLAUDE.md."""

    def translate(self, request: Json) -> Json:
        match request.get("subtype"):
            case "initialize":
                given = {key: value for key, value in request.items() if value is not None}
                return request | {key: self._option(key, value) for key, value in given.items()}
            case "apply_flag_settings":
                return request | {"settings": settings.translate(request["settings"], self.paths)}
            case "mcp_set_servers":
                return request | {"servers": self._servers(request["servers"])}
            case "claim_session":
                raise ConfigError(
                    "prewarm() is not supported in a sandbox, which takes its workspace when it "
                    "starts. Use startup()."
                )
        return request

    def _option(self, key: str, value: object) -> object:
        match key, value:
            case "mcpServers", dict(servers):
                return self._servers(servers)
            case "agents", dict(agents):
                return {name: self._agent(table(agent)) for name, agent in agents.items()}
            case "settings", dict(given):
                return settings.DEFAULTS | settings.translate(given, self.paths)
            case "managedSettings", dict(given):
                return settings.translate(given, self.paths)
            case "disallowedTools", list(rules):
                return [self.paths.in_rules(rule) for rule in rules]
            case "additionalDirectories", list(folders):
                inside = [self.paths.bring(folder, key) for folder in folders]
                return [*inside, WORKSPACE] if self.adds_workspace else inside
            case "plugins", list(plugins):
                return [each | {"path": self.paths.bring(each["path"], key)} for each in plugins]
        return value

    def _agent(self, agent: Json) -> Json:
        """A subagent's server is the name of one of the session's, or is defined in place."""
        if not (servers := agent.get("mcpServers")):
            return agent
        inside = [self._servers(each) if isinstance(each, dict) else each for each in servers]
        return agent | {"mcpServers": inside}

    def _servers(self, servers: Json) -> Json:
        return mcp_servers.translate(servers, self.paths, has_proxy=self.has_proxy)
