"""Caps as a run meets them: lowering, counting, waiting, cut streams and the end of the money."""

import asyncio
import json
import logging
import pickle
import threading
from datetime import timedelta

import httpx2
import pytest
from click.testing import CliRunner

from orchestrator.cli.spend import spend
from orchestrator.errors import Status
from orchestrator.gateway import purse
from orchestrator.principal import Principal
from orchestrator.records import ledger
from tests.gateway.rig import EVENTS, Rig, closing, opening, request, until

LONG = request(stream=True, max_tokens=128_000)


@pytest.fixture
def greedy(provider):
    """The provider writes as much as each request lets it."""

    async def answer(exchange):
        most = provider.seen[-1].body["max_tokens"]
        await exchange.respond(200, EVENTS, opening() + closing(output_tokens=most))

    provider.answer = answer
    return provider


@pytest.fixture
def paused(provider):
    """The provider begins each reply, and finishes once `resume` is set."""
    provider.resume, provider.hung_up = asyncio.Event(), asyncio.Event()

    async def answer(exchange):
        await exchange.start(200, EVENTS)
        await exchange.send(opening())
        watcher = asyncio.create_task(exchange.disconnected())
        watcher.add_done_callback(lambda task: task.cancelled() or provider.hung_up.set())
        await provider.resume.wait()
        watcher.cancel()
        await exchange.send(closing())
        await exchange.end()

    provider.answer = answer
    return provider


async def test_max_tokens_is_lowered_to_fit_and_then_the_run_ends(greedy):
    thinking = {"type": "enabled", "budget_tokens": 100_000}
    async with Rig(budget={"run_usd": 0.3}) as rig:
        replies = [await rig.post({**LONG, "thinking": thinking}) for _ in range(3)]
    (seen,) = greedy.seen
    assert 1024 <= seen.body["thinking"]["budget_tokens"] < seen.body["max_tokens"] < 15_000
    assert 0.25 < rig.gateway.cost_usd <= 0.3
    assert [reply.status_code for reply in replies] == [200, 429, 429]
    assert replies[1].json()["error"]["type"] == "billing_error"
    assert replies[1].headers["x-should-retry"] == "false"
    (limit,) = rig.limits
    assert limit.status is Status.BUDGET_REACHED
    assert "of $0.30 is spent" in str(limit)
    assert "budget.run_usd" in str(limit)
    assert pickle.loads(pickle.dumps(limit)).setting == "run_usd"


async def test_with_room_to_spare_a_request_is_left_alone(greedy):
    async with Rig(budget={"run_usd": 10}) as rig:
        await rig.post(LONG)
    assert [seen.body for seen in greedy.seen] == [LONG]
    assert (greedy.counted, rig.limits) == ([], [])


ADA, BOB = Principal(user="ada", tenant="acme"), Principal(user="bob", tenant="acme")
OTHER_ADA = Principal(user="ada", tenant="other")


@pytest.mark.parametrize(
    ("setting", "shares", "apart"),
    [
        ("user_usd_per_day", ADA, BOB),
        ("user_usd_per_month", ADA, OTHER_ADA),
        ("tenant_usd_per_day", BOB, OTHER_ADA),
        ("tenant_usd_per_month", BOB, OTHER_ADA),
    ],
)
async def test_a_cap_is_shared_by_whom_it_names(greedy, setting, shares, apart):
    statuses = []
    for principal in (ADA, shares, apart):
        async with Rig(principal, budget={setting: 0.2}) as rig:
            statuses.append((await rig.post(LONG)).status_code)
        assert all(f"budget.{setting}" in str(limit) for limit in rig.limits)
        assert all(limit.setting == setting for limit in rig.limits)
    assert statuses == [200, 429, 200]


async def test_a_groups_cap_is_shared_across_tenants(greedy):
    statuses = []
    for principal, group in [(ADA, "one"), (OTHER_ADA, "one"), (ADA, "two")]:
        async with Rig(principal, budget={"group": group, "group_usd": 0.2}) as rig:
            statuses.append((await rig.post(LONG)).status_code)
        assert all(limit.setting == "group_usd" for limit in rig.limits)
    assert statuses == [200, 429, 200]


async def test_what_was_spent_with_no_cap_counts_towards_a_later_one(greedy):
    async with Rig() as rig:
        await rig.post(LONG)
    async with Rig(budget={"user_usd_per_day": 2}) as rig:
        assert (await rig.post()).status_code == 429


@pytest.mark.parametrize(("count", "status"), [(3000, 200), (900_000, 429), (None, 429)])
async def test_a_pdf_fits_a_small_cap_only_by_the_providers_count(provider, count, status):
    provider.count = count
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    body = request([pdf], stream=True, metadata={"user_id": "u"})
    async with Rig(budget={"run_usd": 1}) as rig:
        assert (await rig.post(body)).status_code == status
    assert len(provider.seen) == (status == 200)
    assert [seen.body.keys() for seen in provider.counted] == [{"model", "messages"}]


async def test_a_request_waits_for_room_that_another_holds(paused, caplog):
    caplog.set_level(logging.INFO)
    budget = {"tenant_usd_per_day": 1}
    async with Rig(budget=budget) as one, Rig(budget=budget) as two, one.stream(LONG) as reply:
        waiting = asyncio.create_task(two.post(LONG))
        await until(lambda: "Waiting for other requests" in caplog.text)
        assert len(paused.seen) == 1
        assert one.balance() == (0, 1_000_000)
        paused.resume.set()
        await reply.aread()
        assert (await waiting).status_code == 200
    assert (one.balance(), two.limits) == ((1600, 0), [])


async def test_a_request_given_up_while_waiting_is_never_sent(paused, caplog):
    caplog.set_level(logging.INFO)
    async with Rig(budget={"run_usd": 1}) as rig, rig.stream(LONG):
        waiting = asyncio.create_task(rig.post(LONG))
        await until(lambda: "Waiting for other requests" in caplog.text)
        waiting.cancel()
        await until(lambda: rig.connections == 1)
    assert len(paused.seen) == 1


@pytest.mark.parametrize("cutter", ["container", "provider", "end of the run"])
async def test_a_cut_stream_is_charged_and_its_room_given_back(paused, cutter):
    async def break_off(exchange):
        await exchange.start(200, EVENTS)
        await exchange.send(opening())

    if cutter == "provider":
        paused.answer = break_off
    async with Rig(budget={"run_usd": 10}) as rig:
        async with rig.stream(LONG) as reply:
            events = reply.aiter_raw()
            assert await anext(events) == opening()
            if cutter == "end of the run":
                await rig.end_run()
            if cutter != "container":
                with pytest.raises(httpx2.RemoteProtocolError):  # the cut is not hidden
                    await anext(events)
        await until(lambda: cutter == "provider" or paused.hung_up.is_set())
    spent, reserved = rig.balance()
    assert 400 + 500 * 20 <= spent < 1_000_000
    assert (reserved, rig.gateway.cost_usd) == (0, spent / 1e6)
    assert rig.recorded("model.reply")[0]["complete"] is False


@pytest.mark.parametrize("tool", ["web_fetch", "web_search"])
async def test_leaving_does_not_hide_what_a_server_tool_cost(paused, tool):
    body = request(stream=True, tools=[{"type": f"{tool}_20250305", "name": tool}])
    async with Rig(budget={"run_usd": 3}, gateway={"allow": [tool]}) as rig:
        async with rig.stream(body):
            assert rig.balance() == (0, 3_000_000)
        await asyncio.sleep(0.1)
        paused.resume.set()
        await until(lambda: rig.recorded("model.reply"))
    assert rig.recorded("model.reply")[0]["complete"] is True


async def test_a_cost_above_the_reservation_is_charged_in_full_and_said(provider, caplog):
    reply = opening(input_tokens=500_000) + closing()
    provider.answer = lambda exchange: exchange.respond(200, EVENTS, reply)
    async with Rig(budget={"run_usd": 1}) as rig:
        assert [(await rig.post()).status_code for _ in range(2)] == [200, 429]
    assert rig.balance() == (2_000_400, 0)
    assert "a cap may be passed" in caplog.text


async def test_a_long_request_renews_its_reservation_and_is_cut_if_it_loses_it(paused, monkeypatch):
    monkeypatch.setattr(purse, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(ledger, "LEASE", timedelta(0))
    async with Rig(budget={"run_usd": 1}) as rig, rig.stream(LONG):
        monkeypatch.setattr(ledger, "LEASE", timedelta(hours=1))
        renewals, renew = [], ledger.Ledger.renew
        monkeypatch.setattr(ledger.Ledger, "renew", lambda *a: renewals.append(a) or renew(*a))
        await until(lambda: len(renewals) > 1)
        rig.ledger.collect_abandoned()
        assert rig.balance() == (0, 1_000_000)

        monkeypatch.setattr(ledger, "LEASE", timedelta(0))  # as if this process had been frozen
        await until(lambda: rig.ledger.collect_abandoned() or paused.hung_up.is_set())
    assert rig.balance() == (round(rig.gateway.cost_usd * 1e6), 0)


async def test_closing_at_any_moment_leaves_nothing_reserved(paused):
    for turns in range(0, 120, 8):
        async with Rig(budget={"run_usd": 10}) as rig:
            posting = asyncio.create_task(rig.post(LONG))
            for _ in range(turns):
                await asyncio.sleep(0)
            await rig.end_run()
            await asyncio.gather(posting, return_exceptions=True)
        assert rig.balance()[1] == 0


async def test_room_that_is_granted_as_the_run_ends_is_given_back(provider, monkeypatch):
    began, ending, reserve = threading.Event(), threading.Event(), ledger.Ledger.reserve

    def slowly(*arguments):
        began.set()
        ending.wait(60)
        return reserve(*arguments)

    monkeypatch.setattr(ledger.Ledger, "reserve", slowly)
    async with Rig(budget={"run_usd": 1}) as rig:
        posting = asyncio.create_task(rig.post(LONG))
        await until(began.is_set)
        asyncio.get_running_loop().call_later(0.02, ending.set)
        await rig.end_run()
        await asyncio.gather(posting, return_exceptions=True)
    spent, reserved = rig.balance()
    assert (provider.seen, spent, reserved) == ([], 0, 0)


async def test_closing_while_the_provider_is_dialled_ends_the_request(paused):
    for turns in range(30):
        async with Rig() as rig:
            posting = asyncio.create_task(rig.post(request()))
            while not rig.recorded("model.request"):
                await asyncio.sleep(0)
            for _ in range(turns):
                await asyncio.sleep(0)
            async with asyncio.timeout(20):
                await rig.end_run()
            assert rig.recorded("model.reply")
            await asyncio.gather(posting, return_exceptions=True)


async def test_a_made_up_length_cannot_be_charged_to_the_tenant(paused):
    async with Rig() as rig:
        posting = asyncio.create_task(rig.post(request(max_tokens=2**31 - 1)))
        await until(lambda: paused.seen or posting.done())
        await rig.end_run()
        await asyncio.gather(posting, return_exceptions=True)
    assert (rig.balance(), paused.seen) == ((0, 0), [])


async def test_spend_prints_the_ledger(provider, monkeypatch):
    def printed(*arguments):
        return CliRunner().invoke(spend, arguments, catch_exceptions=False).stdout

    for principal in (ADA, BOB, OTHER_ADA):
        async with Rig(principal, budget={"group": "nightly"}) as rig:
            await rig.post()
    monkeypatch.setenv("ORCHESTRATOR_BUDGET_TENANT_USD_PER_DAY", "200")
    table = [line.split()[1:] for line in printed("--tenant", "acme").splitlines()]
    assert table[1:4] == [
        ["tenant", "acme", "-", "$0.0016", "$0.00", "$200.00"],
        ["user", "acme", "ada", "$0.0008", "$0.00", "-"],
        ["user", "acme", "bob", "$0.0008", "$0.00", "-"],
    ]
    assert len(table) == 7
    (group,) = json.loads(printed("--groups", "--json"))
    assert (group["name"], group["spent_usd"]) == ("nightly", 0.0024)


async def test_nothing_with_a_cap_is_sent_while_the_ledger_is_broken(provider, caplog):
    async with Rig(budget={"run_usd": 1}) as rig:
        for old, new, status in [("spend_holds", "away", 502), ("away", "spend_holds", 200)]:
            with rig.run.database.begin() as connection:
                connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")
            assert (await rig.post()).status_code == status
    assert len(provider.seen) == 1
    assert rig.balance() == (800, 0)
    assert "records.url" in caplog.text
