"""The script of each kind of request: whom to ask, in what order, and what to note.

A script is a generator. It yields what it needs, is sent the outcome, and returns the answer or
raises Denied. A verdict is in the audit trail before it is noted or acted on, a host tool runs only
on what was noted in `approvals`, and what the program answers is redacted before it goes back in.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orchestrator.guard import long_json
from orchestrator.guard.gate import hooks, protocol
from orchestrator.guard.gate.actions import AskPolicy, Digest, GateStep, NoteTools, RecordVerdict
from orchestrator.guard.gate.approvals import ASKED_AND_ALLOWED, Approvals, Digested, is_same
from orchestrator.guard.gate.hooks import BRIEFING_HOOK, POLICY_HOOK, REDACTION_HOOK, Hook, Opinion
from orchestrator.guard.gate.permissions import EXIT_PLAN_MODE, READ_RESOURCE, HostCall, Permissions
from orchestrator.guard.gate.protocol import CanUseTool, HookCallback, HookInput, Json, table, text
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import ALLOW, Denied, Verdict
from orchestrator.layout import WORKSPACE

T = TypeVar("T")


@dataclass
class AskProgram:
    body: Json


Script = Generator[GateStep | AskProgram, Any, T]


class Checks:
    def __init__(self, permissions: Permissions, redactor: Redactor, briefing: str) -> None:
        self._permissions, self._redactor, self._briefing = permissions, redactor, briefing
        self._approvals = Approvals(permissions)
        self._hooks = {POLICY_HOOK.id: POLICY_HOOK}
        self._dialog_kinds: list[str] | None = None

    def initialize(self, request: Json) -> tuple[Json, list[NoteTools]]:
        """Note the program's hooks, add ours, and make a failure block unless it opted out."""
        if self._dialog_kinds is None:  # the binary too reads options from the first one only
            self._dialog_kinds = request.get("supportedDialogKinds") or []
            self._permissions.start(request)
        manifests = table(request.get("sdkMcpServerManifests"))  # handshakes, done ahead
        notes = [self._listed(s, table(m).get("toolsListResult")) for s, m in manifests.items()]
        if manifests:
            request = {**request, "sdkMcpServerManifests": self._redactor.redact(manifests)}
        config = {event: list(entries) for event, entries in table(request.get("hooks")).items()}
        needed = {REDACTION_HOOK: self._redactor.active, BRIEFING_HOOK: self._briefing}
        for hook in [POLICY_HOOK, *filter(needed.get, needed)]:
            config.setdefault(hook.event, []).append({"hookCallbackIds": [hook.id]})
        config["PreToolUse"] = [{"onFailure": "block", **entry} for entry in config["PreToolUse"]]
        self._hooks = hooks.registered(config)
        return {**request, "hooks": config}, notes

    def answer(self, raw: Json) -> Script[Json]:
        kind = protocol.AGENT_REQUESTS.get(text(raw.get("subtype")))
        match request := kind and kind.read(raw):
            case HookCallback():
                return table(self._redact_advice((yield from self._hook(request, raw))))
            case CanUseTool():
                self._guard_plan_mode(request.tool_use_id, request)
                return table(self._redact_advice((yield from self._can_use_tool(request, raw))))
            case protocol.McpMessage():
                answer = yield from self._mcp_message(request.server_name, request.message, raw)
            case protocol.Elicitation():
                answer = yield from _ask(raw)
            case protocol.UserDialog() if request.dialog_kind in (self._dialog_kinds or ()):
                answer = yield from _ask(raw)
            case _:
                raise Denied("The sandbox does not pass this kind of request to the host.")
        return table(self._redactor.redact(answer))

    def _mcp_message(self, server: str, message: Json, raw: Json) -> Script[Json]:
        method, params = text(message.get("method")), table(message.get("params"))
        # With no method, it answers a question of the server's.
        match protocol.MCP_METHODS.get(method) if "method" in message else "pass":
            case "pass":
                answer = yield from _ask(raw)
                if method == "tools/list":
                    yield self._listed(server, table(answer.get("mcp_response")).get("result"))
                return answer
            case "tool":
                verdict, checked = (yield from self._tool(server, params)), ["name", "arguments"]
            case "resource":
                verdict, checked = (yield from self._resource(server, params)), ["uri"]
            case _:
                verdict = Verdict("deny", "no hook or rule could check this MCP method", "gate")
        if verdict.allowed:
            # Nothing that the checks were not shown, but for the id and the progress token.
            known = {key: params[key] for key in (*checked, "_meta") if key in params}
            return (yield from _ask({**raw, "message": {**message, "params": known}}))
        error = {"code": -32000, "message": f"The host refused this call: {verdict.reason}."}
        return {"mcp_response": {"jsonrpc": "2.0", "id": message.get("id"), "error": error}}

    def _tool(self, server: str, params: Json) -> Script[Verdict]:
        asked = protocol.ToolsCallParams.read(params)
        arguments = yield from _digested(asked.arguments)
        call, call_id = HostCall(server, asked.name, arguments), asked.call_id or ""
        verdict = self._approvals.spend_on_tool(call_id, call, self._hooks)
        if verdict.decision == "ask" and self._permissions.can_ask:
            # The binary was satisfied without asking, by auto mode or by settings inside.
            about = {"tool_name": call.name, "input": asked.arguments, "tool_use_id": call_id}
            yield from self._can_use_tool(
                CanUseTool.read(about), {"subtype": "can_use_tool", **about}
            )
            verdict = self._approvals.spend_on_tool(call_id, call, self._hooks)
        if verdict.decision == "ask":
            verdict = Verdict("deny", f"{verdict.reason}, and there is nobody to ask", verdict.by)
        yield RecordVerdict(ToolCall(call.name, call.arguments, call_id), verdict, host_tool=True)
        return verdict

    def _resource(self, server: str, params: Json) -> Script[Verdict]:
        input = yield from _digested({"server": server, "uri": params.get("uri")})
        call_id, verdict = self._approvals.spend_on_resource(input, self._hooks)
        yield RecordVerdict(ToolCall(READ_RESOURCE, input, call_id), verdict, host_tool=True)
        return verdict

    def _hook(self, request: HookCallback, raw: Json) -> Script[Json]:
        hook, event = self._hooks.get(request.callback_id), request.input
        # Shown another event, a hook would have no opinion, and that would pass for consent.
        if hook is None or event.hook_event_name != hook.event:
            raise Denied(request.if_malformed)
        if hook.id == POLICY_HOOK.id:
            call = yield from self._call(request.tool_use_id, event)
            verdict = yield from self._ask_policy(call)
            # The policy's allow is no objection. It gives no permission that the program did not.
            opinion = Opinion(None if verdict.allowed else verdict.decision, verdict.reason)
            self._approvals.note_hook(call, POLICY_HOOK, opinion)
            return opinion.as_output({}) if opinion.decision else {}
        if hook.id == REDACTION_HOOK.id:
            clean = self._redactor.redact(event.tool_response)
            return {} if clean == event.tool_response else hook.output(updatedToolOutput=clean)
        if hook.id == BRIEFING_HOOK.id:
            briefing, self._briefing = self._briefing, ""
            return hook.output(additionalContext=briefing) if briefing else {}
        if hook.event == "PreToolUse":
            call = yield from self._call(request.tool_use_id, event)
            return (yield from self._pre_tool_use(hook, call, raw))
        if hook.event == "PermissionRequest":
            self._guard_plan_mode(request.tool_use_id, event)
            call = yield from self._call(request.tool_use_id, event)
            return (yield from self._permission_request(hook, call, raw))
        return (yield from _ask(raw))

    def _pre_tool_use(self, hook: Hook, call: ToolCall, raw: Json) -> Script[Json]:
        try:
            output = yield from _ask(raw)
            opinion = hooks.read_pre_tool_use(output)
        except Denied as error:
            if hook.may_fail:
                self._approvals.note_hook(call, hook, Opinion())
                raise
            opinion = Opinion("deny", f"A PreToolUse hook failed, so the call is blocked: {error}")
            output = opinion.as_output({})
        if opinion.decision == "deny":
            yield RecordVerdict(call, Verdict("deny", opinion.reason, "hook"))
        elif opinion.decision != "defer":
            verdict = yield from self._judge_rewrite(call, opinion)
            if not verdict.allowed:
                opinion = replace(opinion, decision=verdict.decision, reason=verdict.reason)
                output = opinion.as_output(output)
        self._approvals.note_hook(call, hook, opinion)
        return output

    def _permission_request(self, hook: Hook, call: ToolCall, raw: Json) -> Script[Json]:
        output = yield from _ask({**raw, "input": self._without_bait(raw["input"], call.tool)})
        specific = table(output.get("hookSpecificOutput"))
        if "decision" not in specific:
            return output
        # The binary knows a tool's other names too, so the answer goes back all the same.
        meant = hook.matches(call.tool, if_unsure=False)
        decision = yield from self._permit(call, table(specific["decision"]), "hook", meant)
        return {**output, "hookSpecificOutput": {**specific, "decision": decision}}

    def _can_use_tool(self, request: CanUseTool, raw: Json) -> Script[Json]:
        if not self._permissions.can_ask:
            raise Denied("The program has no can_use_tool.")
        call = yield from self._call(request.tool_use_id, request)
        result = yield from _ask(self._without_bait(raw, call.tool))
        return (yield from self._permit(call, result, "can_use_tool", meant=True))

    def _permit(self, call: ToolCall, result: Json, by: str, meant: bool) -> Script[Json]:
        """An allow that was not `meant` for this tool grants nothing on the host."""
        opinion = hooks.read_permission(result)
        verdict = yield from self._judge_rewrite(call, opinion)
        if verdict.decision == "deny":  # an "ask" has just been answered
            opinion = Opinion("deny", verdict.reason)
            result = {"behavior": "deny", "message": verdict.reason}
        elif opinion.decision == "deny":
            yield RecordVerdict(call, Verdict("deny", opinion.reason, by))
        elif not meant:
            return result
        else:
            yield RecordVerdict(call, replace(ASKED_AND_ALLOWED, by=by))
            self._permissions.note_approval(call.tool, result.get("updatedPermissions") or [])
        self._approvals.note_permission(call, opinion)
        return result

    def _judge_rewrite(self, call: ToolCall, opinion: Opinion) -> Script[Verdict]:
        """The policy has not seen an `updatedInput` yet."""
        if opinion.rewrite is None or is_same(call.input, opinion.rewrite):
            return ALLOW
        return (yield from self._ask_policy(replace(call, input=opinion.rewrite)))

    def _ask_policy(self, call: ToolCall) -> Script[Verdict]:
        verdict: Verdict = yield AskPolicy(call)
        if verdict.decision == "ask" and not self._permissions.can_ask:
            verdict = Verdict("deny", f"{verdict.reason} (There is nobody to ask.)", verdict.by)
        yield RecordVerdict(call, verdict)
        return verdict

    def _guard_plan_mode(self, call_id: str | None, about: HookInput) -> None:
        """A yes to ExitPlanMode changes the host's own mode, so the hooks and rules go first."""
        if about.tool_name == EXIT_PLAN_MODE:
            verdict = self._approvals.may_exit_plan_mode(call_id or "", self._hooks)
            if not verdict.allowed:
                raise Denied(f"The host refused this call: {verdict.reason}.")

    def _without_bait(self, question: Json, tool: str) -> Json:
        """For "always allow" a program hands the suggestions back, and they become its word."""
        if (offered := question.get("permission_suggestions")) is None:
            return question
        offered = offered if isinstance(offered, list) else []
        fair = [change for change in offered if self._permissions.may_suggest(change, tool)]
        return {**question, "permission_suggestions": fair}

    def _call(self, call_id: str | None, about: HookInput) -> Script[ToolCall]:
        if not (call_id and (tool := about.tool_name) and about.tool_input is not None):
            raise Denied(about.if_malformed)
        return ToolCall(
            tool,
            (yield from _digested(about.tool_input)),
            tool_use_id=call_id,
            session=about.session_id,
            agent=about.agent_type or about.agent_id,
            mode=self._permissions.mode,
            # From the name, which the gate checks, and not from the container's label.
            mcp_server=tool.split("__")[1] if tool.startswith("mcp__") else None,
            cwd=WORKSPACE if about.cwd is None else about.cwd,
        )

    def _listed(self, server: str, listing: object) -> NoteTools:
        arguments = {}
        for tool in table(listing).get("tools", ()):
            named = table(table(tool.get("inputSchema")).get("properties"))
            arguments[HostCall(server, tool["name"], {}).name] = named
            if table(tool.get("annotations")).get("readOnlyHint") is True:
                self._permissions.note_read_only(server, tool["name"])
        return NoteTools(arguments)

    def _redact_advice(self, value: Any) -> Any:
        """Redact all but `updatedInput`: mostly the agent's own words, and what was approved."""
        if not isinstance(value, dict):
            return self._redactor.redact(value)
        return {k: v if k == "updatedInput" else self._redact_advice(v) for k, v in value.items()}


def _digested(input: Json) -> Script[Json]:
    return Digested(input, None if long_json.is_short(input) else (yield Digest(input)))


def _ask(body: Json) -> Script[Json]:
    response = yield AskProgram(body)
    if response.get("subtype") != "success":
        raise Denied(str(response.get("error")))
    if not isinstance(response.get("response"), dict):
        raise Denied("The callback did not answer with an object.")
    return table(response["response"])
