"""A program that changes one word in its import gets a sandbox, and is told what differs."""

import inspect
import logging
import threading

import anyio
import claude_agent_sdk
import pytest

from orchestrator import (
    ClaudeSDKClient,
    ConfigError,
    Principal,
    Sandbox,
    SandboxConfig,
    SandboxPool,
    run_batch,
    sdk,
    spawn_claude_code_process,
)
from orchestrator.records.runs import RunStore
from orchestrator.run import notices, runloop
from orchestrator.testing import ToolUse
from tests.support.agents import LOOKUP, ask, bash, billing, bypassing, hook, result_of

OURS = [name for name in sdk.__all__ if getattr(sdk, name) is not getattr(claude_agent_sdk, name)]


def test_every_public_name_is_there_and_none_that_reaches_the_host_is_the_stock_one():
    from orchestrator.sdk.testing import run_session_store_conformance
    from orchestrator.sdk.types import HookEvent

    assert sdk.__all__ == claude_agent_sdk.__all__
    assert HookEvent is claude_agent_sdk.types.HookEvent
    assert run_session_store_conformance is claude_agent_sdk.testing.run_session_store_conformance
    stock = [name for name in sdk.__all__ if inspect.isfunction(getattr(sdk, name))]
    assert sorted(n for n in stock if n not in OURS and not n.endswith("_store")) == [
        "create_sdk_mcp_server",
        "fold_session_summary",
        "project_key_for_directory",
        "tool",
    ]
    assert sdk.ClaudeSDKClient is ClaudeSDKClient


@pytest.mark.parametrize("name", OURS)
def test_ours_take_the_stock_arguments_in_the_stock_order(name):
    ours, stock = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(sdk, name), getattr(claude_agent_sdk, name))
    )
    assert ours[: len(stock)] == stock


@pytest.mark.engine
async def test_each_connection_of_a_client_is_a_run_with_the_options_as_they_are_then(
    script, tmp_path
):
    model, events = script(bash("pwd; cat note"), "Done"), []
    (tmp_path / "note").write_text("inside")
    client = ClaudeSDKClient(principal=Principal(user="ann"), on_event=events.append)
    for options in (bypassing(), bypassing(cwd=tmp_path)):
        client.options = options
        async with client:
            await client.query("Go")
            await result_of(client.receive_response())
    assert model.requests[-1].tool_results == ["/workspace\ninside"]
    ends = [e for e in events if e["kind"] == "run.ended"]
    assert [(e["principal"]["user"], e["data"]["status"]) for e in ends] == [("ann", "done")] * 2


async def test_a_transport_that_is_no_sandbox_is_refused(script):
    script("Done")
    with pytest.raises(ConfigError, match="outside the sandbox"):
        ClaudeSDKClient(None, object())
    with pytest.raises(ConfigError, match="outside the sandbox"):
        await result_of(sdk.query(prompt="Go", transport=object()))
    with pytest.raises(ConfigError, match="give config, principal and on_event to that"):
        ClaudeSDKClient(None, spawn_claude_code_process(), principal=Principal(user="ann"))


@pytest.mark.engine
async def test_a_dropped_client_is_let_go_of_at_its_time_limit(script):
    script("Done")
    await ClaudeSDKClient(config=SandboxConfig(limits={"timeout": 3})).connect()
    store = RunStore(SandboxConfig().records)
    with anyio.fail_after(60):
        while store.find("last").status == "running" or runloop._endings:
            await anyio.sleep(0.1)
    assert (store.find("last").status, bool(store.find("last").audit_hash)) == ("timed_out", True)


@pytest.mark.engine
def test_every_way_in_works_under_trio_with_callbacks_on_the_programs_own_thread(script, tmp_path):
    script(ToolUse(LOOKUP, {"id": "1"}), "Done")
    calls, threads = [], {}

    def note(what):
        threads.setdefault(what, set()).add(threading.current_thread())
        return {}

    options = bypassing(
        mcp_servers=billing(calls),
        hooks={"PreToolUse": [hook(lambda _: note("hook"))]},
        stderr=lambda _: note("stderr"),
        extra_args={"debug-to-stderr": None},
    )

    async def main():
        results = [await result_of(sdk.query(prompt="Go", options=options))]
        async with ClaudeSDKClient(options) as client:
            await client.query("Go")
            results.append(await result_of(client.receive_response()))
        async with SandboxPool(None, options, size=1) as pool:
            await pool.ready()
            async with pool.acquire() as box:
                results.append(await ask(box, options=options))
        results += await run_batch([{"id": "a", "prompt": "Go"}], options=options)
        async with Sandbox() as box:
            with anyio.move_on_after(0.5):
                await box.exec(["sleep", "600"])
            await box.write_file("made", "text")
            assert (await box.changes()).files == ["made"]
        return [each.result for each in results]

    assert anyio.run(main, backend="trio") == ["Done"] * 4
    assert len(calls) == 4
    assert threads == {what: {threading.current_thread()} for what in ("hook", "stderr")}


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(notices, "_said_in_process", set())
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


@pytest.mark.engine
async def test_with_no_cwd_it_says_once_why_there_are_no_files_and_where_new_ones_went(
    script, warnings, cli, tmp_path
):
    script(bash("ls; echo work > made"), "Done")
    for _ in range(2):
        await result_of(sdk.query(prompt="Go", options=bypassing()))
    empty, copy = warnings()
    first = RunStore(SandboxConfig().records).list()[-1].id
    assert 'cwd="."' in empty
    assert f"`orchestrator apply {first} --to DIR`" in copy
    assert cli("apply", first, "--to", tmp_path).returncode == 0
    assert (tmp_path / "made").read_text() == "work\n"


@pytest.mark.engine
async def test_with_a_cwd_it_says_that_the_changes_are_in_a_copy(script, warnings, tmp_path):
    script(bash("echo work > made"), "Done")
    await result_of(sdk.query(prompt="Go", options=bypassing(cwd=tmp_path)))
    [copy] = warnings()
    assert "changed made in its sandbox" in copy and "--to" not in copy


@pytest.mark.engine
async def test_it_says_that_a_repositorys_settings_are_off_unless_the_program_chose(
    script, warnings, tmp_path
):
    script("Done")
    (tmp_path / ".mcp.json").write_text("{}")
    for sources, said in [([], 0), (["project"], 0), (None, 1)]:
        options = bypassing(cwd=tmp_path, setting_sources=sources)
        await result_of(sdk.query(prompt="Go", options=options))
        assert len(warnings()) == said
    assert ".mcp.json will not be loaded" in warnings()[0]


@pytest.mark.engine
async def test_nothing_is_said_of_files_to_those_who_use_none_or_have_a_sandbox(script, warnings):
    script(branches={"Chat": [ToolUse(LOOKUP, {"id": "1"}), "Done"], "Go": [bash(">a"), "Done"]})
    await result_of(sdk.query(prompt="Chat", options=bypassing(mcp_servers=billing([]))))
    async with Sandbox() as box:
        await ask(box)
    assert warnings() == []
