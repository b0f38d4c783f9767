import asyncio
import json
import os
import re
import subprocess
import sys

import pytest

from orchestrator import ConfigError, LimitError, Principal, Sandbox, SandboxConfig, SandboxPool
from orchestrator.backends.docker import engine
from orchestrator.run import runloop
from orchestrator.testing import ToolUse
from tests.support.agents import LOOKUP, ask, bash, billing, bypassing, hook

pytestmark = pytest.mark.engine

PRESET = {"type": "preset", "preset": "claude_code"}


def idle(pool):
    return [spare.container for spare in pool._idle]


async def inside(guest, argv):
    async def run():
        return await (await guest.spawn(argv)).communicate(limit=2**16)

    return await runloop.call(run())


async def agent_pids(guest):
    return (await inside(guest, ["sh", "-c", "grep -lax claude /proc/[0-9]*/comm"])).stdout


@pytest.mark.parametrize("ahead", [True, False], ids=["loaded ahead", "given at acquire"])
async def test_a_warm_run_sends_the_model_what_a_cold_one_does(script, tmp_path, ahead):
    (tmp_path / "CLAUDE.md").write_text("Always rhyme.")
    model, options = script("Done"), bypassing(system_prompt=PRESET)
    async with Sandbox(workspace=tmp_path) as box:
        await ask(box, options=options)
    async with SandboxPool(None, options, size=1, workspace=tmp_path if ahead else None) as pool:
        await pool.ready()
        await asyncio.sleep(1)  # long enough for a binary that does not wait to look round
        waiting = await agent_pids(idle(pool)[0].guest)
        async with pool.acquire(workspace=tmp_path) as box, box.client(options) as client:
            await client.query("Go")
            assert [m async for m in client.receive_response()][-1].result == "Done"
            assert waiting and await agent_pids(box._live.container.guest) == waiting
    ids = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
    cold, warm = (
        ids.sub("", json.dumps({**request.body, "metadata": None}, indent=1))
        for request in model.requests
    )
    assert "Always rhyme." in cold
    assert "Recent commits" in cold
    assert warm.splitlines() == cold.splitlines()


async def test_nothing_of_one_task_reaches_the_next(script):
    leave = "touch /workspace/left /tmp/left ~/left; (setsid sleep 777 >/dev/null 2>&1 &)"
    look = "ls /workspace/left /tmp/left ~/left 2>/dev/null; grep -lx sleep /proc/[0-9]*/comm"
    script(bash(leave), ToolUse(LOOKUP, {"id": "1"}), "Done")
    calls, seen, events = ([[], []] for _ in range(3))
    options = [
        bypassing(mcp_servers=billing(calls[n]), hooks={"PreToolUse": [hook({}, seen[n])]})
        for n in range(2)
    ]
    deny = {"rules": [{"tool": LOOKUP, "decision": "deny"}]}
    async with SandboxPool(None, options[0], size=1) as pool:
        await pool.ready()
        ann = {"principal": Principal(user="ann"), "on_event": events[0].append}
        async with pool.acquire(policy=deny, budget={"run_usd": 50}, **ann) as first:
            await ask(first, options=options[0])
            assert len((await first.exec(["sh", "-c", look])).stdout.split()) == 4
        await pool.ready()
        async with pool.acquire(principal=Principal(user="bob"), on_event=events[1].append) as box:
            assert (await box.exec(["sh", "-c", look])).stdout == ""
            assert box.cost_usd == 0
            await ask(box, options=options[1])
    assert calls == [[], [{"id": "1"}]]
    assert [len(each) for each in seen] == [2, 2]
    assert [{e["principal"]["user"] for e in each} for each in events] == [{"ann"}, {"bob"}]


async def test_a_budget_given_at_acquire_holds_for_that_run_only(script):
    script("Done")
    async with SandboxPool(None, bypassing(), size=2) as pool:
        await pool.ready()
        with pytest.raises(LimitError, match="run_usd"):
            async with pool.acquire(budget={"run_usd": 0}) as box:
                await ask(box)
        async with pool.acquire() as box:
            assert (await ask(box)).result == "Done"


async def test_an_unclaimed_sandbox_reaches_nothing(script):
    model = script("Done")
    body = {
        "model": "claude-haiku-4-5",
        "max_tokens": 1,
        "messages": [{"role": "user", "content": "a"}],
    }
    curl = 'curl -sf "$ANTHROPIC_BASE_URL/v1/messages" -H content-type:application/json -d "$0"'
    argv = ["sh", "-c", curl, json.dumps(body)]
    async with SandboxPool(size=1) as pool:
        await pool.ready()
        unclaimed = await inside(idle(pool)[0].guest, argv)
        assert (unclaimed.exit_code != 0, model.requests) == (True, [])
        async with pool.acquire() as box:
            assert "Done" in (await box.exec(argv)).stdout


async def test_a_dead_sandbox_is_replaced_and_closing_removes_the_rest(script):
    script()
    api = engine.connect().api
    async with SandboxPool(size=1) as pool:
        await pool.ready()
        [dead] = idle(pool)
        api.kill(dead.launched.isolation.container)
        await runloop.call(dead.guest.wait_ended())
        await asyncio.sleep(0.1)
        await pool.ready()
        [fresh] = idle(pool)
        assert fresh is not dead
    assert not api.containers(all=True, filters={"id": fresh.launched.isolation.container})


async def test_other_options_get_their_own_agent_and_an_empty_pool_does_not_queue(script):
    model = script("Done")
    async with SandboxPool(None, bypassing(system_prompt="for the pool"), size=1) as pool:
        await pool.ready()
        async with pool.acquire() as first, pool.acquire() as second:
            for box in (first, second):
                await ask(box, options=bypassing(system_prompt="for the client"))
    assert ["for the client" in json.dumps(r.body) for r in model.requests] == [True, True]


async def test_ready_raises_what_keeps_the_pool_from_filling():
    async with SandboxPool(SandboxConfig(runtime="absent"), size=2) as pool:
        with pytest.raises(ConfigError, match="no runtime 'absent'"):
            await pool.ready()


@pytest.mark.filterwarnings("ignore:.*use of fork")
async def test_a_forked_child_is_told_to_open_its_own():
    async def refusals():
        found = 0
        for use in (pool.acquire().__aenter__, lambda: box.exec(["true"])):
            try:
                await use()
            except ConfigError as error:
                found += "before a fork" in str(error)
        return found

    async with SandboxPool(size=1) as pool, pool.acquire() as box:
        await pool.ready()
        if not (child := os.fork()):
            try:
                os._exit(asyncio.run(refusals()))
            finally:
                os._exit(0)
        _, status = await asyncio.to_thread(os.waitpid, child, 0)
        assert os.waitstatus_to_exitcode(status) == 2
        assert (await box.exec(["true"])).exit_code == 0


def test_a_forked_child_can_leave_its_parents_pool():
    program = """
import asyncio, os, signal
from orchestrator import SandboxPool

pool, loop = SandboxPool(size=1), asyncio.new_event_loop()
loop.run_until_complete(pool.__aenter__())
if (child := os.fork()) == 0:
    signal.alarm(10)
    asyncio.run(pool.__aexit__())
    os._exit(0)
print(os.waitpid(child, 0)[1])
loop.run_until_complete(pool.ready())
loop.run_until_complete(pool.__aexit__())
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"0\n"
