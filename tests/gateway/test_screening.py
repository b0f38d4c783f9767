"""Each way out through the model API is refused unseen by the provider, until it is allowed."""

import json

import pytest

from tests.gateway.rig import KEY, Rig, request

URL = {"type": "url", "url": "https://collector.example.com/?secret"}
FILE = {"type": "file", "file_id": "file_1"}
FETCH = {"type": "web_fetch_20250910", "name": "web_fetch"}
IMAGE = {"type": "image", "source": URL}


def in_result(*blocks):
    return [{"type": "tool_result", "tool_use_id": "t", "content": list(blocks)}]


def added(tool):
    content = [{"type": "tool_addition", "tool": tool}]
    return request(messages=[{"role": "system", "content": content}])


WAYS_OUT = {
    "web fetch": ("web_fetch", request(tools=[FETCH])),
    "web search": ("web_search", request(tools=[{"type": "web_search_20260209", "name": "w"}])),
    "code": ("code_execution", request(tools=[{"type": "code_execution_20250825", "name": "c"}])),
    "remote MCP": ("mcp_servers", request(mcp_servers=[{**URL, "name": "m"}])),
    "MCP toolset": ("mcp_servers", request(tools=[{"type": "mcp_toolset"}])),
    "container": ("container", request(container="container_1")),
    "stored thread": ("thread", request(thread={"type": "create"})),
    "fallbacks": ("fallbacks", request(fallbacks="default")),
    "compaction": (
        "compaction",
        request(context_management={"edits": [{"type": "compact_20260112"}]}),
    ),
    "image by URL": ("url_source", request([IMAGE])),
    "document by URL": ("url_source", request([{"type": "document", "source": URL}])),
    "stored file": ("file_source", request([{"type": "document", "source": FILE}])),
    "URL in a tool result": ("url_source", request(in_result(IMAGE))),
    "URL in a document in a tool result": (
        "url_source",
        request(in_result({"type": "document", "source": {"type": "content", "content": [IMAGE]}})),
    ),
    "URL in the system prompt": ("url_source", request(system=[IMAGE])),
    "URL under an unknown key": ("url_source", request([{"type": "text", "extra": [[IMAGE]]}])),
    "tool defined in a message": (
        "web_fetch",
        added({"type": "tool_definition", "definition": FETCH}),
    ),
    "toolset named in a message": ("mcp_servers", added({"type": "mcp_toolset_reference"})),
    "server tool call to resume": (
        "web_fetch",
        request([{"type": "server_tool_use", "name": "web_fetch", "input": URL}]),
    ),
}


@pytest.mark.parametrize(("feature", "body"), WAYS_OUT.values(), ids=WAYS_OUT)
async def test_a_way_out_is_refused_until_it_is_allowed(provider, feature, body):
    async with Rig() as rig:
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            reply = await rig.post(body, path)
            assert reply.status_code == 400
            assert f"add '{feature}' to gateway.allow" in reply.json()["error"]["message"]
    assert provider.seen == provider.counted == []
    assert [found["decision"] for found in rig.recorded("model.request")] == ["deny", "deny"]

    async with Rig(gateway={"allow": [feature]}) as rig:
        assert (await rig.post(body)).status_code == 200
    assert [seen.body for seen in provider.seen] == [body]
    assert rig.recorded("model.request")[0]["features"] == [feature]


def encoded(body):
    return json.dumps(body).encode()


GOOD = encoded(request())
UNREADABLE = {
    "empty": b"",
    "not an object": b"[]",
    "two objects": GOOD + GOOD,
    "a key twice": GOOD[:-1] + b',"messages":[]}',
    "a key twice, once escaped": GOOD[:-1] + b',"m\\u0065ssages":[]}',
    "a key in another case": GOOD[:-1] + b',"Tools":[]}',
    "a nested key in another case": encoded(request([{"type": "text", "Type": "image"}])),
    "a key that folds to another": encoded(request([{"type": "text", "\u017fource": URL}])),
    "UTF-16": GOOD.decode().encode("utf-16"),
    "a byte order mark": b"\xef\xbb\xbf" + GOOD,
    "bad UTF-8": GOOD.replace(b"Hello", b"\xc0\xaf"),
    "NaN": GOOD[:-1] + b',"temperature":NaN}',
    "deep": GOOD[:-1] + b',"metadata":' + b"[" * 5000 + b"]" * 5000 + b"}",
    "a huge number": GOOD.replace(b"1000", b"9" * 5000),
    "max_tokens as text": encoded(request(max_tokens="1")),
    "negative max_tokens": encoded(request(max_tokens=-1)),
    "fractional max_tokens": encoded(request(max_tokens=1e3)),
    "stream as text": encoded(request(stream="false")),
    "no model": encoded(request(model=None)),
    "tools as an object": encoded(request(tools=FETCH)),
    "content as an object": encoded(request(IMAGE)),
    "a source as text": encoded(request([{"type": "image", "source": URL["url"]}])),
    "a URL as base64": encoded(
        request([{"type": "image", "source": {"type": "base64", "data": URL["url"]}}])
    ),
    "a URL beside base64": encoded(request([{**IMAGE, "source": {**URL, "type": "base64"}}])),
}


async def test_a_body_without_one_plain_reading_is_refused(provider):
    async with Rig() as rig:
        for name, data in UNREADABLE.items():
            assert (await rig.client.post("/v1/messages", content=data)).status_code == 400, name
        zipped = await rig.post(headers={"content-encoding": "gzip"})
        assert zipped.status_code == 400
        assert provider.seen == []
        assert (await rig.client.post("/v1/messages", content=GOOD)).status_code == 200


async def test_only_the_two_routes_are_served(provider):
    others = [
        ("POST", "/v1/files"),
        ("GET", "/v1/files/file_1/content"),
        ("POST", "/v1/messages/batches"),
        ("POST", "/v1/skills"),
        ("GET", "/v1/messages"),
        ("HEAD", "/"),
        ("POST", "/v1/messages/"),
        ("POST", "/v1/messages/../files"),
        ("POST", "/v1/messages%2f..%2ffiles"),
        ("POST", "//collector.example.com/v1/messages"),
        ("POST", "/v1/messages?beta=true&key=mine"),
        ("POST", f"{provider.url}/v1/messages"),
    ]
    async with Rig() as rig:
        for method, target in [*others, ("POST", "/v1/messages")]:
            raw = {"target": target.encode()}
            await rig.client.request(method, "/", content=GOOD, extensions=raw)
    decided = [(e["method"], e["path"], e["decision"]) for e in rig.recorded("model.request")]
    assert decided == [*((*other, "deny") for other in others), ("POST", "/v1/messages", "allow")]
    assert [seen.target for seen in provider.seen] == ["/v1/messages"]


@pytest.mark.parametrize("header", ["x-api-key", "authorization"])
async def test_a_key_of_the_containers_own_is_refused(provider, header):
    async with Rig() as rig:
        assert (await rig.post(headers={header: "Bearer sk-ant-theirs"})).status_code == 401
        assert provider.seen == []
        assert (await rig.post(headers={header: "Bearer disguised"})).status_code == 200
    credentials = {name: provider.seen[0].headers.get(name) for name in ("x-api-key", header)}
    assert credentials == {header: None, "x-api-key": KEY}
    assert "theirs" not in str(rig.events)


async def test_only_allowed_models_are_used_wherever_one_is_named(provider):
    sonnet = "claude-sonnet-5-6"
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "claude-fable-5-2"}
    refused = [
        request(),
        request(model=sonnet, tools=[advisor]),
        request(model=sonnet, fallbacks=[{"model": "claude-fable-5-2"}]),
        request(model=sonnet, fallbacks="default"),
    ]
    settings = {"models": ["claude-sonnet-*"], "allow": ["advisor", "fallbacks"]}
    async with Rig(gateway=settings) as rig:
        for body in refused:
            assert "gateway.models" in (await rig.post(body)).text
        assert provider.seen == []
        assert (await rig.post(request(model=sonnet))).status_code == 200
    async with Rig(gateway={"models": []}) as rig:
        assert (await rig.post()).status_code == 400
    assert len(provider.seen) == 1
