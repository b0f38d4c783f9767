"""A taken-over guest cannot crash, hang or starve the host, or take it past a memory bound.

The size limits are an eighth of the defaults, to be quick. FULL_SIZE=1 uses the defaults, and
with `-s` each test prints what it measured.
"""

import asyncio
import ctypes
import gc
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, ProcessError

from orchestrator import OrchestratorError, Sandbox, SandboxConfig, query
from orchestrator.records.runs import RunStore
from orchestrator.wire import memory, programs
from orchestrator.workspace import dialogue
from tests.gateway.rig import until
from tests.proof import turncoat
from tests.proof.leaks import nothing_left
from tests.support.agents import ask, bash, bypassing, hook

pytestmark = pytest.mark.engine

SHRINK = 1 if os.environ.get("FULL_SIZE") else 8
MESSAGE = SandboxConfig().limits.message // SHRINK
REQUEST = SandboxConfig().gateway.request_size // SHRINK
BUDGET = 2**30 // SHRINK
LONGEST_STALL = 10  # seconds, of a neighbour's command: the product's promise, not a speed test

BROKE = "sandbox_failed", "broke the wire protocol"
LOST = "sandbox_failed", "connection to the sandbox was lost"
EXITED = "failed", "without a result"
TIMED_OUT = "timed_out", "limits.timeout"
ENDINGS = {
    "wire_huge_frame": BROKE,
    "wire_cut_mid_frame": LOST,
    "wire_endless_empty_frames": LOST,
    "wire_ignores_flow_control": ("sandbox_failed", "more data than it had credit for"),
    "wire_forges_credit": BROKE,
    "wire_thousands_of_full_streams": LOST,
    "wire_opens_streams_and_never_reads": ("sandbox_failed", "without reading the answers"),
    "wire_falls_silent": TIMED_OUT,
    "agent_endless_line": ("limit_reached", "limits.message"),
    "agent_deep_json": ("failed", "nested more than"),
    "agent_too_many_values": ("failed", "values"),
    "agent_thousands_of_callbacks_and_never_reads": EXITED,
    "agent_callbacks_of_many_values": EXITED,
    "agent_endless_stderr": EXITED,
    "agent_largest_of_everything_at_once": ("limit_reached", "limits.host_memory"),
}


def bound_mib(budget, sandboxes):
    """As docs/reference/checkpoints.md states it."""
    return (budget + 12 * MESSAGE) // 2**20 + 32 * sandboxes


def shrunk(timeout=600, budget=BUDGET):
    limits = {"message": MESSAGE, "host_memory": budget, "timeout": timeout}
    return SandboxConfig(limits=limits, gateway={"request_size": REQUEST})


@pytest.fixture(autouse=True)
def less_patience(monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE", memory.PATIENCE / SHRINK)


def hand_over(monkeypatch, attack):
    source, honest = Path(turncoat.__file__).read_text(), programs.source
    source += f"\nLARGEST_MESSAGE, LARGEST_REQUEST = {MESSAGE}, {REQUEST}\n"
    turn = f"\nexec({source!r}, other := {{}})\n"
    turn += f"other['take_over'](FirstProcess, {attack!r}, {source!r})"
    monkeypatch.setattr(
        programs, "source", lambda name: honest(name) + (turn if name.endswith(".main") else "")
    )


def memory_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def reset_peak():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mib("VmRSS")


async def converse(config):
    """The worst program to be attacked: its hook never answers, and it is slow to read."""

    async def never(*_):
        await asyncio.Event().wait()

    options = ClaudeAgentOptions(hooks={"PreToolUse": [HookMatcher(hooks=[never])]}, stderr=len)
    pauses = iter([24 / SHRINK])
    async for _ in query(prompt="Hello", options=options, config=config):
        await asyncio.sleep(next(pauses, 0))


@pytest.mark.parametrize("attack", ENDINGS)
async def test_the_host_outlasts(attack, monkeypatch, script):
    script()
    status, reason = ENDINGS[attack]
    # Streams and values do not shrink, and those attacks are to meet their own guards.
    budget = BUDGET if reason == "limits.host_memory" else max(BUDGET, 2**29)
    config = shrunk(1 if status == "timed_out" else 120, budget)
    if status == "timed_out":
        monkeypatch.setattr(dialogue, "PATIENCE", 0.5)  # or the last save waits a minute
    async with nothing_left(), Sandbox() as neighbour:
        hand_over(monkeypatch, attack)
        start, began, worst = reset_peak(), time.monotonic(), 0
        victim = asyncio.create_task(converse(config))
        while not victim.done():
            asked = time.monotonic()
            assert (await neighbour.exec(["echo", "alive"])).stdout == "alive\n"
            worst = max(worst, time.monotonic() - asked)
            await asyncio.wait([victim], timeout=0.2)
        growth = memory_mib("VmHWM") - start
        print(f"\n{attack}: {growth} MiB, {time.monotonic() - began:.1f} s, stall {worst:.1f} s")
        with pytest.raises((OrchestratorError, ProcessError)):
            await victim
        record = RunStore(config.records).find("last")
    assert record.status == status, record.error
    assert reason in record.error
    assert growth < bound_mib(budget // 2, 1)
    assert worst < LONGEST_STALL
    assert not memory._budget.taken


@pytest.mark.parametrize(
    "attack",
    ["agent_endless_line", "agent_too_many_values", "agent_largest_of_everything_at_once"],
)
async def test_little_is_left_in_cycles_that_the_budget_does_not_count(attack, monkeypatch, script):
    """That count decides whether the end of a run is followed by a garbage collection."""
    script()
    shares, close = [], memory.MemoryShare.close
    monkeypatch.setattr(memory.MemoryShare, "close", lambda s: (shares.append(s), close(s)))
    monkeypatch.setattr(memory.MemoryShare, "_collect", lambda _: None)
    budget = BUDGET if ENDINGS[attack][1] == "limits.host_memory" else max(BUDGET, 2**29)
    hand_over(monkeypatch, attack)
    gc.collect()
    gc.disable()
    try:
        with suppress(OrchestratorError):
            await converse(shrunk(120, budget))
        counted = sum(share._large for share in shares)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        left = {id(each): each for each in [*gc.garbage, *gc.get_referents(*gc.garbage)]}
        assert shares
        assert sum(map(sys.getsizeof, left.values())) < counted + MESSAGE // 2
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@pytest.mark.parametrize("attack", ["agent_hoards", "agent_largest_of_everything_at_once"])
async def test_many_at_once_share_one_bound_beside_honest_work(attack, monkeypatch, script):
    """The honest run's messages fit its allowance, and its command's output does not."""
    script(bash("echo done > work"), "Done")
    hostile, seen, large = 6, [], memory.ALLOWANCE
    options = bypassing(hooks={"PreToolUse": [hook({}, seen)]})
    async with nothing_left(), Sandbox(shrunk()) as honest:
        hand_over(monkeypatch, attack)
        start = reset_peak()
        attackers = [asyncio.create_task(converse(shrunk())) for _ in range(hostile)]
        await until(lambda: sum(memory._budget.taken.copy().values()) > BUDGET * 0.7)
        began = time.monotonic()
        assert (await ask(honest, "Go", options)).result == "Done"
        small = time.monotonic() - began
        assert len((await honest.exec(["head", "-c", str(large), "/dev/zero"])).stdout) == large
        done = time.monotonic() - began
        await until(lambda: any(attacker.done() for attacker in attackers))
        await asyncio.wait(attackers, timeout=60 if SHRINK == 1 else 0)
        growth = memory_mib("VmHWM") - start
        for attacker in attackers:
            attacker.cancel()
        endings = await asyncio.gather(*attackers, return_exceptions=True)
    stopped = sum("limits.host_memory" in str(ending) for ending in endings)
    print(f"\n{hostile} {attack}: {growth} MiB, {stopped} stopped, {small:.1f} s, {done:.1f} s")
    assert (honest.status, len(seen)) == ("done", 1)
    assert stopped
    assert growth < bound_mib(BUDGET, hostile + 1)
    assert not memory._budget.taken
