"""Turns the command line that an SDK made for the host into one for the container.

Both SDKs end in the same arguments, so this is the one place where paths are moved inside, the
workspace's own settings are switched off, and the gate learns the mode and rules.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.agent import mcp_servers, settings, variables
from orchestrator.agent.messages import Json, table
from orchestrator.agent.paths import Paths
from orchestrator.agent.requests import Requests
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.guard.gate.permissions import Permissions, parse_rules
from orchestrator.layout import CLAUDE, HOME, WORKSPACE

_PATH_FLAGS = {"--add-dir": "add_dirs", "--plugin-dir": "plugins", "--plugin-dir-no-mcp": "plugins"}
_TEXT_FILE_FLAGS = ("--system-prompt-file", "--append-system-prompt-file")
_RULE_FLAGS = {
    "--allowedTools": "allow",
    "--allowed-tools": "allow",
    "--disallowedTools": "deny",
    "--disallowed-tools": "deny",
}
# Their value is free text, so a value that starts with a dash is still a value.
_TEXT_FLAGS = ("--system-prompt", "--append-system-prompt")
_REFUSED = {
    "--sdk-url": "the control channel must be the pipe, where the gate is",
    "--debug-file": "it would be written inside and lost; use the stderr callback",
    "--project-config-root": "the workspace is the only project inside; use `settings`",
    "--from-pr": "the sandbox resumes by session id only",
}
_FIXED_VARIABLES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # telemetry and updates have no way out
    "CLAUDE_CODE_SDK_READS_SESSION_STATE": "1",  # tells us when the gate is no longer needed
}


@dataclass
class Command:
    argv: list[str] = field(default_factory=lambda: [CLAUDE])
    environment: dict[str, str] = field(default_factory=dict)
    copies: dict[Path, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    """Written inside before it starts."""
    permissions: Permissions = field(default_factory=Permissions)
    resume: str | None = None
    continues: bool = False
    mirrors: bool = False
    """The SDK wants the transcript too, for a session store."""
    skips_project_settings: bool = False
    """The stock SDK would have loaded them."""
    translate_request: Callable[[Json], Json] = field(default=dict, compare=False)

    @property
    def may_start_early(self) -> bool:
        """Whether it can start before the workspace is in: nothing that it reads first is there."""
        names_workspace = sum(WORKSPACE in argument for argument in self.argv) > 1
        resumes = self.resume is not None or self.continues
        return "--setting-sources=" in self.argv and not (names_workspace or resumes)


def translate(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    workspace: Path | None,
    config: SandboxConfig,
) -> Command:
    flags = list(_flags(arguments))
    last = {flag: values[-1] if values else "" for flag, values in flags}
    paths = Paths(workspace)
    command = Command(copies=paths.copies, resume=last.get("--resume"))
    command.continues, command.mirrors = "--continue" in last, "--session-mirror" in last
    # Folders first: rules and servers may name paths in them.
    for flag, values in sorted(flags, key=lambda item: item[0] not in _PATH_FLAGS):
        command.argv += _translate_flag(command, flag, values, paths, config)

    # The binary refuses an argument for an option that is to come in `initialize`.
    to_come = last.get("--initialize-fields", "").split(",")
    given = settings.from_argument(last.get("--settings", "{}"), paths)
    if "settings" not in to_come:
        command.argv += ["--settings", json.dumps(settings.DEFAULTS | given)]
    command.argv.append("--session-mirror")
    _start_permissions(command.permissions, last, given)

    command.environment = variables.for_container(environment) | _FIXED_VARIABLES
    adds_workspace = "--setting-sources" not in last and not config.trust_project_settings
    command.skips_project_settings = adds_workspace
    if adds_workspace:
        # No settings from the workspace, but as an added folder it still gives its CLAUDE.md.
        command.argv.append("--setting-sources=")
        if "additionalDirectories" not in to_come:
            command.argv.append(f"--add-dir={WORKSPACE}")
        command.environment["CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD"] = "1"
    paths.too_late_to_copy = True
    requests = Requests(paths, config.network.mode == "proxy", adds_workspace)
    command.translate_request = requests.translate
    return command


def _start_permissions(permissions: Permissions, last: dict[str, str], given: Json) -> None:
    prompts = last.get("--permission-prompts") != "none"
    permissions.can_ask = prompts and last.get("--permission-prompt-tool") == "stdio"
    bypass = "--dangerously-skip-permissions" in last
    if mode := "bypassPermissions" if bypass else last.get("--permission-mode"):
        permissions.mode, permissions.mode_is_given = mode, True
    permissions.add_settings(given)


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with the values behind it."""
    flag, values = "", list[str]()
    for argument in arguments:
        if argument.startswith("-") and (values or flag not in _TEXT_FLAGS):
            if flag:
                yield flag, values
            flag, equals, value = argument.partition("=")
            values = [value] if equals else []
        elif flag:
            values.append(argument)
        else:
            raise ConfigError(f"The argument {argument!r} follows no flag. Pass the SDK's own.")
    if flag:
        yield flag, values


def _translate_flag(
    command: Command, flag: str, values: list[str], paths: Paths, config: SandboxConfig
) -> list[str]:
    if flag in _REFUSED:
        raise ConfigError(f"{flag} is not supported in a sandbox: {_REFUSED[flag]}.")
    if flag in ("--settings", "--resume", "--continue", "--session-mirror"):
        return []  # added later
    if flag in _PATH_FLAGS:
        return [f"{flag}={paths.bring(value, _PATH_FLAGS[flag])}" for value in values]
    if flag in _TEXT_FILE_FLAGS and values:
        inside = f"{HOME}/inputs/{flag.lstrip('-')}"
        command.files[inside] = paths.read(values[0], "system_prompt").encode()
        values = [inside]
    elif flag in _RULE_FLAGS:
        values = [paths.in_rules(",".join(values))]
        command.permissions.rules[_RULE_FLAGS[flag]] += parse_rules(values[0])
    elif flag == "--tools":
        command.permissions.limit_built_in_tools([r.tool for r in parse_rules(",".join(values))])
    elif flag == "--managed-settings" and values:
        managed = settings.from_argument(values[0], paths)
        command.permissions.add_settings(managed)
        values = [json.dumps(managed)]
    elif flag == "--mcp-config":
        servers: Json = {}
        for value in values:
            servers |= table(settings.json_or_file(value, "mcp_servers", paths).get("mcpServers"))
        inside_servers = mcp_servers.translate(
            servers, paths, has_proxy=config.network.mode == "proxy"
        )
        values = [json.dumps({"mcpServers": inside_servers})]
    joined = len(values) == 1 and (not values[0] or values[0].startswith("-"))
    return [f"{flag}={values[0]}"] if joined else [flag, *values]
