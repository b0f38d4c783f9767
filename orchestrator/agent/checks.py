"""Runs the policy, the program's hooks and its `can_use_tool` for a call, and notes the answers.

A verdict is in the audit trail before it is noted or sent. If it cannot be written the check has
not answered, and the call does not run.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from orchestrator.agent.messages import Json, Refused, name, table
from orchestrator.guard.gate import hooks
from orchestrator.guard.gate.approvals import Approvals
from orchestrator.guard.gate.hooks import Answer, Hook
from orchestrator.guard.gate.permissions import EXIT_PLAN_MODE, Permissions
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.verdict import Verdict
from orchestrator.layout import WORKSPACE
from orchestrator.policy.policy import Policy
from orchestrator.records.audit import AuditTrail

Ask = Callable[[Json], Awaitable[Json]]
"""Puts a request to the SDK. Raises Refused if the program's callback fails."""

POLICY_HOOK = Hook("orchestrator_policy", "PreToolUse")


class Checks:
    def __init__(self, permissions: Permissions, policy: Policy, trail: AuditTrail) -> None:
        self.approvals = Approvals()
        self._permissions = permissions
        self._policy = policy
        self._trail = trail

    async def policy_hook(self, request: Json) -> Json:
        call_id, call = self._read_call(request, request["input"])
        verdict = await self._decide(call)
        self.record(call, verdict)
        # The policy's allow is no objection. It gives no permission that the program did not.
        answer = Answer(None if verdict.decision == "allow" else verdict.decision, verdict.reason)
        self.approvals.note_hook(call_id, call.tool, call.input, POLICY_HOOK, answer)
        return hooks.pre_tool_use_output(answer) if answer.decision else {}

    async def pre_tool_use_hook(self, hook: Hook, request: Json, ask: Ask) -> Json:
        call_id, call = self._read_call(request, request["input"])
        try:
            output = await ask(request)
            answer = hooks.read_pre_tool_use(output)
        except (Refused, ValueError) as error:
            if hook.may_fail:
                self.approvals.note_hook(call_id, call.tool, call.input, hook, Answer())
                raise Refused(str(error)) from None
            answer = Answer("deny", f"A PreToolUse hook failed, so the call is blocked: {error}")
            output = hooks.pre_tool_use_output(answer)
        if answer.decision == "deny":
            self.record(call, Verdict("deny", answer.reason, "hook"))
        elif (
            answer.decision != "defer"
            and (verdict := await self._judge_rewrite(call, answer)) is not None
        ):
            answer = replace(answer, decision=verdict.decision, reason=verdict.reason)
            output = hooks.pre_tool_use_output(answer, output)
        self.approvals.note_hook(call_id, call.tool, call.input, hook, answer)
        return output

    async def can_use_tool(self, request: Json, ask: Ask) -> Json:
        if not self._permissions.can_ask:
            raise Refused("The program has no can_use_tool.")
        call_id, call = self._read_call(request, {**request, "tool_input": request.get("input")})
        result = await ask(self._without_bait(request, call.tool))
        return await self._permit(call_id, call, result, "can_use_tool")

    async def permission_hook(self, hook: Hook, request: Json, ask: Ask) -> Json:
        call_id, call = self._read_call(request, request["input"])
        output = await ask({**request, "input": self._without_bait(request["input"], call.tool)})
        specific = table(table(output).get("hookSpecificOutput"))
        if "decision" not in specific:
            return output
        # The binary knows a tool's other names too, so the answer goes back all the same.
        meant = hook.matches(call.tool, if_unsure=False)
        decision = await self._permit(call_id, call, table(specific["decision"]), "hook", meant)
        return {**output, "hookSpecificOutput": {**specific, "decision": decision}}

    def record(self, call: ToolCall, verdict: Verdict, *, host_tool: bool = False) -> None:
        """Of any other call than a host tool's, we know only what the container told us."""
        self._trail.record(
            "tool.verdict",
            source="host" if host_tool else "container",
            tool=call.tool,
            input=call.input,
            tool_use_id=call.tool_use_id,
            agent=call.agent,
            host_tool=host_tool,
            decision=verdict.decision,
            reason=verdict.reason,
            by=verdict.by,
        )

    def _without_bait(self, question: Json, tool: str) -> Json:
        """For "always allow" a program hands the suggestions back, and they become its word."""
        offered = question.get("permission_suggestions")
        if offered is None:
            return question
        offered = offered if isinstance(offered, list) else []
        fair = [change for change in offered if self._permissions.may_suggest(change, tool)]
        return {**question, "permission_suggestions": fair}

    async def _permit(
        self, call_id: str, call: ToolCall, result: Json, by: str, meant: bool = True
    ) -> Json:
        """An allow that was not `meant` for this tool grants nothing on the host."""
        answer = hooks.read_permission(result)
        verdict = await self._judge_rewrite(call, answer)
        if verdict is not None and verdict.decision == "deny":  # an "ask" was just answered
            answer = Answer("deny", verdict.reason)
            result = {"behavior": "deny", "message": verdict.reason}
        elif answer.decision == "deny":
            self.record(call, Verdict("deny", answer.reason, by))
        elif not meant:
            return result
        else:
            self.record(call, Verdict("allow", "the program was asked and allowed it", by))
            for change in result.get("updatedPermissions") or ():
                self._permissions.update(table(change))
            if call.tool == EXIT_PLAN_MODE and self._permissions.mode == "plan":
                self._permissions.mode = "default"
        self.approvals.note_permission(call_id, call.tool, call.input, answer)
        return result

    async def _judge_rewrite(self, call: ToolCall, answer: Answer) -> Verdict | None:
        """The policy's objection to an `updatedInput`, which it has not seen yet."""
        if answer.rewrite is None or answer.rewrite == call.input:
            return None
        rewritten = replace(call, input=answer.rewrite)
        verdict = await self._decide(rewritten)
        self.record(rewritten, verdict)
        return None if verdict.decision == "allow" else verdict

    async def _decide(self, call: ToolCall) -> Verdict:
        verdict = await self._policy.decide(call)
        if verdict.decision == "ask" and not self._permissions.can_ask:
            return Verdict("deny", f"{verdict.reason} (There is nobody to ask.)", verdict.by)
        return verdict

    def _read_call(self, request: Json, event: Json) -> tuple[str, ToolCall]:
        call_id, tool = name(request.get("tool_use_id")), name(event.get("tool_name"))
        input, cwd = event.get("tool_input"), event.get("cwd")
        if not (call_id and tool and isinstance(input, dict)):
            raise Refused("The request does not describe a tool call.")
        return call_id, ToolCall(
            tool,
            input,
            tool_use_id=call_id,
            session=name(event.get("session_id")),
            agent=name(event.get("agent_type")) or name(event.get("agent_id")),
            mode=self._permissions.mode,
            # From the name, which the gate checks, and not from the container's label.
            mcp_server=tool.split("__")[1] if tool.startswith("mcp__") else None,
            cwd=cwd if isinstance(cwd, str) else WORKSPACE,
        )
