"""A forward is held to the proxy's rules on addresses, and is no way round its other guards."""

import anyio
import pytest

from orchestrator.config.hosts import Target
from tests.proxy.rig import drain, request

DB = "db.example.com:5432"


async def through(rig, place):
    async def serve(stream):
        async with stream:
            await rig.proxy.forward(Target.parse(place), stream)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, serve)
            async with await anyio.connect_tcp("127.0.0.1", port) as client:
                await client.send(request("/", host="any"))
                answer = await drain(client)
            tasks.cancel_scope.cancel()
    return answer


@pytest.mark.parametrize(
    ("address", "private", "reached"),
    [
        ("10.0.0.5", [], False),
        ("10.0.0.5", ["10.0.0.0/24"], True),
        ("127.0.0.1", [], False),
        ("169.254.169.254", ["10.0.0.0/24"], False),
    ],
)
async def test_the_address_is_judged(proxy, address, private, reached):
    async with proxy(forwards=[{"port": 5432, "to": DB}], allow_private=private) as rig:
        rig.answers = [address]
        assert (await through(rig, DB)).startswith(b"HTTP/") == reached
    assert [(str(at), port) for at, port in rig.dialled] == [(address, 5432)] * reached
    assert rig.decisions == ["allow" if reached else "deny"]
    assert rig.events_at_dial == [1] * reached


@pytest.mark.parametrize(
    ("place", "words"),
    [("api.anthropic.com:443", "the model API"), ("git.example.com:443", "has network.rules")],
)
async def test_no_way_round_the_gateway_or_a_rule(proxy, place, words):
    rules = [{"host": "git.example.com", "methods": ["GET"]}]
    async with proxy(forwards=[{"port": 4430, "to": place}], rules=rules) as rig:
        assert await through(rig, place) == b""
    assert rig.untouched
    assert words in rig.events[0]["reason"]


async def test_a_forward_opens_nothing_in_the_proxy(proxy):
    async with proxy(forwards=[{"port": 5432, "to": DB}]) as rig, rig.tunnel(DB) as (answer, _):
        assert (answer.status, rig.untouched) == (403, True)
