"""The real binary in a real container: honest work is never refused, and a cap ends it cleanly."""

import asyncio
import base64
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from claude_agent_sdk import AssistantMessage, ClaudeAgentOptions, ThinkingBlock

from orchestrator import Sandbox, SandboxConfig
from orchestrator.errors import LimitError, OrchestratorError, Status
from orchestrator.testing import Failure, Reply, ToolUse
from tests.support.agents import ask, bash, bypassing, result_of

pytestmark = pytest.mark.engine

PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PDF = """%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 3 3]>>endobj
trailer<</Root 1 0 R>>
%%EOF"""


def recorded(events, kind):
    return [event["data"] for event in events if event["kind"] == kind]


def refusals(events):
    requests = recorded(events, "model.request")
    return [found for found in requests if found["decision"] == "deny" or "left_out" in found]


async def test_nothing_that_an_honest_agent_sends_is_refused(script):
    source = {"source": {"type": "url", "url": "https://example.com"}}
    model = script(
        ToolUse("Read", {"file_path": "/workspace/dot.png"}),
        ToolUse("Read", {"file_path": "/workspace/page.pdf"}),
        ToolUse("ToolSearch", {"query": "select:WebFetch", "max_results": 1}),
        ToolUse("Agent", {"description": "Help", "prompt": "SUBTASK", "run_in_background": False}),
        ToolUse("StructuredOutput", source),
        *["Done"] * 3,
        branches={"SUBTASK": ["Helped"], "BRIEFLY": ["Done"] * 3},
    )
    schema = {"type": "object", "properties": {"source": {"type": "object"}}}
    events = []
    async with Sandbox(SandboxConfig(budget={"run_usd": 2}), on_event=events.append) as box:
        await box.write_file("dot.png", base64.b64decode(PNG))
        await box.write_file("page.pdf", PDF)
        options = bypassing(output_format={"type": "json_schema", "schema": schema})
        assert (await ask(box, "Go", options)).structured_output == source

        options = bypassing(
            model="claude-haiku-4-5", thinking={"type": "enabled", "budget_tokens": 8000}
        )
        async with box.client(options) as client:
            for prompt in ("BRIEFLY", "/context", "/compact"):
                await client.query(prompt)
                await result_of(client.receive_response())
        await ask(box, "BRIEFLY", ClaudeAgentOptions(permission_mode="auto"))

    assert refusals(events) == []
    sent = json.dumps([[seen.path, seen.body] for seen in model.requests])
    shapes = ["image", "document", "tool_reference", "adaptive"]
    for sign in [*(f'"type": "{shape}"' for shape in shapes), '"budget_tokens"', '"safeguards"']:
        assert sign in sent
    assert "Helped" in sent
    assert "count_tokens" in sent


async def test_the_prices_agree_with_the_binarys_own(script):
    usage = {"input_tokens": 1000, "cache_read_tokens": 30_000, "cache_write_tokens": 2000}
    model = script(*[Reply(["Done"], output_tokens=100, **usage)] * 12)
    async with Sandbox(SandboxConfig()) as box, box.client(bypassing()) as client:
        for alias in ("opus", "sonnet", "haiku", "fable"):
            await client.set_model(alias)
            await client.query("Go")
            result = await result_of(client.receive_response())
    assert len({seen.body["model"] for seen in model.requests}) == 4
    assert box.cost_usd == pytest.approx(result.total_cost_usd)


async def test_thinking_reaches_the_program_and_goes_back_signed(script):
    model = script(Reply([bash("true")], thinking="Look first"), Reply(["Done"], thinking=""))
    async with Sandbox(SandboxConfig()) as box, box.client(bypassing()) as client:
        await client.query("Go")
        said = [m async for m in client.receive_response() if isinstance(m, AssistantMessage)]
    shown = [block for message in said for block in message.content]
    first, hidden = [block for block in shown if isinstance(block, ThinkingBlock)]
    assert (first.thinking, hidden.thinking) == ("Look first", "")
    (turn,) = [m for m in model.requests[-1].body["messages"] if m["role"] == "assistant"]
    assert turn["content"][0]["signature"] == first.signature != ""


async def test_after_a_refusal_the_binary_goes_on_with_another_model(script):
    def refusing(seen):
        return Reply([], refusal="cyber") if seen.body["model"] == "claude-opus-5-6" else "Done"

    model, events = script(refusing), []
    async with Sandbox(SandboxConfig(budget={"run_usd": 5}), on_event=events.append) as box:
        assert (await ask(box)).result == "Done"
    *refused, answered = recorded(events, "model.reply")
    assert {(reply["stop_reason"], reply["cost_usd"]) for reply in refused} == {("refusal", 0)}
    assert box.cost_usd == answered["cost_usd"] > 0
    assert refusals(events) == []
    assert answered["model"] == model.requests[-1].body["model"] != "claude-opus-5-6"


async def test_a_binary_that_sends_a_new_field_keeps_working(script, caplog):
    model = script(bash("true"), "Done")
    newer = bypassing(env={"CLAUDE_CODE_EXTRA_BODY": '{"novelty": true}'})
    async with Sandbox(SandboxConfig()) as box:
        assert (await ask(box, options=newer)).result == "Done"
    assert ["novelty" in seen.body for seen in model.requests] == [False, False]
    assert caplog.text.count("add 'novelty' to gateway.allow") == 1


@pytest.mark.parametrize("mode", ["bypassPermissions", "auto"])
async def test_the_binarys_turns_and_retries_are_bounded_by_the_last_count(script, mode):
    """Its markers move and its text changes shape, and the first reply is 100 kB of few tokens."""
    first = Reply(["padding " * 12_500, bash("true")], input_tokens=3, cache_write_tokens=11_000)
    later = Reply([bash("true")], input_tokens=3, cache_read_tokens=24_000, thinking="Hm")
    script(first, later, later, Failure(504, times=2), "Done")
    events = []
    async with Sandbox(SandboxConfig(budget={"run_usd": 50}), on_event=events.append) as box:
        await ask(box, options=ClaudeAgentOptions(permission_mode=mode))
    output = 128_000 * 22e-6
    inputs = [found["reserved_usd"] - output for found in recorded(events, "model.request")]
    assert inputs[1] > 0.55
    assert all(24_000 * 5.5e-6 < usd < 0.17 for usd in inputs[2:])
    lost, again = [r["cost_usd"] for r in recorded(events, "model.reply") if r["status"] == 504]
    assert lost > inputs[3] > again


def test_the_manuals_first_example_works_with_the_default_model(script, cli, tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/gateway.md").read_text()
    (tmp_path / "config.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1])
    script("Done")
    done = cli("run", "--config", tmp_path / "config.toml", "--json", "Go")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "done")
    assert "Refused" not in done.stderr


@pytest.mark.parametrize("allow", [[], ["web_search"]])
async def test_web_search_reaches_the_provider_only_once_allowed(script, allow):
    search = ToolUse("WebSearch", {"query": "a secret"})
    model = script(search, "Done", branches={"a secret": ["Nothing found"]})
    async with Sandbox(SandboxConfig(gateway={"allow": allow})) as box:
        await ask(box)
    tools = [tool for seen in model.requests for tool in seen.body.get("tools", [])]
    assert any(tool.get("type", "").startswith("web_search") for tool in tools) == bool(allow)
    assert ("gateway.allow" in model.requests[-1].tool_results[0]) != bool(allow)


async def test_a_web_search_that_does_not_fit_fails_once_and_the_agent_goes_on(script, caplog):
    model, events = script(ToolUse("WebSearch", {"query": "news"}), "Done"), []
    config = SandboxConfig(gateway={"allow": ["web_search"]}, budget={"run_usd": 1})
    async with Sandbox(config, on_event=events.append) as box:
        assert (await ask(box)).result == "Done"
    assert len(refusals(events)) == 1
    assert "the next web search needs $2.1" in model.requests[-1].tool_results[0]
    assert "Raise budget.run_usd" in caplog.text


def spendthrift(script):
    """Writes a file, cheaply, and then costs $0.09 a turn for as long as it may.

    Its first reply is long, so that later requests need more room than a first one. The last of
    the money then still lets each new run do its first piece of work.
    """
    work = Reply(
        ["padding " * 15_000, ToolUse("Write", {"file_path": "/workspace/work", "content": "kept"})]
    )
    later = Reply([bash("true")], cache_read_tokens=30_000, output_tokens=4000)
    return script(work, *[later] * 50)


def test_the_command_exits_with_4_and_keeps_the_work(script, cli, monkeypatch):
    spendthrift(script)
    monkeypatch.setenv("ORCHESTRATOR_BUDGET_RUN_USD", "0.5")
    done = cli("run", "--json", "Go")
    outcome = json.loads(done.stdout)
    assert (done.returncode, outcome["status"]) == (4, "budget_reached")
    assert outcome["changed_files"] == ["work"]
    assert 0.08 < outcome["cost_usd"] <= 0.5
    assert re.search(r"\$0\.\d+ of \$0\.50 is spent, .* needs \$0\.\d+ .*run_usd", done.stderr)


def several_runs(count):
    async def one(turn):
        async with turn:
            box = Sandbox(SandboxConfig(budget={"tenant_usd_per_month": 1}))
            with pytest.raises(OrchestratorError) as raised:
                async with box:
                    await ask(box, options=bypassing(tools=["Bash", "Write"]))
            assert isinstance(raised.value, LimitError), raised.value
            return box.status, box.cost_usd, (await box.changes()).files

    async def all_of_them():
        turn = asyncio.Semaphore(3)
        return await asyncio.gather(*(one(turn) for _ in range(count)))

    return asyncio.run(all_of_them())


@pytest.mark.timeout(600)
def test_fifty_runs_in_three_processes_share_one_dollar(script):
    model = spendthrift(script)
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as processes:
        runs = [run for some in processes.map(several_runs, [17, 17, 16]) for run in some]

    # The bill as the provider would make it, at $4, $0.20 and $20 for a million tokens.
    bodies = [seen.body for seen in model.requests if "count_tokens" not in seen.path]
    later = [body for body in bodies if any(m["role"] == "assistant" for m in body["messages"])]
    written = 20 * (len(bodies) - len(later)) + sum(min(4000, b["max_tokens"]) for b in later)
    billed = (100 * 4 * len(bodies) + 30_000 * 0.2 * len(later) + 20 * written) / 1e6
    assert 0.7 < billed <= 1
    assert sum(cost for _, cost, _ in runs) == pytest.approx(billed)
    assert [(status, files) for status, _, files in runs] == [
        (Status.BUDGET_REACHED, ["work"])
    ] * 50
