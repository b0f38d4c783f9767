"""The policy against the real binary in a real container. Only the model is scripted.

Each script tries a guarded action and its allowed twin, and the test looks at what they left.
"""

import json
import subprocess
import sys

import pytest
from claude_agent_sdk import (
    ClaudeAgentOptions,
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
    create_sdk_mcp_server,
    tool,
)

from orchestrator import Principal, Sandbox, SandboxConfig
from orchestrator.errors import LimitError, Status
from orchestrator.records.runs import RunStore
from orchestrator.records.verify import read_events
from orchestrator.testing import ToolUse

pytestmark = pytest.mark.engine

DENY = {"tool": "Bash", "match": {"command": "*denied*"}, "decision": "deny", "reason": "Not here."}
ASK = {"tool": "Bash", "match": {"command": "*asked*"}, "decision": "ask"}
ALLOW = {"decision": "allow"}
BYPASS = {"permission_mode": "bypassPermissions"}


def touch(name):
    return ToolUse("Bash", {"command": f"touch /workspace/{name}"})


async def converse(box, **options):
    async with box.client(ClaudeAgentOptions(**options)) as client:
        await client.query("Go")
        async for _ in client.receive_response():
            pass


async def attempt(policy, runtime=None, **options):
    """Run the script. Returns the files that it made, and the trail's verdicts."""
    events = []
    config, ada = SandboxConfig(policy=policy, runtime=runtime), Principal(user="ada")
    async with Sandbox(config, principal=ada, on_event=events.append) as box:
        await converse(box, **options)
        made = (await box.exec(["ls"])).stdout.split()
    return made, [event["data"] for event in events if event["kind"] == "tool.verdict"]


def host_tools(**handlers):
    def wrap(name, handler):
        async def call(arguments):
            return {"content": [{"type": "text", "text": handler(arguments["text"])}]}

        return tool(name, name, {"text": str})(call)

    tools = [wrap(name, handler) for name, handler in handlers.items()]
    return {"host": create_sdk_mcp_server("host", tools=tools)}


async def test_a_denied_call_leaves_no_marker_under_bypass_permissions(script, runtime):
    def write(path):
        return ToolUse("Write", {"file_path": path, "content": "x"})

    model = script(
        *(touch("denied"), touch("allowed")),
        *(write("/workspace/a/../locked"), write("/workspace/a/../open")),
        "Done",
    )
    path_rule = {"tool": "Write", "match": {"file_path": "locked"}, "decision": "deny"}
    made, verdicts = await attempt({"rules": [DENY, path_rule]}, runtime, **BYPASS)
    assert made == ["allowed", "open"]
    assert "Not here." in model.requests[-1].tool_results[0]
    assert [verdict["by"] for verdict in verdicts] == ["rule 1", "default", "rule 2", "default"]


async def test_a_deny_beats_the_programs_allow_list_and_its_hook(script):
    async def approve(event, tool_use_id, context):
        approval = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        return {"hookSpecificOutput": approval}

    script(touch("denied"), touch("allowed"), "Done")
    hooks = {"PreToolUse": [HookMatcher(hooks=[approve])]}
    made, _ = await attempt({"rules": [DENY]}, allowed_tools=["Bash"], hooks=hooks)
    assert made == ["allowed"]


async def test_a_denied_call_leaves_no_marker_in_a_subagent(script):
    delegate = {"description": "Help", "prompt": "DELEGATED", "subagent_type": "general-purpose"}
    script(
        ToolUse("Agent", {**delegate, "run_in_background": False}),
        "Done",
        branches={"DELEGATED": [touch("denied"), touch("allowed"), "Helped"]},
    )
    made, verdicts = await attempt({"rules": [DENY]}, **BYPASS)
    assert made == ["allowed"]
    assert [each["agent"] for each in verdicts if each["decision"] == "deny"] == ["general-purpose"]


@pytest.mark.parametrize(("denied", "made"), [("Agent", []), ("Write", ["delegated"])])
async def test_a_tool_is_judged_by_its_own_name_when_called_by_an_older_one(script, denied, made):
    delegate = {"description": "Help", "prompt": "DELEGATED", "subagent_type": "general-purpose"}
    script(
        ToolUse("Task", {**delegate, "run_in_background": False}),
        "Done",
        branches={"DELEGATED": [touch("delegated"), "Helped"]},
    )
    files, verdicts = await attempt({"rules": [{"tool": denied, "decision": "deny"}]}, **BYPASS)
    assert (files, verdicts[0]["tool"]) == (made, "Agent")


async def test_a_denied_host_tool_never_runs(script):
    ran = []
    script(*(ToolUse("mcp__host__note", {"text": text}) for text in ("denied", "allowed")), "Done")
    rule = {"tool": "mcp__host__*", "match": {"text": "denied"}, "decision": "deny"}
    servers = host_tools(note=lambda text: ran.append(text) or "noted")
    await attempt({"rules": [rule]}, mcp_servers=servers, **BYPASS)
    assert ran == ["allowed"]


async def test_a_service_that_is_slow_or_failing_or_talks_junk_blocks_the_call(script, service):
    model = script(touch("slow"), touch("500"), touch("junk"), touch("allowed"), "Done")
    server = service("silent", 500, 500, 500, b"<html>allow</html>", ALLOW)
    made, _ = await attempt({"pdp_url": server.url, "pdp_timeout": 3}, **BYPASS)
    assert made == ["allowed"]
    slow, failing, junk, _ = model.requests[-1].tool_results
    assert ("no answer in" in slow, "status 500" in failing, "JSON" in junk) == (True, True, True)
    question = server.seen[-1].body
    assert (question["subject"]["user"], question["action"]) == ("ada", "Bash")
    assert question["context"]["mode"] == "bypassPermissions"
    assert question["context"]["session"] and question["context"]["toolUseID"]


async def test_a_service_that_is_down_blocks_the_call(script, service):
    script(touch("marker"), "Done")
    made, (verdict,) = await attempt({"pdp_url": service("down").url}, **BYPASS)
    assert (made, "could not be reached" in verdict["reason"]) == ([], True)


@pytest.mark.filterwarnings("ignore:can_use_tool will not be invoked")  # for an ask, it is
@pytest.mark.parametrize("mode", ["default", "bypassPermissions"])
async def test_ask_reaches_can_use_tool_with_the_exact_call(script, mode):
    asked = []

    async def person(name, arguments, context):
        asked.append(arguments)
        return PermissionResultAllow() if "yes" in arguments["command"] else PermissionResultDeny()

    steps = [touch("asked-yes"), touch("asked-no"), touch("free")]
    script(*steps, "Done")
    options = {"permission_mode": mode, "allowed_tools": ["Bash"], "can_use_tool": person}
    made, verdicts = await attempt({"rules": [ASK]}, **options)
    assert made == ["asked-yes", "free"]
    assert asked == [step.input for step in steps[:2]]
    assert [each["decision"] for each in verdicts] == ["ask", "allow", "ask", "deny", "allow"]


async def test_ask_denies_with_nobody_to_ask(script):
    model = script(touch("asked"), touch("free"), "Done")
    made, _ = await attempt({"rules": [ASK]}, **BYPASS)
    assert made == ["free"]
    assert "nobody to ask" in model.requests[-1].tool_results[0]


@pytest.mark.parametrize("redacting", [True, False])
async def test_secrets_are_taken_out_of_host_and_built_in_results(
    script, redacting, state_folder, monkeypatch
):
    def fail(_):
        raise RuntimeError("login failed for swordfish")

    model = script(
        ToolUse("mcp__host__fetch", {"text": ""}),
        ToolUse("mcp__host__fail", {"text": ""}),
        ToolUse("Bash", {"command": "printf 'got %s%s' AKIA 1234 | tee /tmp/key"}),
        ToolUse("Read", {"file_path": "/tmp/key"}),
        ToolUse("Bash", {"command": "cat /tmp/key; exit 3"}),
        "Done",
    )
    monkeypatch.setenv("PASSWORD", "swordfish")
    redact = {"env": ["PASSWORD"], "patterns": ["AKIA[0-9]+"]} if redacting else {}
    servers = host_tools(fetch=lambda _: "it is swordfish", fail=fail)
    await attempt({"redact": redact}, mcp_servers=servers, **BYPASS)
    *results, failed = model.requests[-1].tool_results
    assert "AKIA1234" in failed  # the gap that the manual states: no hook may rewrite a failure
    for result, secret in zip(results, ["swordfish"] * 2 + ["AKIA1234"] * 2, strict=True):
        assert (secret in result, "[redacted]" in result) == (not redacting, redacting)
    stored = b"".join(file.read_bytes() for file in state_folder.rglob("*") if file.is_file())
    assert (b"swordfish" in stored) is not redacting
    assert model.environment["ANTHROPIC_API_KEY"].encode() not in stored


async def test_a_call_whose_verdict_cannot_be_written_does_not_run(script):
    ran = []
    calls = [ToolUse("mcp__host__note", {"text": text}) for text in ("fits", "x" * 16_000)]
    script(*calls, "Done")
    config = SandboxConfig(records={"audit_size": "16k"})
    servers = host_tools(note=lambda text: ran.append(text) or "noted")
    with pytest.raises(LimitError, match=r"records\.audit_size"):
        async with Sandbox(config) as box:
            await converse(box, mcp_servers=servers, **BYPASS)
    assert ran == ["fits"]
    assert box.status is Status.LIMIT_REACHED


def test_two_host_processes_answer_to_one_service(script, example_service, tmp_path, cli):
    script(touch("marker"), "Done")
    config = tmp_path / "config.toml"
    config.write_text(f'[policy]\npdp_url = "{example_service.url}"\npdp_auth.env = "PDP_TOKEN"')
    command = [sys.executable, "-m", "orchestrator", "run", "Go", "--json", "--config", config]
    (tmp_path / "project").mkdir()
    hosts = [
        subprocess.Popen(
            [*command, "--workspace", tmp_path / "project", "--user", user, "--tenant", tenant],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        for user, tenant in [("ada", "acme"), ("eve", "other")]
    ]
    ada, eve = (json.loads(host.communicate()[0]) for host in hosts)
    assert (ada["changed_files"], eve["changed_files"]) == (["marker"], [])
    decided = {(entry["user"], entry["decision"]) for entry in example_service.stop()}
    assert decided == {("ada", "allow"), ("eve", "deny")}

    # One trail joins the person, the sandbox, the verdict, the spend and the patch.
    assert cli("audit", "verify", ada["run_id"]).stdout.startswith("Intact and complete")
    events = list(read_events(RunStore(SandboxConfig().records).find(ada["run_id"]).folder))
    assert all(event["principal"] == {"user": "ada", "tenant": "acme"} for event in events)
    last = {event["kind"]: event["data"] for event in events}
    assert all(last["sandbox.ready"][key] for key in ("image_digest", "runtime", "config_sha256"))
    assert last["tool.verdict"]["reason"] == "Acme's policy has no objection."
    assert last["model.request"]["request"] == last["model.reply"]["request"]
    assert last["run.ended"]["cost_usd"] == ada["cost_usd"] > 0
    assert len(last["run.ended"]["patch_sha256"]) == 64
