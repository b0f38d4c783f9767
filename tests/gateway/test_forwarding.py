"""What reaches the provider, and what comes back."""

import asyncio
import gc
import gzip
import json
import socket

import anthropic
import pytest

from orchestrator.errors import Status
from orchestrator.gateway import relay
from orchestrator.guard.model.routes import environment
from orchestrator.guard.model.screen import Screened
from orchestrator.testing import Failure, Reply
from tests.gateway.rig import EVENTS, KEY, Rig, closing, event, opening, request, until


def official_client(rig):
    variables = environment(rig.port)
    return anthropic.AsyncAnthropic(
        base_url=variables["ANTHROPIC_BASE_URL"],
        api_key=variables["ANTHROPIC_API_KEY"],
        max_retries=0,
        http_client=rig.client,
    )


async def test_the_official_client_works_streaming_and_not(script):
    model = script(Reply(["Hi"], input_tokens=1000, output_tokens=50))
    async with Rig() as rig:
        client = official_client(rig)
        whole = await client.messages.create(**request())
        async with client.messages.stream(**request()) as stream:
            streamed = await stream.get_final_message()
        count = await client.messages.count_tokens(
            model=whole.model, messages=request()["messages"]
        )
    assert whole.content[0].text == streamed.content[0].text == "Hi"
    assert count.input_tokens > 0
    keys = {seen.headers["x-api-key"] for seen in model.requests}
    assert keys == {model.environment["ANTHROPIC_API_KEY"]}
    assert rig.gateway.cost_usd == 0.01  # twice $0.004 and $0.001; counting is free
    assert rig.balance() == (10_000, 0)
    assert [reply["cost_usd"] for reply in rig.recorded("model.reply")] == [0.005, 0.005]


async def test_the_official_client_redeems_a_refusals_credit(script):
    refusal = Reply(["Well"], thinking="Hm", refusal="bio")
    model = script(lambda seen: "Hi" if "fallback_credit_token" in seen.body else refusal)
    asked = request(betas=["fallback-credit-2026-07-01"])
    async with Rig() as rig:
        messages = official_client(rig).beta.messages
        async with messages.stream(**asked) as stream:
            refused = await stream.get_final_message()
        token = refused.stop_details.fallback_credit_token
        retried = await messages.create(**asked, fallback_credit_token=token)
    assert [block.type for block in refused.content] == ["thinking", "text"]
    assert (refused.stop_reason, retried.content[0].text) == ("refusal", "Hi")
    assert model.requests[-1].body["fallback_credit_token"] == token


@pytest.mark.parametrize(("status", "kind"), [(429, "rate_limit_error"), (529, "overloaded_error")])
async def test_the_official_client_sees_the_providers_errors(script, status, kind):
    script(Failure(status, kind, "Slow down", headers={"retry-after": "7"}))
    async with Rig() as rig:
        with pytest.raises(anthropic.APIStatusError) as raised:
            await official_client(rig).messages.create(**request())
    assert raised.value.status_code == status
    assert raised.value.body["error"] == {"type": kind, "message": "Slow down"}
    assert raised.value.response.headers["retry-after"] == "7"


@pytest.mark.parametrize("status", [400, 429, 500, 529])
async def test_an_error_passes_byte_for_byte_and_is_free(provider, status):
    body = b'{ "type":"error",  "error": {"message": "caf\xc3\xa9"} }'
    headers = {"anthropic-ratelimit-tokens-remaining": "0", "x-should-retry": "true"}
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    provider.answer = lambda exchange: exchange.respond(status, raw, body)
    async with Rig(budget={"run_usd": 1}) as rig:
        reply = await rig.post()
    assert (reply.status_code, reply.content) == (status, body)
    assert headers.items() <= dict(reply.headers).items()
    assert rig.balance() == (0, 0)
    assert rig.limits == []


async def test_each_event_arrives_before_the_provider_sends_the_next(provider):
    pieces = [opening(), event("ping"), b": comment\n\n", closing()]
    arrived = asyncio.Semaphore(0)

    async def answer(exchange):
        await exchange.start(200, EVENTS)
        for piece in pieces:
            await exchange.send(piece)
            await arrived.acquire()
        await exchange.end()

    provider.answer = answer
    received = []
    async with Rig() as rig, rig.stream() as reply:
        async for chunk in reply.aiter_raw():
            received.append(chunk)
            arrived.release()
    assert received == pieces


async def test_the_body_is_sent_as_it_came_and_only_listed_headers_are(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url + "/prefix/")
    data = json.dumps(request("h\u00e9llo"), indent=3).encode()
    passed = {"anthropic-beta": "a,b", "anthropic-version": "2023-06-01", "anthropic-new": "1"}
    dropped = ["authorization", "cookie", "anthropic-workspace-id", "x-forwarded-host", "host"]
    headers = {**passed, **dict.fromkeys([*dropped, "x-api-key", "content-type"], "planted")}
    async with Rig() as rig:
        await rig.client.post("/v1/messages?beta=true", content=data, headers=headers)
    (seen,) = provider.seen
    assert (seen.target, seen.data) == ("/prefix/v1/messages?beta=true", data)
    assert passed.items() <= seen.headers.items()
    assert "planted" not in seen.headers.values()
    assert seen.headers["x-api-key"] == KEY


async def test_a_key_that_the_provider_echoes_stays_on_the_host(provider):
    async def answer(exchange):
        echo = [(b"x-echo", KEY.encode()), (KEY.encode(), b"1"), (b"set-cookie", b"session=1")]
        await exchange.start(401, [*echo, (b"request-id", KEY.encode())])
        for piece in (f"bad key {KEY[:9]}", f"{KEY[9:]}!"):
            await exchange.send(piece.encode())
            await asyncio.sleep(0.02)
        await exchange.end()

    provider.answer = answer
    async with Rig() as rig:
        reply = await rig.post()
    assert reply.text == f"bad key {'*' * len(KEY)}!"
    assert KEY not in str(reply.headers.raw) + str(rig.events)
    assert "set-cookie" not in reply.headers


async def test_a_stand_in_key_is_not_masked_out_of_what_the_model_writes(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    provider.answer = lambda exchange: exchange.respond(200, EVENTS, b": run pytest\n\n")
    async with Rig() as rig:
        assert (await rig.post()).text == ": run pytest\n\n"


async def test_a_timeout_on_the_way_passes_through_but_is_not_free(provider):
    provider.answer = lambda exchange: exchange.respond(504, [], b"Gateway Timeout")
    async with Rig() as rig:
        assert (await rig.post(request())).status_code == 504
    assert rig.balance()[0] > 1000 * 20


async def test_a_compressed_reply_is_still_masked_and_metered(provider):
    body = gzip.compress(opening() + event("ping", note=KEY) + closing())
    headers = [*EVENTS, (b"content-encoding", b"gzip")]
    provider.answer = lambda exchange: exchange.respond(200, headers, body)
    async with Rig() as rig:
        reply = await rig.post()
    assert "message_stop" in reply.text
    assert KEY not in reply.text
    assert rig.balance() == (800, 0)


async def test_a_redirect_is_neither_followed_nor_shown(provider):
    location = [(b"location", f"{provider.url}/elsewhere".encode())]
    provider.answer = lambda exchange: exchange.respond(307, location)
    async with Rig() as rig:
        reply = await rig.post()
    assert [seen.target for seen in provider.seen] == ["/v1/messages"]
    assert "gateway.base_url" in reply.text
    assert "location" not in reply.headers


async def test_a_provider_that_cannot_be_reached_is_a_free_502(provider, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        async with Rig(gateway={"base_url": url}, budget={"run_usd": 1}) as rig:
            replies = [await rig.post(), await rig.post()]
    assert [reply.status_code for reply in replies] == [502, 502]
    assert rig.balance() == (0, 0)
    assert caplog.text.count(f"the provider at {url} was not reached") == 2


async def test_a_container_that_stops_reading_loses_its_request(provider, monkeypatch):
    monkeypatch.setattr(relay, "STALL_SECONDS", 0.2)
    sent = 0

    async def answer(exchange):
        nonlocal sent
        await exchange.start(200, EVENTS)
        await exchange.send(opening())
        while True:
            await exchange.send(b":" + b"x" * 2**20 + b"\n")
            sent += 1

    provider.answer = answer
    async with Rig(budget={"run_usd": 1}) as rig, rig.stream():
        await until(lambda: rig.recorded("model.reply"))
    assert sent < 64  # what the sockets hold: the gateway itself stores nothing up
    assert rig.balance()[1] == 0


@pytest.mark.parametrize("ending", ["whole", "container leaves", "provider breaks off", "no room"])
async def test_a_body_is_freed_when_its_request_ends_and_not_by_a_later_collection(
    provider, ending
):
    """What it was counted as is given back at once, so a container could pile such bodies up."""

    async def begin(exchange):
        await exchange.start(200, EVENTS)
        await exchange.send(opening())
        if ending == "container leaves":
            await exchange.disconnected()

    if ending != "whole":
        provider.answer = begin
    async with Rig(budget={"run_usd": 0 if ending == "no room" else 5}) as rig:
        gc.disable()
        try:
            async with rig.stream(request(ending * 40_000, stream=True)) as reply:
                await anext(reply.aiter_raw())
            await rig.client.aclose()
            await until(lambda: not rig.connections)
            kept = [each.data for each in gc.get_objects() if type(each) is Screened]
        finally:
            gc.enable()
    assert not any(ending.encode() * 2 in data for data in kept)


async def test_many_runs_and_requests_do_not_queue_for_connections(provider):
    async def answer(exchange):
        await until(lambda: len(provider.seen) == 120)
        await exchange.respond(200, EVENTS, opening() + closing())

    provider.answer = answer
    async with Rig() as one, Rig() as two:
        replies = await asyncio.gather(*(rig.post() for rig in [one, two] * 60))
    assert {reply.status_code for reply in replies} == {200}
    assert one.balance() == (120 * 800, 0)


async def test_nothing_is_sent_that_the_trail_cannot_record(provider):
    async with Rig() as rig:
        assert (await rig.post()).status_code == 200
        await until(lambda: rig.recorded("model.reply"))
        rig.run.finish(Status.DONE)
        assert (await rig.post()).status_code == 502
    assert len(provider.seen) == 1
