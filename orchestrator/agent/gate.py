"""The gate: every request from the container passes here before the program's code sees it.

It works on the protocol's messages, so it serves the Python SDK and the TypeScript SDK alike.
A request of a kind that it does not know is refused. A host tool runs only on what `checks` noted
in `approvals`, and what the program answers is redacted before it goes back in.
"""

from collections.abc import Callable
from typing import Any

from orchestrator.agent.checks import POLICY_HOOK, Ask, Checks
from orchestrator.agent.messages import Json, Refused, name, table
from orchestrator.guard.gate import hooks
from orchestrator.guard.gate.hooks import Hook
from orchestrator.guard.gate.permissions import EXIT_PLAN_MODE, READ_RESOURCE, HostCall, Permissions
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import Verdict
from orchestrator.policy.policy import Policy
from orchestrator.records.audit import AuditTrail

REDACTION_HOOK = Hook("orchestrator_redaction", "PostToolUse")
BRIEFING_HOOK = Hook("orchestrator_briefing", "UserPromptSubmit")

# MCP methods that run no tool and read no data: the handshake and the catalogues.
_HARMLESS = (
    "initialize",
    "server/discover",
    "ping",
    "notifications/initialized",
    "notifications/cancelled",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
)
_CALL_ID = "claudecode/toolUseId"


class Gate:
    def __init__(
        self,
        permissions: Permissions,
        policy: Policy,
        redactor: Redactor,
        trail: AuditTrail,
        translate: Callable[[Json], Json],
        briefing: str = "",
    ) -> None:
        """`translate` makes the options in a request of the program's fit for the container.

        The agent is told `briefing` along with its first prompt.
        """
        self._briefing = briefing
        self.permissions = permissions
        self._translate = translate
        self._policy, self._redactor = policy, redactor
        self._checks = Checks(permissions, policy, trail)
        self._approvals = self._checks.approvals
        self._hooks = {POLICY_HOOK.id: POLICY_HOOK}
        self._read_only: set[tuple[str, str]] = set()
        self._dialog_kinds: list[str] = []
        self._started = False

    def from_program(self, request: Json) -> Json:
        """Note one of the program's requests, and return it as it goes in. Raises ConfigError."""
        request = self._translate(request)
        if request.get("subtype") == "initialize":
            return self.initialize(request)
        if request.get("subtype") == "mcp_message":  # a host server's log line, or its question
            return {**request, "message": self._redactor.redact(request.get("message"))}
        self.permissions.follow(request)
        return request

    def initialize(self, request: Json) -> Json:
        """Note the program's hooks, add ours, and make a failure block unless it opted out."""
        if not self._started:  # the binary too reads options from the first one only
            self._started = True
            self.permissions.start(request)
            self._dialog_kinds = request.get("supportedDialogKinds") or []
        if manifests := table(request.get("sdkMcpServerManifests")):  # handshakes, done ahead
            for server, manifest in manifests.items():
                self._note_tools(server, table(manifest).get("toolsListResult"))
            request = {**request, "sdkMcpServerManifests": self._redactor.redact(manifests)}
        config = {event: list(entries) for event, entries in table(request.get("hooks")).items()}
        needed = {REDACTION_HOOK: self._redactor.active, BRIEFING_HOOK: self._briefing}
        for hook in [POLICY_HOOK, *filter(needed.get, needed)]:
            config.setdefault(hook.event, []).append({"hookCallbackIds": [hook.id]})
        config["PreToolUse"] = [{"onFailure": "block", **entry} for entry in config["PreToolUse"]]
        self._hooks = hooks.registered(config)
        return {**request, "hooks": config}

    async def answer(self, request: Json, ask: Ask) -> Json:
        """The answer to one request from the container. Raises Refused."""
        try:
            match request.get("subtype"):
                case "mcp_message":
                    return table(self._redactor.redact(await self._mcp_message(request, ask)))
                case "hook_callback":
                    return table(self._redact_advice(await self._hook(request, ask)))
                case "can_use_tool":
                    self._guard_plan_mode(request, request.get("tool_name"))
                    return table(self._redact_advice(await self._checks.can_use_tool(request, ask)))
                case "elicitation":  # a question for the user, from an MCP server inside
                    return table(self._redactor.redact(await ask(request)))
                case "request_user_dialog" if request.get("dialog_kind") in self._dialog_kinds:
                    return table(self._redactor.redact(await ask(request)))
            raise Refused("The sandbox does not pass this kind of request to the host.")
        except Refused as error:
            raise Refused(self._redactor.redact(str(error))) from None

    async def _hook(self, request: Json, ask: Ask) -> Json:
        hook = self._hooks.get(name(request.get("callback_id")) or "")
        event = table(request.get("input"))
        # Shown another event, a hook would have no opinion, and that would pass for consent.
        if hook is None or event.get("hook_event_name") != hook.event:
            raise Refused("No such hook is registered for this event.")
        if hook.id == POLICY_HOOK.id:
            return await self._checks.policy_hook(request)
        if hook.id == REDACTION_HOOK.id:
            output = event.get("tool_response")
            clean = {
                "hookEventName": hook.event,
                "updatedToolOutput": self._redactor.redact(output),
            }
            return {} if clean["updatedToolOutput"] == output else {"hookSpecificOutput": clean}
        if hook.id == BRIEFING_HOOK.id:
            text, self._briefing = self._briefing, ""
            told = {"hookEventName": hook.event, "additionalContext": text}
            return {"hookSpecificOutput": told} if text else {}
        if hook.event == "PreToolUse":
            return await self._checks.pre_tool_use_hook(hook, request, ask)
        if hook.event == "PermissionRequest":
            self._guard_plan_mode(request, event.get("tool_name"))
            return await self._checks.permission_hook(hook, request, ask)
        return await ask(request)

    def _guard_plan_mode(self, question: Json, tool: object) -> None:
        """A yes to ExitPlanMode changes the host's own mode, so the hooks and rules go first."""
        if tool != EXIT_PLAN_MODE:
            return
        call_id = name(question.get("tool_use_id")) or ""
        if self.permissions.mentions("deny", EXIT_PLAN_MODE):
            raise Refused("The host refused this call: a deny rule covers it.")
        if objection := self._approvals.hooks_object(call_id, EXIT_PLAN_MODE, self._guards):
            raise Refused(f"The host refused this call: {objection}.")

    async def _mcp_message(self, request: Json, ask: Ask) -> Json:
        server, message = name(request.get("server_name")), table(request.get("message"))
        if server is None or not message:
            raise Refused("The request does not hold an MCP message.")
        method, params = message.get("method"), table(message.get("params"))
        if method == "tools/call":
            verdict = await self._judge_tool(server, params, ask)
            checked = ["name", "arguments"]
        elif method == "resources/read":
            verdict = self._judge_resource(server, params)
            checked = ["uri"]
        elif method in _HARMLESS or "method" not in message:  # or it answers the server
            answer = await ask(request)
            if method == "tools/list":
                self._note_tools(server, table(answer.get("mcp_response")).get("result"))
            return answer
        else:
            verdict = Verdict("deny", "no hook or rule could check this MCP method", "gate")
        if verdict.decision == "allow":
            # Nothing that the checks were not shown, but for the id and the progress token.
            known = {key: params[key] for key in (*checked, "_meta") if key in params}
            return await ask({**request, "message": {**message, "params": known}})
        error = {"code": -32000, "message": f"The host refused this call: {verdict.reason}."}
        return {"mcp_response": {"jsonrpc": "2.0", "id": message.get("id"), "error": error}}

    async def _judge_tool(self, server: str, params: Json, ask: Ask) -> Verdict:
        tool, arguments = name(params.get("name")), params.get("arguments", {})
        if tool is None or not isinstance(arguments, dict):
            raise Refused("The request does not describe a tool call.")
        call = HostCall(server, tool, arguments)
        call_id = name(table(params.get("_meta")).get(_CALL_ID)) or ""
        verdict = self._verdict(call_id, call)
        if verdict.decision == "ask" and self.permissions.can_ask:
            # The binary was satisfied without asking, by auto mode or by settings inside.
            question = {"tool_name": call.name, "input": arguments, "tool_use_id": call_id}
            await self._checks.can_use_tool({"subtype": "can_use_tool", **question}, ask)
            verdict = self._verdict(call_id, call)
        if verdict.decision == "ask":
            verdict = Verdict("deny", f"{verdict.reason}, and there is nobody to ask", verdict.by)
        return self._conclude(ToolCall(call.name, arguments, call_id), verdict)

    def _verdict(self, call_id: str, call: HostCall) -> Verdict:
        if objection := self._approvals.objection(call_id, call.name, call.arguments, self._guards):
            return Verdict("deny", objection, "gate")
        read_only = (call.server, call.tool) in self._read_only
        return self._approvals.permission(call_id, call, self.permissions, read_only=read_only)

    def _judge_resource(self, server: str, params: Json) -> Verdict:
        """Reading a resource is a built-in tool that needs no permission, but must pass hooks."""
        input = {"server": server, "uri": params.get("uri")}
        call_id = self._approvals.first_open(READ_RESOURCE, input) or ""
        objection = self._approvals.objection(call_id, READ_RESOURCE, input, self._guards)
        objection = objection or self._approvals.unasked(call_id, READ_RESOURCE, self.permissions)
        verdict = Verdict("deny" if objection else "allow", objection or "its hooks passed", "gate")
        return self._conclude(ToolCall(READ_RESOURCE, input, call_id), verdict)

    def _conclude(self, call: ToolCall, verdict: Verdict) -> Verdict:
        """No await lies between a verdict and this, so two requests cannot share an approval."""
        if verdict.decision == "allow":
            self._approvals.spend(call.tool_use_id or "")
        self._checks.record(call, verdict, host_tool=True)
        return verdict

    @property
    def _guards(self) -> list[Hook]:
        return [hook for hook in self._hooks.values() if hook.event == "PreToolUse"]

    def _note_tools(self, server: str, listing: object) -> None:
        arguments = {}
        for tool in table(listing).get("tools", ()):
            named = table(table(tool.get("inputSchema")).get("properties"))
            arguments[HostCall(server, tool["name"], {}).name] = named
            if table(tool.get("annotations")).get("readOnlyHint") is True:
                self._read_only.add((server, tool["name"]))
        self._policy.note_tools(arguments)

    def _redact_advice(self, value: Any) -> Any:
        """Redact all but `updatedInput`: mostly the agent's own words, and what was approved."""
        if not isinstance(value, dict):
            return self._redactor.redact(value)
        return {k: v if k == "updatedInput" else self._redact_advice(v) for k, v in value.items()}
