"""The process's memory budget: who waits, who never does, who is stopped, and that all returns."""

import asyncio
import copy
import gc
import random
import threading
import weakref
from contextlib import ExitStack

import pytest

from orchestrator import Sandbox, SandboxConfig
from orchestrator.agent.process import AgentProcess
from orchestrator.config.base import GIB, MIB
from orchestrator.config.limits import Limits
from orchestrator.errors import LimitError
from orchestrator.wire import memory
from orchestrator.wire.memory import ALLOWANCE, Allocation, MemoryShare
from tests.gateway.conftest import provider  # noqa: F401
from tests.gateway.rig import Rig, request, until
from tests.support.local_guest import local_guest

LIMITS = Limits(host_memory=200 * MIB)


class Holder:
    """A sandbox that gives everything back when it is stopped."""

    def __init__(self, limits=LIMITS):
        self.account, self.errors, self.holds = MemoryShare(limits), [], ExitStack()
        self.account.stop_with(lambda error: (self.errors.append(str(error)), self.holds.close()))

    async def take(self, mib):
        await self.holds.enter_context(Allocation(self.account)).resize(int(mib * MIB))
        return self


def held():
    return sum(memory._budget.taken.copy().values())


async def waits(work):
    task = asyncio.ensure_future(work)
    await asyncio.wait([task], timeout=0.15)
    return None if task.done() else task


@pytest.fixture(autouse=True)
def own_budget(monkeypatch):
    monkeypatch.setattr(memory, "_budget", memory._Budget())


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE", 0.05)


@pytest.fixture
async def full():
    return [await Holder().take(100), await Holder().take(100)]


async def test_a_full_budget_makes_the_next_wait_until_some_is_given_back(full):
    waiting = await waits(Holder().take(10))
    assert waiting
    full[0].holds.close()
    await waiting
    assert held() == 110 * MIB


async def test_small_messages_pass_a_full_budget_and_the_sandboxs_own_requests(full):
    honest = Holder()
    requests = [await waits(honest.take(2)) for _ in range(6)]
    assert any(requests)
    assert not await waits(honest.take(0.5))
    for waiting in filter(None, requests):
        waiting.cancel()


async def test_small_messages_are_bounded_too(full):
    flooder, taken = Holder(), 0
    while not (waiting := await waits(flooder.take(0.25))):
        taken += MIB // 4
    waiting.cancel()
    assert ALLOWANCE // 2 < taken <= ALLOWANCE


async def test_the_hoarder_is_stopped_and_nobody_else(impatient):
    holders = [await Holder().take(mib) for mib in (60, 100, 40)]
    holders += await asyncio.gather(*(Holder().take(10) for _ in range(3)))
    assert [bool(holder.errors) for holder in holders] == [False, True] + [False] * 4
    assert "held 100 MiB of the 200 MiB" in holders[1].errors[0]
    assert "limits.host_memory" in holders[1].errors[0]


async def test_a_hoarder_gains_nothing_by_giving_way_a_drop_at_a_time(monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE", 0.5)
    hoarder, dripping, line = (
        await Holder().take(100),
        Allocation(MemoryShare(LIMITS)),
        Allocation(MemoryShare(LIMITS)),
    )
    await dripping.resize(90 * MIB)
    for mib in range(10, 20):  # each wait is shorter than the patience
        growing = await waits(line.resize((mib + 1) * MIB))
        dripping.shrink((99 - mib) * MIB)
        await (growing or asyncio.sleep(0))
    assert hoarder.errors


@pytest.mark.parametrize("wanted", [18, 5])
async def test_small_holders_take_turns_however_long_they_wait(impatient, wanted):
    holders = [await Holder().take(20) for _ in range(6)]
    waiting = await waits(Holder().take(wanted))
    holders[0].holds.close()
    await waiting
    assert not any(holder.errors for holder in holders)


@pytest.mark.parametrize("sizes", [[101], [60, 60]])
async def test_one_that_needs_more_than_half_is_itself_stopped(impatient, sizes):
    neighbour, greedy = await Holder().take(90), Holder()
    greedy.account.stop_with(greedy.errors.append)
    for mib in sizes[:-1]:
        await greedy.take(mib)
    with pytest.raises(LimitError, match=r"may have half\. Raise limits\.host_memory"):
        await greedy.take(sizes[-1])
    assert (len(greedy.errors), neighbour.errors) == (1, [])


async def test_raised_limits_raise_the_default_and_a_low_setting_stops_no_other(impatient):
    large = await Holder(Limits(message=256 * MIB)).take(2048)
    await Holder(Limits(host_memory=16 * MIB)).take(8)
    assert (held(), large.errors) == (2 * GIB + 8 * MIB, [])


def test_sandboxes_that_grow_bit_by_bit_on_many_loops_all_finish_within_the_budget(monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE", 3600)  # so a deadlock is not broken by a stop
    monkeypatch.setattr(memory, "_POLL_SECONDS", 0.001)
    peaks, finished = [], []

    async def grow(chance):
        with Allocation(MemoryShare(LIMITS)) as hold:
            for size in sorted(chance.randrange(100 * MIB) for _ in range(8)):
                await hold.resize(size)
                peaks.append(held())
                await asyncio.sleep(0)
        finished.append(hold)

    async def many(seed):
        async with asyncio.timeout(60):
            await asyncio.gather(*(grow(random.Random(100 * seed + n)) for n in range(25)))

    threads = [threading.Thread(target=asyncio.run, args=[many(seed)]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(finished), held()) == (100, 0)
    assert 100 * MIB < max(peaks) <= 200 * MIB


async def test_a_commands_output_waits_for_room_and_gives_it_back(full):
    async with local_guest(limits=LIMITS) as guest:
        process = await guest.spawn(["head", "-c", str(ALLOWANCE), "/dev/zero"])
        reading = asyncio.create_task(process.communicate(limit=GIB))
        await until(lambda: guest.memory._small > ALLOWANCE // 3)
        assert await waits(reading)
        assert (await (await guest.spawn(["echo"])).communicate(limit=9)).stdout == b"\n"
        full[0].holds.close()
        assert len((await reading).stdout) == ALLOWANCE
        assert (held(), guest.memory._small) == (100 * MIB, 0)


async def test_unread_streams_count_until_the_sandbox_ends():
    async with local_guest(limits=LIMITS) as guest:
        for _ in range(40):
            await guest.spawn(["yes"])
        await until(lambda: held() > 10 * MIB)
    assert held() == 0


async def test_a_message_counts_at_its_real_size_while_it_is_kept():
    line = """print('{"a": "\\\\u00e9", "b": "%s"}\\n{}' % ('x' * 10 * 2**20))"""
    async with local_guest(limits=LIMITS) as guest:
        agent = AgentProcess(await guest.spawn([guest.python, "-c", line]), GIB, print)
        kept = [message async for message, _ in agent.messages()]
        assert 10 * MIB < held() < 11 * MIB
        assert copy.deepcopy(kept) == kept
        kept.clear()
        assert held() == 0


@pytest.mark.parametrize("in_a_cycle", [True, False])
async def test_garbage_is_collected_at_the_end_only_if_messages_are_left(in_a_cycle, monkeypatch):
    timers = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    line = """print('{"a": "%s"}' % ('x' * 20 * 2**20))"""
    async with local_guest(limits=LIMITS) as guest:
        agent = AgentProcess(await guest.spawn([guest.python, "-c", line]), GIB, print)
        kept = [message async for message, _ in agent.messages()]
    gc.disable()
    try:
        message, full_collections = weakref.ref(kept[0]), gc.get_stats()[2]["collections"]
        kept += [kept] * in_a_cycle
        del kept
        assert bool(message()) == in_a_cycle
        for timer in timers:
            timer.function()
        assert message() is None
        assert gc.get_stats()[2]["collections"] == full_collections + in_a_cycle
    finally:
        gc.enable()


async def test_a_large_model_request_waits_unsent_while_small_ones_pass(provider, full):  # noqa: F811
    async with Rig(limits=LIMITS) as rig:
        large = await waits(rig.post(request("x" * ALLOWANCE, stream=True)))
        assert (await rig.post()).status_code == 200
        assert len(provider.seen) == 1
        full[0].holds.close()
        assert (await large).status_code == 200
    assert held() == 100 * MIB


@pytest.mark.engine
async def test_a_sandbox_that_is_stopped_keeps_its_work(impatient):
    box = Sandbox(SandboxConfig(limits={"host_memory": "16m"}))
    with pytest.raises(LimitError, match=r"limits\.host_memory"):
        async with box:
            await box.exec(["sh", "-c", "echo saved > work; head -c 9000000 /dev/zero; sleep 99"])
    assert (box.status, (await box.changes()).files) == ("limit_reached", ["work"])
    assert held() == 0
