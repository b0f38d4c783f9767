"""The permission mode and rules, as they bear on host tools.

The binary keeps its own copy, which a taken-over container can ignore. This one is built only
from what the host said: arguments, settings, and later changes of mode or rules.
Only `Permissions` changes either.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from orchestrator.guard.gate.protocol import Json, table

BEHAVIOURS = ("allow", "ask", "deny")
EXIT_PLAN_MODE = "ExitPlanMode"
READ_RESOURCE = "ReadMcpResourceTool"
# A rule is a name with an optional specifier. Commas and spaces separate rules, except in there.
_RULE = re.compile(r"([^\s,(]+)(?:\(((?:\\.|[^\\)])*)\)?)?")
_ONE_MCP_TOOL = re.compile(r"mcp__[\w-]+__[\w-]+")  # not a whole server, and not a pattern


@dataclass(frozen=True)
class HostCall:
    """A call to a tool of an in-process MCP server."""

    server: str
    tool: str
    arguments: Json

    @property
    def name(self) -> str:
        """What the model, hooks and rules call it."""
        return f"{self.server_name}__{_plain(self.tool)}"

    @property
    def server_name(self) -> str:
        return f"mcp__{_plain(self.server)}"


@dataclass(frozen=True)
class PermissionRule:
    tool: str
    specifier: str = ""

    def __str__(self) -> str:
        return f"{self.tool}({self.specifier})" if self.specifier else self.tool

    def allows(self, call: HostCall) -> bool:
        """An allow rule must name the server, and can say nothing about arguments."""
        names_server = f"{self.tool}__".startswith(f"{call.server_name}__")
        return names_server and self._names(call) and self.specifier in ("", "*")

    def restricts(self, call: HostCall) -> bool:
        """A deny or ask rule may add `(argument:pattern)`. Any other specifier covers all calls."""
        if not self._names(call):
            return False
        argument, colon, pattern = (part.strip() for part in self.specifier.partition(":"))
        if not colon:
            return True
        if argument not in call.arguments:
            return False
        value = call.arguments[argument]
        if isinstance(value, dict | list):
            return True
        return _glob((value if isinstance(value, str) else json.dumps(value)).strip(), pattern)

    def _names(self, call: HostCall) -> bool:
        return self.tool == call.server_name or _glob(call.name, self.tool)


def parse_rules(text: str) -> list[PermissionRule]:
    found = _RULE.findall(text)
    return [PermissionRule(tool, re.sub(r"\\(.)", r"\1", inside)) for tool, inside in found]


class Permissions:
    def __init__(self, mode: str | None = None, *, can_ask: bool = False) -> None:
        self.can_ask = can_ask
        """Whether the program has a `can_use_tool`."""
        self.rules: dict[str, list[PermissionRule]] = {each: [] for each in BEHAVIOURS}
        self.disabled_servers: set[str] = set()
        self.read_only: set[tuple[str, str]] = set()
        self._mode = mode or "default"
        self._mode_is_given = bool(mode)  # a flag goes before the settings' `defaultMode`
        self._bypass_request: str | None = None
        self._never_bypassed: set[str] = set()
        self._declared: dict[str, list[tuple[str, PermissionRule]]] = {}  # by server
        self._applied: list[PermissionRule] = []  # allow rules that later settings replace

    @property
    def mode(self) -> str:
        return self._mode

    def allowing(self, call: HostCall) -> PermissionRule | None:
        return next((rule for rule in self.rules["allow"] if rule.allows(call)), None)

    def restricting(self, behaviour: str, call: HostCall) -> PermissionRule | None:
        declared = [rule for b, rule in self._declared.get(call.server, ()) if b == behaviour]
        rules = (*self.rules[behaviour], *declared)
        return next((rule for rule in rules if rule.restricts(call)), None)

    def bypasses(self, call: HostCall) -> bool:
        return self.mode == "bypassPermissions" and call.server not in self._never_bypassed

    def mentions(self, behaviour: str, tool: str) -> bool:
        return any(_glob(tool, rule.tool) for rule in self.rules[behaviour])

    def add_rules(self, behaviour: str, texts: Iterable[str]) -> None:
        self.rules[behaviour] += parse_rules(",".join(texts))

    def add_settings(self, settings: Json) -> None:
        """The settings that the agent starts with."""
        for behaviour in BEHAVIOURS:
            self.rules[behaviour] += _rules_in(settings, behaviour)
        if not self._mode_is_given:
            self._mode = table(settings.get("permissions")).get("defaultMode", self._mode)

    def limit_built_in_tools(self, names: set[str]) -> None:
        """Of the built-in tools, only these two bear on the host."""
        for tool in (READ_RESOURCE, EXIT_PLAN_MODE):
            if not {"default", tool, tool.removesuffix("Tool")} & names:
                self.rules["deny"].append(PermissionRule(tool))

    def start(self, initialize: Json) -> None:
        """The TypeScript SDK can send here what are otherwise arguments."""
        self.add_settings(table(initialize.get("settings")))
        self.add_settings(table(initialize.get("managedSettings")))
        self.add_rules("deny", initialize.get("disallowedTools") or ())
        self._declare(table(initialize.get("sdkMcpServerConfigs")))

    def follow(self, request_id: str, request: Json) -> None:
        """Follow a later request of the program's, if it changes what a host tool may do."""
        match request:
            case {"subtype": "set_permission_mode", "mode": "bypassPermissions"}:
                self._bypass_request = request_id  # the binary may refuse it, so wait for that
            case {"subtype": "set_permission_mode"}:
                self._mode, self._bypass_request = request["mode"], None
            case {"subtype": "apply_flag_settings", "settings": {"permissions": _} as settings}:
                for rule in self._applied:
                    if rule in self.rules["allow"]:
                        self.rules["allow"].remove(rule)
                self._applied = _rules_in(settings, "allow")
                for behaviour in BEHAVIOURS:
                    self.rules[behaviour] += _rules_in(settings, behaviour)
            case {"subtype": "mcp_set_servers", "servers": servers}:
                self._declare(servers)
            case {"subtype": "mcp_toggle", "serverName": server}:
                _include(self.disabled_servers, server, not request.get("enabled"))
            case {"subtype": "set_mcp_permission_mode_override", "serverName": server}:
                _include(self._never_bypassed, server, request.get("mode") is not None)

    def note_response(self, response: Json) -> None:
        """The agent's, to a request of the program's."""
        if self._bypass_request and response.get("request_id") == self._bypass_request:
            self._bypass_request = None
            if response.get("subtype") == "success":
                self._mode = "bypassPermissions"

    def note_approval(self, tool: str, changes: Iterable[object]) -> None:
        """The program has allowed a call, and given these `updatedPermissions` with it."""
        for change in map(table, changes):
            if change.get("type") == "setMode":
                self._mode = change["mode"]
            elif change.get("behavior") in BEHAVIOURS:
                self._change_rules(change)
        if tool == EXIT_PLAN_MODE and self._mode == "plan":
            self._mode = "default"

    def note_read_only(self, server: str, tool: str) -> None:
        self.read_only.add((server, tool))

    def may_suggest(self, change: object, tool: str) -> bool:
        """Whether a change, offered with a question about `tool`, opens no other host tool."""
        if not isinstance(change, dict) or not isinstance(change.get("rules", []), list):
            return False
        if change.get("type") == "setMode":
            leaves_strict_mode = self.mode in ("plan", "dontAsk") and tool != EXIT_PLAN_MODE
            return change.get("mode") in ("default", "acceptEdits") and not leaves_strict_mode
        names = [str(table(rule).get("toolName")) for rule in change.get("rules", [])]
        mcp_names = [name for name in names if name.startswith("mcp__")]
        return all(name == tool and _ONE_MCP_TOOL.fullmatch(name) for name in mcp_names)

    def _change_rules(self, change: Json) -> None:
        rules = self.rules[change["behavior"]]
        given = [
            PermissionRule(table(rule).get("toolName", ""), table(rule).get("ruleContent") or "")
            for rule in change.get("rules") or ()
        ]
        # The binary keeps rules by source and we do not, so a change may only leave us stricter.
        allow = change["behavior"] == "allow"
        if change.get("type") == "removeRules":
            rules[:] = [rule for rule in rules if not (allow and rule in given)]
        elif change.get("type") == "replaceRules" and allow:
            rules[:] = given
        else:
            rules += [rule for rule in given if rule not in rules]

    def _declare(self, servers: Json) -> None:
        """A server's own policy for its tools. It can only restrict, and an unknown one asks."""
        for server, config in servers.items():
            tools = table(config).get("tools")
            self._declared[server] = [
                (
                    "deny" if policy == "always_deny" else "ask",
                    PermissionRule(HostCall(server, str(tool.get("name")), {}).name),
                )
                for tool in map(table, tools if isinstance(tools, list) else ())
                if (policy := tool.get("permission_policy")) not in (None, "always_allow")
            ]


def _rules_in(settings: Json, behaviour: str) -> list[PermissionRule]:
    texts = table(settings.get("permissions")).get(behaviour) or ()
    return [rule for text in texts for rule in parse_rules(text)]


def _include(servers: set[str], server: str, included: bool) -> None:
    if included:
        servers.add(server)
    else:
        servers.discard(server)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _glob(text: str, pattern: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(text, re.sub(r"[?\[]", r"[\g<0>]", pattern))
