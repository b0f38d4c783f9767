"""What is newer than this release neither stops a request nor reaches the provider."""

import pytest

from orchestrator.records.wording import summarise
from tests.gateway.rig import EVENTS, Rig, closing, opening, request
from tests.gateway.test_screening import IMAGE, URL, added, in_result

TEXT, MINE = {"type": "text", "text": "Look"}, {"name": "Mine", "input_schema": {}}
NOTE = {
    "type": "text",
    "text": "[The sandbox's gateway left out content of a kind that it does not know.]",
}
TOOL, EDIT = {"type": "teleport_20990101", "to": URL["url"]}, {"type": "clear_thinking_20251015"}

# The word that allows it, the body, and what is sent without that word.
NEWER = {
    "field": ("callback", request(callback=URL["url"]), request()),
    "who is billed": ("billing_policy", request(billing_policy={"bill_to": "x"}), request()),
    "tool": ("teleport", request(tools=[TOOL, MINE]), request(tools=[MINE])),
    "context edit": (
        "archive",
        request(context_management={"edits": [{"type": "archive_20990101"}, EDIT]}),
        request(context_management={"edits": [EDIT]}),
    ),
    "block": ("video", request([{"type": "video", "url": "u"}, TEXT]), request([NOTE, TEXT])),
    "source in a tool result": (
        "bucket_source",
        request(in_result(TEXT, {"type": "image", "source": {"type": "bucket"}})),
        request(in_result(TEXT, NOTE)),
    ),
    "tool defined in a message": (
        "teleport",
        added({"type": "tool_definition", "definition": TOOL}),
        request(messages=[{"role": "system", "content": [NOTE]}]),
    ),
}


@pytest.mark.parametrize(("word", "body", "rest"), NEWER.values(), ids=NEWER)
async def test_it_is_left_out_and_said_once_until_it_is_allowed(provider, caplog, word, body, rest):
    async with Rig() as rig:
        replies = [await rig.post(body), await rig.post(body)]
        await rig.post(body, "/v1/messages/count_tokens")
    assert [reply.status_code for reply in replies] == [200, 200]
    assert [seen.body for seen in provider.seen + provider.counted] == [rest] * 3
    assert [found["left_out"] for found in rig.recorded("model.request")] == [[word]] * 3
    assert f"without {word}" in summarise(rig.events[1]).detail
    assert caplog.text.count(f"add '{word}' to gateway.allow") == 1

    async with Rig(gateway={"allow": [word]}) as rig:
        await rig.post(body)
    assert provider.seen[-1].body == body


async def test_it_stays_out_when_a_cap_has_the_request_counted_and_shortened(provider):
    provider.count = 3000
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    body = request([pdf], max_tokens=128_000, tools=[TOOL], callback=[IMAGE])
    async with Rig(budget={"run_usd": 1}) as rig:
        await rig.post(body)
    assert provider.seen[0].body["max_tokens"] < 128_000
    assert [b"collector" in seen.data for seen in provider.seen + provider.counted] == [False] * 2


async def test_it_does_not_carry_a_known_way_out_past_the_screen(provider):
    async with Rig() as rig:
        assert (await rig.post(request([{"type": "video"}, IMAGE], novelty=1))).status_code == 400
    assert provider.seen == []


@pytest.mark.parametrize(
    "fields",
    [
        {"fallback_credit_token": "opaque"},
        {"fallback_credit_token": {"token": "opaque", "mode": "best_effort"}},
        {"container": None, "mcp_servers": []},
    ],
)
async def test_what_is_inert_passes_whole(provider, caplog, fields):
    async with Rig() as rig:
        await rig.post(request(**fields))
    assert (provider.seen[0].body, caplog.text) == (request(**fields), "")


async def test_a_new_default_model_costs_what_its_predecessor_does(provider, caplog):
    reply = opening("claude-opus-5-7", cache_read_input_tokens=100_000) + closing()
    provider.answer = lambda exchange: exchange.respond(200, EVENTS, reply)
    async with Rig(budget={"run_usd": 5}) as rig:
        for _ in range(2):
            await rig.post(request(model="claude-opus-5-7", max_tokens=128_000))
    assert [found["cost_usd"] for found in rig.recorded("model.reply")] == [0.0208] * 2
    assert provider.seen[0].body["max_tokens"] == 128_000
    assert caplog.text.count("it is charged as claude-opus-5-6") == 1
