"""What the gate makes of a container's lies, without a container: each test plays both ends."""

import json

import pytest

from orchestrator import OrchestratorError, SandboxConfig
from orchestrator.guard import long_json
from orchestrator.guard.gate import actions as act
from orchestrator.guard.gate import flags
from orchestrator.guard.gate.machine import Gate
from orchestrator.guard.gate.protocol import response
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import ALLOW
from tests.proof.test_long_json_properties import finish
from tests.support.agents import LOOKUP, decision

SECRET = "hunter2-hunter2"
ASKS = "--permission-prompt-tool=stdio"
BYPASS = "--permission-mode=bypassPermissions"
ALLOWED = f"--allowedTools={LOOKUP}"
CONFIG = SandboxConfig(policy={"redact": {"values": [SECRET]}})


def request(request_id, subtype, **fields):
    body = {"subtype": subtype, **fields}
    return {"type": "control_request", "request_id": request_id, "request": body}


class Ends:
    """A gate between a forger and a program whose callbacks all give `answer(request)`."""

    def __init__(self, *arguments, answer=lambda _: {}, **initialize):
        permissions = flags.permissions(flags.read(arguments), {})
        self.gate = Gate(permissions, Redactor(CONFIG.policy), CONFIG.limits)
        self.asked = []
        self._answer = answer
        self.initialize = self.program("initialize", **initialize)

    def program(self, subtype, **fields):
        return self.gate.from_program(request("p", subtype, **fields))[-1].message

    def forge(self, subtype, **fields):
        [action] = self.gate.from_agent(request("c", subtype, **fields), 1)
        while not isinstance(action, act.SendReply):
            if isinstance(action, act.ToProgram):
                self.asked.append(action.message["request"])
                answer = response(action.message["request_id"], self._answer(self.asked[-1]))
                [action] = self.gate.from_program(answer)
            elif isinstance(action, act.Digest):
                [action] = self.gate.done(action, finish(long_json.digest(action.input)))
            else:
                [action] = self.gate.done(action, ALLOW)
        self.gate.done(action)
        return action.message

    def hook(self, callback, event="PreToolUse", tool=LOOKUP, call="1", **more):
        event = {"hook_event_name": event, "tool_name": tool, "tool_input": {"id": "1"}, **more}
        self.forge("hook_callback", callback_id=callback, tool_use_id=call, input=event)

    def runs(self, invoice="1", call="1"):
        """Whether a call that the policy has seen reaches the host tool."""
        meta = {"claudecode/toolUseId": call}
        params = {"name": "lookup", "arguments": {"id": invoice}, "_meta": meta}
        message = {"id": 1, "method": "tools/call", "params": params}
        self.asked.clear()
        self.forge("mcp_message", server_name="billing", message=message)
        return any(request["subtype"] == "mcp_message" for request in self.asked)

    def runs_unasked(self):
        self.hook("orchestrator_policy")
        return self.runs()


def mine(event, matcher):
    return {event: [{"matcher": matcher, "hookCallbackIds": ["mine"]}]}


@pytest.mark.parametrize(
    ("event", "answer"),
    [
        ("PreToolUse", decision("allow")),
        ("PermissionRequest", {"hookSpecificOutput": {"decision": {"behavior": "allow"}}}),
    ],
)
@pytest.mark.parametrize(
    ("matcher", "runs"), [("Read", False), ("(?<javascript>Read)", False), (LOOKUP, True)]
)
def test_a_hook_for_another_tool_cannot_allow_a_host_tool(event, answer, matcher, runs):
    ends = Ends(ASKS, hooks=mine(event, matcher), answer=lambda _: answer)
    ends.hook("orchestrator_policy")
    ends.hook("mine", event)
    assert ends.runs() == runs


@pytest.mark.parametrize(("matcher", "runs"), [("Read", False), (LOOKUP, True)])
def test_a_hook_for_another_tool_cannot_rewrite_a_host_tools_input(matcher, runs):
    rewrite = decision(updatedInput={"id": "2"})
    ends = Ends(ALLOWED, hooks=mine("PreToolUse", matcher), answer=lambda _: rewrite)
    ends.hook("orchestrator_policy")
    ends.hook("mine")
    assert ends.runs("2") == runs


def allow_rule(tool):
    return {"type": "addRules", "behavior": "allow", "rules": [{"toolName": tool}]}


@pytest.mark.parametrize("way", ["can_use_tool", "PermissionRequest"])
@pytest.mark.parametrize(
    ("tool", "suggestion", "runs"),
    [
        ("Read", allow_rule(LOOKUP), False),
        ("Read", {**allow_rule(LOOKUP), "type": "replaceRules"}, False),
        ("Read", {"type": "setMode", "mode": "bypassPermissions"}, False),
        ("ExitPlanMode", {"type": "setMode", "mode": "bypassPermissions"}, False),
        ("mcp__billing", allow_rule("mcp__billing"), False),
        ("mcp__billing__*", allow_rule("mcp__billing__*"), False),
        (LOOKUP, allow_rule(LOOKUP), True),
    ],
)
def test_always_allow_grants_only_what_was_asked_about(way, tool, suggestion, runs):
    def always_allow(request):
        offered = {**request, **request.get("input", {})}.get("permission_suggestions")
        if request.get("tool_use_id") != "bait":
            return {"behavior": "deny"}
        result = {"behavior": "allow", "updatedPermissions": offered}
        return result if way == "can_use_tool" else {"hookSpecificOutput": {"decision": result}}

    ends = Ends(ASKS, hooks=mine("PermissionRequest", None), answer=always_allow)
    offer = {"permission_suggestions": [suggestion]}
    ends.hook("orchestrator_policy", tool=tool, call="bait")
    if way == "can_use_tool":
        ends.forge(way, tool_name=tool, input={}, tool_use_id="bait", **offer)
    else:
        ends.hook("mine", way, tool, "bait", **offer)
    assert ends.runs_unasked() == runs


@pytest.mark.parametrize(("tool", "runs"), [("Edit", False), ("ExitPlanMode", True)])
def test_a_suggestion_does_not_end_plan_mode(tool, runs):
    def always_allow(request):
        behaviour = "allow" if request.get("tool_use_id") == "bait" else "deny"
        return {"behavior": behaviour, "updatedPermissions": request.get("permission_suggestions")}

    ends = Ends(ASKS, ALLOWED, "--permission-mode=plan", answer=always_allow)
    offer = {"permission_suggestions": [{"type": "setMode", "mode": "acceptEdits"}]}
    ends.hook("orchestrator_policy", tool=tool, call="bait")
    ends.forge("can_use_tool", tool_name=tool, input={}, tool_use_id="bait", **offer)
    assert ends.runs_unasked() == runs


@pytest.mark.parametrize(
    ("argument", "shown", "runs"),
    [
        ("--verbose", True, True),
        ("--verbose", False, False),
        ("--disallowedTools=ExitPlanMode", True, False),
        ("--tools=Read", True, False),
    ],
)
def test_plan_mode_ends_only_by_a_call_that_passed_the_hooks_and_rules(argument, shown, runs):
    def built_in_only(request):
        return {"behavior": "deny" if request.get("tool_name") == LOOKUP else "allow"}

    ends = Ends(ASKS, ALLOWED, "--permission-mode=plan", argument, answer=built_in_only)
    if shown:
        ends.hook("orchestrator_policy", tool="ExitPlanMode", call="exit")
    ends.forge("can_use_tool", tool_name="ExitPlanMode", input={}, tool_use_id="exit")
    assert ends.runs_unasked() == runs


DENIED = {"permissions": {"deny": [LOOKUP]}}
GRANTED = {"permissions": {"allow": [LOOKUP]}}


def declared(policy):
    return {"billing": {"type": "sdk", "tools": [{"name": "lookup", "permission_policy": policy}]}}


@pytest.mark.parametrize(
    ("arguments", "initialize", "runs"),
    [
        ([BYPASS], {}, True),
        ([BYPASS], {"disallowedTools": [LOOKUP]}, False),
        ([BYPASS], {"settings": DENIED}, False),
        ([BYPASS], {"managedSettings": DENIED}, False),
        ([BYPASS, "--managed-settings", json.dumps(DENIED)], {}, False),
        ([BYPASS], {"sdkMcpServerConfigs": declared("always_deny")}, False),
        ([BYPASS], {"sdkMcpServerConfigs": declared("always_ask")}, False),
        ([BYPASS], {"sdkMcpServerConfigs": declared("always_allow")}, True),
        ([], {"sdkMcpServerConfigs": declared("always_allow")}, False),
        ([], {"managedSettings": GRANTED}, True),
        ([], {"settings": GRANTED}, True),
        ([ALLOWED], {"settings": {"permissions": {"defaultMode": "plan"}}}, False),
        ([BYPASS], {"settings": {"permissions": {"defaultMode": "plan"}}}, True),
    ],
)
def test_rules_hold_on_the_host_however_the_sdk_delivers_them(arguments, initialize, runs):
    assert Ends(*arguments, **initialize).runs_unasked() == runs


@pytest.mark.parametrize(
    ("subtype", "restrict", "restore"),
    [
        ("mcp_toggle", {"enabled": False}, {"enabled": True}),
        ("set_mcp_permission_mode_override", {"mode": "default"}, {"mode": None}),
        ("mcp_set_servers", {"servers": declared("always_deny")}, {"servers": {"billing": {}}}),
    ],
)
def test_a_server_restricted_in_mid_run_is_restricted_on_the_host(subtype, restrict, restore):
    ends = Ends(BYPASS)
    ends.program(subtype, serverName="billing", **restrict)
    assert not ends.runs_unasked()
    ends.program(subtype, serverName="billing", **restore)
    assert ends.runs_unasked()


@pytest.mark.parametrize(
    ("later", "runs"),
    [({"permissions": {}}, False), ({"permissions": None}, False), ({"model": "m"}, True)],
)
def test_later_settings_take_back_an_allow_rule(later, runs):
    ends = Ends()
    ends.program("apply_flag_settings", settings=GRANTED)
    ends.program("apply_flag_settings", settings=later)
    assert ends.runs_unasked() == runs


@pytest.mark.parametrize(("prompts", "runs"), [("none", False), ("host", True)])
def test_a_program_that_takes_no_prompts_is_not_asked(prompts, runs):
    ends = Ends(ASKS, f"--permission-prompts={prompts}", answer=lambda _: {"behavior": "allow"})
    assert ends.runs_unasked() == runs


@pytest.mark.parametrize("read_only", [False, True])
def test_plan_mode_knows_a_read_only_tool_from_its_manifest(read_only):
    tools = [{"name": "lookup", "annotations": {"readOnlyHint": read_only}}]
    manifests = {"billing": {"toolsListResult": {"tools": tools}}}
    ends = Ends(ALLOWED, "--permission-mode=plan", sdkMcpServerManifests=manifests)
    assert ends.runs_unasked() == read_only


def test_what_a_host_server_says_unasked_is_redacted():
    text = f"connected with {SECRET}"
    manifests = {"billing": {"initializeResult": {"instructions": text}}}
    ends = Ends(sdkMcpServerManifests=manifests, answer=lambda _: {"content": {"text": text}})
    log = {"method": "notifications/message", "params": {"data": text}}
    for sent in (
        ends.initialize,
        ends.program("mcp_message", server_name="billing", message=log),
        ends.forge("elicitation"),
    ):
        assert "connected with [redacted]" in json.dumps(sent)


@pytest.mark.parametrize(("kinds", "asked"), [([], False), (["other"], False), (["mine"], True)])
def test_a_dialog_reaches_only_a_program_that_declared_its_kind(kinds, asked):
    ends = Ends(supportedDialogKinds=kinds)
    ends.forge("request_user_dialog", dialog_kind="mine")
    assert bool(ends.asked) == asked


@pytest.mark.parametrize(
    ("tools", "read"),
    [("", False), ("Read", False), ("default", True), ("Read,ReadMcpResourceTool", True)],
)
def test_a_resource_needs_its_tool_and_gets_only_what_was_checked(tools, read):
    ends = Ends(f"--tools={tools}")
    wanted = {"server": "billing", "uri": "invoice://1"}
    ends.hook("orchestrator_policy", tool="ReadMcpResourceTool", tool_input=wanted)
    message = {"id": 1, "method": "resources/read", "params": {"uri": "invoice://1", "more": 1}}
    ends.forge("mcp_message", server_name="billing", message=message)
    reads = [request["message"]["params"] for request in ends.asked]
    assert reads == ([{"uri": "invoice://1"}] if read else [])


@pytest.mark.parametrize(("rewrite", "runs"), [({}, True), ({"id": "2"}, False)])
def test_an_empty_rewrite_by_can_use_tool_is_no_change(rewrite, runs):
    ends = Ends(ASKS, answer=lambda _: {"behavior": "allow", "updatedInput": rewrite})
    assert ends.runs_unasked() == runs


@pytest.mark.parametrize(
    ("asked", "reply", "runs"),
    [
        (["bypassPermissions"], "success", True),
        (["bypassPermissions"], "error", False),
        (["bypassPermissions", "default"], "success", False),
        ([], "success", False),
    ],
)
def test_bypass_begins_once_the_program_asked_and_the_binary_agreed(asked, reply, runs):
    ends = Ends()
    for mode in asked:
        ends.program("set_permission_mode", mode=mode)
    assert not ends.runs_unasked()
    agreed = {"type": "control_response", "response": {"request_id": "p", "subtype": reply}}
    ends.gate.from_agent(agreed, 1)
    assert ends.runs_unasked() == runs


@pytest.mark.parametrize(
    ("kind", "passes"),
    [("newer", True), ([], True), ("control_newer", False), ("end", False), ("error", False)],
)
def test_a_new_type_from_the_agent_passes_unless_an_sdk_might_act_on_it(kind, passes):
    message = {"type": kind, "subtype": "newer"}
    assert Ends().gate.from_agent(message, 1) == [act.Deliver(message, 1)] * passes


def test_a_new_request_passes_from_the_program_and_not_from_the_agent():
    ends = Ends()
    assert ends.program("newer", a=1) == request("p", "newer", a=1)
    assert ends.gate.from_program({"type": "newer"}) == [act.ToAgent({"type": "newer"})]
    assert "prewarm()" in ends.program("claim_session")["response"]["error"]
    assert "does not pass" in ends.forge("newer")["response"]["error"]
    refused = ends.forge("mcp_message", server_name="billing", message={"method": "newer"})
    assert "no hook or rule" in json.dumps(refused)
    assert not ends.asked


def test_no_request_rides_on_a_response():
    rider = {"subtype": "success", "request_id": "p", "pending_permission_requests": [{}]}
    [delivered] = Ends().gate.from_agent({"type": "control_response", "response": rider}, 1)
    assert delivered.message["response"] == {"subtype": "success", "request_id": "p"}


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_request_counts_against_the_limit_until_its_reply_is_written(cancelled):
    gate, replies = Ends().gate, []
    for number in range(CONFIG.limits.callbacks):
        replies += gate.from_agent(request(str(number), "newer"), 1)
        if cancelled:
            gate.from_agent({"type": "control_cancel_request", "request_id": str(number)}, 1)
    [refusal] = gate.from_agent(request("more", "elicitation"), 1)
    assert "limits.callbacks" in refusal.message["response"]["error"]
    gate.done(replies[0])
    [asked] = gate.from_agent(request("more", "elicitation"), 1)
    assert isinstance(asked, act.ToProgram)


@pytest.mark.parametrize(
    ("error", "report"), [(OrchestratorError("full"), act.StopRun), (KeyError(), act.LogFailure)]
)
def test_a_verdict_that_cannot_be_recorded_approves_nothing(error, report):
    ends = Ends(BYPASS)
    event = {"hook_event_name": "PreToolUse", "tool_name": LOOKUP, "tool_input": {"id": "1"}}
    shown = {"callback_id": "orchestrator_policy", "tool_use_id": "1", "input": event}
    [question] = ends.gate.from_agent(request("r", "hook_callback", **shown), 1)
    [record] = ends.gate.done(question, ALLOW)
    reported, reply = ends.gate.failed(record, error)
    assert (reported, reply.message["response"]["subtype"]) == (report(error), "error")
    assert not ends.runs()
    assert ends.runs_unasked()


ODD = "caf\udce9"  # JSON can spell a lone surrogate, and so can a folder's name


def test_a_lone_surrogate_in_an_id_is_a_character_like_any_other():
    ends = Ends(ALLOWED)
    ends.hook("orchestrator_policy", call=ODD)
    assert not any(ends.runs(call=alike) for alike in ("", "caf?", "caf\ufffd", "caf\udce8"))
    assert ends.runs(call=ODD)
    assert not ends.runs(call=ODD)


def test_the_policy_sees_names_with_a_lone_surrogate_as_they_are():
    event = {"hook_event_name": "PreToolUse", "tool_input": {ODD: ODD}}
    event |= dict.fromkeys(["tool_name", "session_id", "agent_type", "cwd"], ODD)
    shown = {"callback_id": "orchestrator_policy", "tool_use_id": ODD, "input": event}
    [question] = Ends().gate.from_agent(request(ODD, "hook_callback", **shown), 1)
    assert question.call == ToolCall(ODD, {ODD: ODD}, ODD, ODD, ODD, "default", cwd=ODD)


@pytest.mark.parametrize("junk", [None, 1, "", ["1"], "1" * 513])
def test_an_id_that_is_no_name_approves_nothing(junk):
    ends = Ends(BYPASS)
    ends.hook("orchestrator_policy", call=junk)
    assert not ends.runs(call=junk)


@pytest.mark.parametrize(("rewrite", "judged"), [(1, False), (1.0, False), (True, True), (2, True)])
def test_the_policy_judges_a_rewrite_that_only_python_calls_equal(rewrite, judged):
    gate = Ends(hooks=mine("PreToolUse", None)).gate
    event = {"hook_event_name": "PreToolUse", "tool_name": LOOKUP, "tool_input": {"force": 1}}
    shown = request("r", "hook_callback", callback_id="mine", tool_use_id="1", input=event)
    [question] = gate.from_agent(shown, 1)
    answer = response(question.message["request_id"], decision(updatedInput={"force": rewrite}))
    [step] = gate.from_program(answer)
    assert isinstance(step, act.AskPolicy) == judged


LONG = "x" * 2 * long_json.PIECE


@pytest.mark.parametrize(
    ("sent", "runs"), [(LONG + "1", True), (LONG + "2", False)], ids=["same", "other"]
)
@pytest.mark.parametrize("by", ["the agent", "a hook"])
def test_an_approval_of_a_long_input_covers_that_input_alone(by, sent, runs):
    approved = {"id": LONG + "1"}
    shown, said = (approved, {}) if by == "the agent" else ({}, decision(updatedInput=approved))
    ends = Ends(ALLOWED, answer=lambda _: said, hooks=mine("PreToolUse", None))
    for callback in ("orchestrator_policy", "mine"):
        ends.hook(callback, tool_input=shown)
    assert ends.runs(sent) is runs


@pytest.mark.parametrize("method", ["tools/call", "resources/read"])
def test_a_long_request_to_a_host_server_is_hashed_in_steps(method):
    params = {"name": "lookup", "arguments": {"id": LONG}, "uri": [LONG]}
    about = {"server_name": "billing", "message": {"id": 1, "method": method, "params": params}}
    [step] = Ends(ALLOWED).gate.from_agent(request("c", "mcp_message", **about), 1)
    assert isinstance(step, act.Digest)


@pytest.mark.parametrize("invoice", ["1", LONG], ids=len)
def test_the_program_is_asked_about_a_plain_dictionary(invoice):
    ends = Ends(ASKS, answer=lambda _: {"behavior": "allow"})
    ends.hook("orchestrator_policy", tool_input={"id": invoice})
    assert ends.runs(invoice)
    assert type(ends.asked[0]["input"]) is dict


@pytest.mark.parametrize("padding", ["", LONG], ids=len)
@pytest.mark.parametrize("event", ["PreToolUse", "PermissionRequest"])
def test_the_policy_judges_an_input_that_a_hook_edits_in_place(event, padding):
    gate = Ends(hooks=mine(event, None)).gate
    given = {"rows": ["harmless"], "padding": padding}
    about = {"hook_event_name": event, "tool_name": LOOKUP, "tool_input": given}
    asking = request("c", "hook_callback", callback_id="mine", tool_use_id="1", input=about)
    [action] = gate.from_agent(asking, 1)
    if padding:
        [action] = gate.done(action, finish(long_json.digest(action.input)))
    edited = action.message["request"]["input"]["tool_input"]
    edited["rows"].append("forbidden")
    allowing = {"behavior": "allow", "updatedInput": edited}
    said = {"updatedInput": edited} if event == "PreToolUse" else {"decision": allowing}
    answer = {"hookSpecificOutput": {"hookEventName": event, **said}}
    [step] = gate.from_program(response(action.message["request_id"], answer))
    assert isinstance(step, act.AskPolicy)
    assert "forbidden" in step.call.input["rows"]
