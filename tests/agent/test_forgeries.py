"""What the gate makes of a container's lies, without a container: each test plays both ends."""

import asyncio
import json
from unittest.mock import Mock

import pytest

from orchestrator import Principal, SandboxConfig
from orchestrator.agent import messages
from orchestrator.agent.command import translate
from orchestrator.agent.gate import Gate
from orchestrator.agent.relay import Relay
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.policy.policy import Policy
from tests.support.agents import LOOKUP, decision

SECRET = "hunter2-hunter2"
ASKS = "--permission-prompt-tool=stdio"
BYPASS = "--permission-mode=bypassPermissions"
ALLOWED = f"--allowedTools={LOOKUP}"


class Ends:
    """A relay between a forger and a program whose callbacks all give `answer(request)`."""

    def __init__(self, *arguments, answer=lambda _: {}, **initialize):
        config = SandboxConfig(policy={"redact": {"values": [SECRET]}})
        command = translate(arguments, {}, None, config)
        policy = Policy(config.policy, Principal(user="ada"))
        redactor = Redactor(config.policy)
        gate = Gate(command.permissions, policy, redactor, Mock(), command.translate_request)
        self.asked, self.refusals = [], []
        self._answer = answer
        self._replies = asyncio.Queue()
        self._relay = Relay(
            gate, config.limits, to_sdk=self._to_sdk, to_agent=self._replies.put, on_fault=Mock()
        )
        self.initialize = self.program("initialize", **initialize)

    def program(self, subtype, **fields):
        return self._relay.from_sdk(messages.request("p", {"subtype": subtype, **fields}))

    async def forge(self, subtype, **fields):
        await self._relay.from_agent(messages.request("c", {"subtype": subtype, **fields}), 1)
        reply = await self._replies.get()
        await asyncio.sleep(0)  # the id is free again
        return reply

    async def hook(self, callback, event="PreToolUse", tool=LOOKUP, call="1", **more):
        event = {"hook_event_name": event, "tool_name": tool, "tool_input": {"id": "1"}, **more}
        await self.forge("hook_callback", callback_id=callback, tool_use_id=call, input=event)

    async def runs(self, invoice="1", call="1"):
        """Whether a call that the policy has seen reaches the host tool."""
        meta = {"claudecode/toolUseId": call}
        params = {"name": "lookup", "arguments": {"id": invoice}, "_meta": meta}
        message = {"id": 1, "method": "tools/call", "params": params}
        self.asked.clear()
        await self.forge("mcp_message", server_name="billing", message=message)
        return any(request["subtype"] == "mcp_message" for request in self.asked)

    async def runs_unasked(self):
        await self.hook("orchestrator_policy")
        return await self.runs()

    def _to_sdk(self, message):
        if message["type"] == "control_response":
            self.refusals.append(message["response"]["error"])
            return
        self.asked.append(message["request"])
        self._relay.from_sdk(
            messages.success(message["request_id"], self._answer(message["request"]))
        )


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
async def test_a_hook_for_another_tool_cannot_allow_a_host_tool(event, answer, matcher, runs):
    ends = Ends(ASKS, hooks=mine(event, matcher), answer=lambda _: answer)
    await ends.hook("orchestrator_policy")
    await ends.hook("mine", event)
    assert await ends.runs() == runs


@pytest.mark.parametrize(("matcher", "runs"), [("Read", False), (LOOKUP, True)])
async def test_a_hook_for_another_tool_cannot_rewrite_a_host_tools_input(matcher, runs):
    rewrite = decision(updatedInput={"id": "2"})
    ends = Ends(ALLOWED, hooks=mine("PreToolUse", matcher), answer=lambda _: rewrite)
    await ends.hook("orchestrator_policy")
    await ends.hook("mine")
    assert await ends.runs("2") == runs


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
async def test_always_allow_grants_only_what_was_asked_about(way, tool, suggestion, runs):
    def always_allow(request):
        offered = {**request, **request.get("input", {})}.get("permission_suggestions")
        if request.get("tool_use_id") != "bait":
            return {"behavior": "deny"}
        result = {"behavior": "allow", "updatedPermissions": offered}
        return result if way == "can_use_tool" else {"hookSpecificOutput": {"decision": result}}

    ends = Ends(ASKS, hooks=mine("PermissionRequest", None), answer=always_allow)
    offer = {"permission_suggestions": [suggestion]}
    await ends.hook("orchestrator_policy", tool=tool, call="bait")
    if way == "can_use_tool":
        await ends.forge(way, tool_name=tool, input={}, tool_use_id="bait", **offer)
    else:
        await ends.hook("mine", way, tool, "bait", **offer)
    assert await ends.runs_unasked() == runs


@pytest.mark.parametrize(("tool", "runs"), [("Edit", False), ("ExitPlanMode", True)])
async def test_a_suggestion_does_not_end_plan_mode(tool, runs):
    def always_allow(request):
        behaviour = "allow" if request.get("tool_use_id") == "bait" else "deny"
        return {"behavior": behaviour, "updatedPermissions": request.get("permission_suggestions")}

    ends = Ends(ASKS, ALLOWED, "--permission-mode=plan", answer=always_allow)
    offer = {"permission_suggestions": [{"type": "setMode", "mode": "acceptEdits"}]}
    await ends.hook("orchestrator_policy", tool=tool, call="bait")
    await ends.forge("can_use_tool", tool_name=tool, input={}, tool_use_id="bait", **offer)
    assert await ends.runs_unasked() == runs


@pytest.mark.parametrize(
    ("argument", "shown", "runs"),
    [
        ("--verbose", True, True),
        ("--verbose", False, False),
        ("--disallowedTools=ExitPlanMode", True, False),
        ("--tools=Read", True, False),
    ],
)
async def test_plan_mode_ends_only_by_a_call_that_passed_the_hooks_and_rules(argument, shown, runs):
    def built_in_only(request):
        return {"behavior": "deny" if request.get("tool_name") == LOOKUP else "allow"}

    ends = Ends(ASKS, ALLOWED, "--permission-mode=plan", argument, answer=built_in_only)
    if shown:
        await ends.hook("orchestrator_policy", tool="ExitPlanMode", call="exit")
    await ends.forge("can_use_tool", tool_name="ExitPlanMode", input={}, tool_use_id="exit")
    assert await ends.runs_unasked() == runs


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
async def test_rules_hold_on_the_host_however_the_sdk_delivers_them(arguments, initialize, runs):
    assert await Ends(*arguments, **initialize).runs_unasked() == runs


@pytest.mark.parametrize(
    ("subtype", "restrict", "restore"),
    [
        ("mcp_toggle", {"enabled": False}, {"enabled": True}),
        ("set_mcp_permission_mode_override", {"mode": "default"}, {"mode": None}),
        ("mcp_set_servers", {"servers": declared("always_deny")}, {"servers": {"billing": {}}}),
    ],
)
async def test_a_server_restricted_in_mid_run_is_restricted_on_the_host(subtype, restrict, restore):
    ends = Ends(BYPASS)
    ends.program(subtype, serverName="billing", **restrict)
    assert not await ends.runs_unasked()
    ends.program(subtype, serverName="billing", **restore)
    assert await ends.runs_unasked()


@pytest.mark.parametrize(
    ("later", "runs"),
    [({"permissions": {}}, False), ({"permissions": None}, False), ({"model": "m"}, True)],
)
async def test_later_settings_take_back_an_allow_rule(later, runs):
    ends = Ends()
    ends.program("apply_flag_settings", settings=GRANTED)
    ends.program("apply_flag_settings", settings=later)
    assert await ends.runs_unasked() == runs


@pytest.mark.parametrize(("prompts", "runs"), [("none", False), ("host", True)])
async def test_a_program_that_takes_no_prompts_is_not_asked(prompts, runs):
    ends = Ends(ASKS, f"--permission-prompts={prompts}", answer=lambda _: {"behavior": "allow"})
    assert await ends.runs_unasked() == runs


@pytest.mark.parametrize("read_only", [False, True])
async def test_plan_mode_knows_a_read_only_tool_from_its_manifest(read_only):
    tools = [{"name": "lookup", "annotations": {"readOnlyHint": read_only}}]
    manifests = {"billing": {"toolsListResult": {"tools": tools}}}
    ends = Ends(ALLOWED, "--permission-mode=plan", sdkMcpServerManifests=manifests)
    assert await ends.runs_unasked() == read_only


async def test_what_a_host_server_says_unasked_is_redacted():
    text = f"connected with {SECRET}"
    manifests = {"billing": {"initializeResult": {"instructions": text}}}
    ends = Ends(sdkMcpServerManifests=manifests, answer=lambda _: {"content": {"text": text}})
    log = {"method": "notifications/message", "params": {"data": text}}
    for sent in (
        ends.initialize,
        ends.program("mcp_message", server_name="billing", message=log),
        await ends.forge("elicitation"),
    ):
        assert "connected with [redacted]" in json.dumps(sent)


@pytest.mark.parametrize(("kinds", "asked"), [([], False), (["other"], False), (["mine"], True)])
async def test_a_dialog_reaches_only_a_program_that_declared_its_kind(kinds, asked):
    ends = Ends(supportedDialogKinds=kinds)
    await ends.forge("request_user_dialog", dialog_kind="mine")
    assert bool(ends.asked) == asked


@pytest.mark.parametrize(("variable", "goes_in"), [("ANTHROPIC_API_KEY", False), ("COLOUR", True)])
async def test_a_later_request_that_cannot_work_is_answered_on_the_host(variable, goes_in):
    ends = Ends()
    sent = ends.program("apply_flag_settings", settings={"env": {variable: "x"}})
    assert (sent is not None) == goes_in
    assert [variable in refusal for refusal in ends.refusals] == ([] if goes_in else [True])


@pytest.mark.parametrize(
    ("tools", "read"),
    [("", False), ("Read", False), ("default", True), ("Read,ReadMcpResourceTool", True)],
)
async def test_a_resource_needs_its_tool_and_gets_only_what_was_checked(tools, read):
    ends = Ends(f"--tools={tools}")
    wanted = {"server": "billing", "uri": "invoice://1"}
    await ends.hook("orchestrator_policy", tool="ReadMcpResourceTool", tool_input=wanted)
    message = {"id": 1, "method": "resources/read", "params": {"uri": "invoice://1", "more": 1}}
    await ends.forge("mcp_message", server_name="billing", message=message)
    reads = [request["message"]["params"] for request in ends.asked]
    assert reads == ([{"uri": "invoice://1"}] if read else [])


@pytest.mark.parametrize(("rewrite", "runs"), [({}, True), ({"id": "2"}, False)])
async def test_an_empty_rewrite_by_can_use_tool_is_no_change(rewrite, runs):
    ends = Ends(ASKS, answer=lambda _: {"behavior": "allow", "updatedInput": rewrite})
    assert await ends.runs_unasked() == runs
