"""Rules as people write them, and the table of tools, against the real binary."""

import pytest
from claude_agent_sdk import ClaudeAgentOptions, PermissionResultAllow, create_sdk_mcp_server, tool

from orchestrator import Sandbox, SandboxConfig
from orchestrator.config.tools import ARGUMENTS, REMOVED, RENAMED, SUBJECTS, TOOLS
from orchestrator.testing import ToolUse

pytestmark = pytest.mark.engine

PUSH = "git init -q --bare /tmp/remote && git push -q /tmp/remote HEAD:refs/heads/a && touch pushed"


async def converse(box, **options):
    async with box.client(ClaudeAgentOptions(**options)) as client:
        await client.query("Go")
        async for _ in client.receive_response():
            pass


@pytest.mark.parametrize("decision", ["deny", "allow"])
async def test_each_rule_stops_its_marker_until_it_allows(script, tmp_path, decision):
    (tmp_path / "notes").write_text("the-notes")
    delegate = {"description": "Help", "prompt": "DELEGATED", "run_in_background": False}
    model = script(
        ToolUse("Read", {"file_path": "/workspace/notes"}),
        ToolUse("Bash", {"command": PUSH}),
        ToolUse("Bash", {"command": "cat notes > copied"}),
        ToolUse("Bash", {"command": "touch spelt"}),
        ToolUse("Write", {"file_path": "/workspace/src/written", "content": "x"}),
        ToolUse("Agent", delegate),
        "Done",
        branches={"DELEGATED": [ToolUse("Bash", {"command": "touch delegated"}), "Helped"]},
    )
    rules = [
        {"tool": ["Bash(git push:*)", "Read(./notes)", "Edit(src/**)", "Task"]},
        {"tool": "bash\xa0", "match": {"Command": "touch spelt"}},
    ]
    config = SandboxConfig(policy={"rules": [rule | {"decision": decision} for rule in rules]})
    async with Sandbox(config, workspace=tmp_path) as box:
        await converse(box, permission_mode="bypassPermissions")
        made = set((await box.exec(["ls"])).stdout.split()) - {"notes"}
    assert made == (
        {"pushed", "copied", "spelt", "src", "delegated"} if decision == "allow" else set()
    )
    assert ("the-notes" in model.requests[-1].tool_results[0]) is (decision == "allow")


async def test_a_rule_that_misses_a_host_tools_argument_is_reported(script, caplog):
    @tool("credit", "Credits an order.", {"order_id": str})
    async def credit(_):
        return {"content": []}

    script("Done")
    rule = {"tool": "mcp__shop__credit", "match": {"order": "1"}, "decision": "deny"}
    async with Sandbox(SandboxConfig(policy={"rules": [rule]})) as box:
        await converse(box, mcp_servers={"shop": create_sdk_mcp_server("shop", tools=[credit])})
    assert "has no argument 'order'. Did you mean 'order_id'?" in caplog.text


@pytest.mark.filterwarnings("ignore:can_use_tool will not be invoked")
async def test_the_table_of_tools_is_what_the_binary_offers(script):
    async def agree(*_):
        return PermissionResultAllow()

    model = script("Done")
    async with Sandbox(SandboxConfig()) as box:
        for search, tasks in [("false", "0"), ("false", "1"), ("true", "1")]:  # each hides some
            env = {"ENABLE_TOOL_SEARCH": search, "CLAUDE_CODE_ENABLE_TASKS": tasks}
            env["CLAUDE_CODE_ENABLE_TODO_TOOLS"] = "1"
            await converse(box, can_use_tool=agree, allowed_tools=["Grep", "Glob"], env=env)
    offered = {
        tool["name"]: list(tool["input_schema"].get("properties", ()))
        for request in model.requests
        for tool in request.body.get("tools", ())
        if tool["name"] != "DeferredToolPlaceholder"
    }
    assert offered.keys() <= set(TOOLS) - {*REMOVED, *RENAMED}
    assert {tool: offered.get(tool) for tool in ARGUMENTS} == ARGUMENTS
    assert all(name in offered.get(tool, [name]) for tool, name in SUBJECTS.items())
