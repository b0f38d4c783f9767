"""Caps against a provider that keeps its own bill: most of a cap is usable, and none is passed."""

import re

import pytest

from tests.gateway.rig import EVENTS, MARKER, Rig, closing, count, event, opening, request, until

SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


def conversation(turns, **fields):
    """20,000 tokens, and 2,000 more each turn. As in Claude Code, the last text is marked."""
    messages = [{"role": "user", "content": "word" * 20_000}]
    for _ in range(turns):
        messages.append({"role": "assistant", "content": "word" * 480})
        messages.append({"role": "user", "content": "word" * 1480})
    last = {"type": "text", "text": messages[-1]["content"], "cache_control": MARKER}
    messages[-1]["content"] = [last]
    return request(messages=messages, **{"max_tokens": 128_000, "stream": True, **fields})


@pytest.fixture
def biller(provider):
    """Caches each prompt, and cannot count tokens. From `dearest_from` on, it does its worst."""
    provider.billed, provider.cached, provider.timeouts, provider.dearest_from = 0, 0, 0, 10**6

    async def answer(exchange):
        body, worst = provider.seen[-1].body, len(provider.seen) > provider.dearest_from
        tokens = count(body)
        read, output = (0, body["max_tokens"]) if worst else (min(provider.cached, tokens), 500)
        provider.cached = tokens
        cost = read * 0.2 + (tokens - read) * 5 + output * 20
        provider.billed += cost * (1.1 if worst else 1) / 1e6
        if provider.timeouts:
            provider.timeouts -= 1
            return await exchange.respond(504, [], b"Gateway Timeout")
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": tokens - read}
        start = opening(input_tokens=0, inference_geo="us" if worst else "global", **usage)
        return await exchange.respond(200, EVENTS, start + closing(output_tokens=output))

    provider.answer = answer
    return provider


async def talk(rig):
    turns = 0
    while (await rig.post(conversation(turns))).status_code == 200:
        turns += 1
    return turns


async def test_most_of_a_cap_is_usable_with_no_token_counting(biller):
    async with Rig(budget={"run_usd": 5}) as rig:
        turns = await talk(rig)
    assert 0.74 * 5 <= biller.billed <= 5
    assert rig.gateway.cost_usd == pytest.approx(biller.billed, abs=0.001)

    (limit,) = rig.limits
    said = re.search(r"\$([\d.]+) of \$5.00 is spent, .* needs \$([\d.]+) of room", str(limit))
    spent, needed = map(float, said.groups())
    assert spent == rig.gateway.cost_usd
    a_miss = (count(conversation(turns)) * 5.5 + 2048 * 22) / 1e6
    assert max(a_miss, 5 - spent) < needed < 1.05 * a_miss


@pytest.mark.parametrize(("cap", "turn"), [(5, 0), (5, 10), (2, 25), (2, 35), (2, 40)])
async def test_the_cap_holds_whenever_the_cache_starts_to_miss(biller, cap, turn):
    biller.dearest_from = turn
    async with Rig(budget={"run_usd": cap}) as rig:
        assert await talk(rig) > turn
    assert biller.billed <= rig.gateway.cost_usd + 1e-9 <= cap + 1e-9


async def test_a_count_is_not_used_under_other_betas(biller):
    async with Rig(budget={"run_usd": 50}) as rig:
        for beta in ("a", "a", "b"):
            await rig.post(conversation(0), headers={"anthropic-beta": beta})
    first, same, other = (found["reserved_usd"] for found in rig.recorded("model.request"))
    assert same < first == other


@pytest.fixture
def at_once(monkeypatch):
    """Leaves time out of what a lost request is charged: it is taken to have written 500 tokens."""
    monkeypatch.setattr("orchestrator.guard.model.quote.Quote.output_after", lambda *_: 500)


@pytest.mark.parametrize("missed", [False, True])
async def test_a_timeout_is_charged_one_cache_miss_however_often_it_is_retried(
    biller, at_once, missed
):
    async with Rig(budget={"run_usd": 5}) as rig:
        await rig.post(conversation(39))
        biller.timeouts, biller.cached = 10, 0 if missed else biller.cached
        statuses = [(await rig.post(conversation(40))).status_code for _ in range(11)]
    assert statuses == [504] * 10 + [200]
    _, first, *retries, _ = (found["cost_usd"] for found in rig.recorded("model.reply"))
    assert 0.55 < first < 0.62
    assert all(0.03 < cost < 0.06 for cost in retries)
    assert biller.billed <= rig.gateway.cost_usd


@pytest.mark.parametrize("change", ["no marker", "new text", "a thinking budget", "no cache"])
async def test_a_retry_that_the_cache_may_not_serve_is_charged_in_full(provider, at_once, change):
    bodies = [conversation(0), conversation(0)]
    for number, body in enumerate(bodies):
        (block,) = body["messages"][0]["content"]
        if change == "no marker":
            block["cache_control"] = None
        elif change == "new text":
            block["text"] += str(number)
        elif change == "a thinking budget":
            body["thinking"] = {"type": "enabled", "budget_tokens": 100_000}
    async with Rig() as rig:
        if change == "no cache":
            plain = opening(input_tokens=20_000) + closing()
            provider.answer = lambda exchange: exchange.respond(200, EVENTS, plain)
            await rig.post(bodies[0])
        provider.answer = lambda exchange: exchange.respond(504, [], b"")
        for body in bodies:
            await rig.post(body)
    *_, first, second = (found["cost_usd"] for found in rig.recorded("model.reply"))
    assert first == second > 20_000 * 5.5e-6


@pytest.fixture
def searcher(provider):
    """Makes every search at once, and then runs all ten rounds to their full length."""

    async def answer(exchange):
        body = provider.seen[-1].body
        searches, output = body["tools"][0]["max_uses"], body["max_tokens"]
        read = sum(count(body) + n * output + bool(n) * searches * 20_000 for n in range(10))
        end = closing(
            cache_creation_input_tokens=read,
            output_tokens=10 * output,
            server_tool_use={"web_search_requests": searches},
        )
        await exchange.respond(200, EVENTS, opening(input_tokens=0, inference_geo="us") + end)

    provider.answer = answer
    return provider


@pytest.mark.parametrize(
    ("cap", "asked", "searches"), [(100, 8, 8), (5, 8, 2), (2.5, 8, 1), (100, None, 10), (5, 99, 2)]
)
async def test_a_web_search_is_made_to_fit_the_cap(searcher, cap, asked, searches):
    body = request(stream=True, max_tokens=128_000, tools=[{**SEARCH, "max_uses": asked}])
    async with Rig(budget={"run_usd": cap}, gateway={"allow": ["web_search"]}) as rig:
        await rig.post(body)
    reserved = rig.recorded("model.request")[0]["reserved_usd"]
    assert searcher.seen[0].body["tools"][0]["max_uses"] == searches
    assert (
        0.75 * reserved
        < rig.gateway.cost_usd
        <= reserved
        <= min(cap, 12.1 if asked is None else 10.1)
    )


async def test_a_web_search_that_does_not_fit_is_refused_and_the_run_goes_on(provider):
    async with Rig(budget={"run_usd": 1}, gateway={"allow": ["web_search"]}) as rig:
        refused = await rig.post(request(stream=True, tools=[SEARCH]))
        twice = await rig.post(request(stream=True, tools=[SEARCH, SEARCH]))
        assert provider.seen == []
        assert (await rig.post()).status_code == 200
    assert "$0.00 of $1.00 is spent, and the next web search needs $1." in refused.text
    assert "defined twice" in twice.text
    assert rig.limits == []


async def test_a_web_search_that_is_cut_is_charged_for_the_searches_it_began(provider, at_once):
    async def break_off(exchange):
        begun = {"type": "server_tool_use", "name": "web_search"}
        await exchange.start(200, EVENTS)
        await exchange.send(opening() + event("content_block_start", content_block=begun))

    provider.answer = break_off
    body = request(stream=True, tools=[SEARCH])
    async with Rig(gateway={"allow": ["web_search"]}) as rig, rig.stream(body):
        await until(lambda: rig.recorded("model.reply"))
    assert 0.01 + 20_000 * 5.5e-6 < rig.gateway.cost_usd < 0.2
