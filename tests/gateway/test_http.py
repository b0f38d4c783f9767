"""The HTTP server that the gateway and the proxy share, and the gateway's bounds on memory."""

import asyncio
import json
import time
import tracemalloc
from contextlib import AsyncExitStack, suppress
from functools import partial

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.egress import http
from orchestrator.egress.echo import Mask
from tests.gateway.rig import EVENTS, Rig, closing, listening, opening, request, until


async def talk(handler, data):
    """All that a server with this handler says to a client that sends `data` and no more."""
    async with (
        listening(partial(http.serve, handler=handler)) as port,
        await anyio.connect_tcp("127.0.0.1", port) as client,
    ):
        await client.send(data)
        await client.send_eof()
        said = b""
        with suppress(*http.STREAM_ERRORS):
            while True:
                said += await client.receive()
        return said


async def echo(exchange):
    await exchange.respond(200, [], b"<" + b"".join([p async for p in exchange.body()]) + b">")


POST = b"POST / HTTP/1.1\r\nHost: h\r\n"


async def test_requests_share_a_connection_whatever_their_framing():
    said = await talk(
        echo,
        POST + b"Content-Length: 3\r\nExpect: 100-continue\r\n\r\none"
        + POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n",
    )  # fmt: skip
    assert said.startswith(b"HTTP/1.1 100")
    assert said.index(b"<one>") < said.index(b"<two>")


async def test_a_body_that_was_not_read_is_not_taken_for_a_request():
    targets = []

    async def refuse(exchange):
        targets.append(exchange.target)
        await exchange.respond(403, [])

    inner = b"GET /smuggled HTTP/1.1\r\nHost: h\r\n\r\n"
    head = POST + b"Content-Length: %d\r\n\r\n" % len(inner)
    await talk(refuse, head + inner + b"GET /next HTTP/1.1\r\nHost: h\r\n\r\n")
    assert targets == ["/", "/next"]


@pytest.mark.parametrize(
    "head",
    [
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        POST + b"Content-Length: +1\r\n\r\na",
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n",
        POST + b"Host: other\r\n\r\n",
        POST + b"X: " + b"x" * (2 * http.MAX_HEAD) + b"\r\n\r\n",
        b"\x16\x03\x01\x02\x00",
    ],
    ids=["two framings", "two lengths", "a sign", "a coding", "two hosts", "too long", "TLS"],
)
async def test_a_head_with_no_one_reading_reaches_no_handler(head):
    seen = []

    async def note(exchange):
        seen.append(exchange)

    said = await talk(note, head)
    assert seen == []
    assert said.startswith((b"HTTP/1.1 4", b"HTTP/1.1 501"))


async def test_tiny_chunks_do_not_keep_the_loop_from_other_sandboxes():
    turns, turn_of_piece = 0, []

    async def neighbour():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    async def read(exchange):
        turn_of_piece.extend([turns async for _ in exchange.body()])

    task = asyncio.create_task(neighbour())
    body = b"1\r\nx\r\n" * 1000 + b"0\r\n\r\n"
    await talk(read, POST + b"Transfer-Encoding: chunked\r\n\r\n" + body)
    task.cancel()
    assert len(set(turn_of_piece)) == 1000


CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "bad_end", "good_end"),
    [
        (POST + b"X:", b"\0\r\n\r\n", b"\r\n\r\n"),
        (CHUNKED + b"0\r\nX:", b"\0\r\n\r\n", b"x \r\n\r\n"),
        (CHUNKED + b"0;", b"\n\r\n\r\n", b"\r\n\r\n"),
    ],
    ids=["header", "trailer", "chunk extension"],
)
async def test_a_line_of_blanks_does_not_stall_the_loop(start, bad_end, good_end):
    blanks, before = b" \t" * 20_000, time.thread_time()
    assert b"<>" not in await talk(echo, start + blanks + bad_end)
    assert time.thread_time() - before < 0.5
    assert b"<>" in await talk(echo, start + blanks + good_end)


async def test_folded_lines_are_no_other_way_to_a_line_of_blanks():
    blanks, before = b"\n " * 30_000, time.thread_time()
    assert b" 400 " in await talk(echo, POST + b"X:" + blanks + b"\0\r\n\r\n")
    assert time.thread_time() - before < 0.5
    assert b"<>" in await talk(echo, POST + b"X:" + blanks + b"x\r\n\r\n")


class Dripping:
    """A client whose bytes arrive in these pieces."""

    def __init__(self, pieces):
        self._pieces, self.heard = iter(pieces), b""

    async def receive(self, most):
        return next(self._pieces, b"")

    async def send(self, data):
        self.heard += data


def cut(data, step):
    return [data[at : at + step] for at in range(0, len(data), step)]


@pytest.mark.parametrize(
    ("start", "end"),
    [(POST + b"X:a\n" * 10_000, b"\r\n"), (CHUNKED + b"0\r\n" + b"X:a\r\n" * 8_000, b"\r\n")],
    ids=["head", "trailers"],
)
async def test_lines_that_drip_in_are_not_checked_again_with_each_piece(start, end):
    client, before = Dripping(cut(start + end, 4)), time.thread_time()
    await http.serve(client, echo)
    assert time.thread_time() - before < 1
    assert b"<>" in client.heard


@pytest.mark.parametrize(
    "start", [POST + b"X:", CHUNKED + b"1;", CHUNKED + b"1\r\na\r\n0\r\nA:b;\nX:"]
)
@pytest.mark.parametrize("end", [b"\0\r\n\r\n", b"\rx\r\n\r\n", b"\n \v\r\n\r\n"])
async def test_a_line_of_blanks_is_refused_wherever_it_is_cut(start, end):
    blanks, before = b" " * 40_000, time.thread_time()
    for step in (1, 2, 3):
        client = Dripping([*cut(start, step), blanks, *cut(end, step)])
        await http.serve(client, echo)
        assert b"<" not in client.heard
    assert time.thread_time() - before < 0.5


line_like = st.lists(st.sampled_from([b"\0", b"\r", b"\n", b"1;", b"X: "]), min_size=1, max_size=4)


@given(st.lists(line_like.map(b"".join), max_size=3), st.integers(1, 30))
async def test_data_is_never_taken_for_a_line_however_it_arrives(pieces, step):
    body = b"".join(pieces)
    chunks = b"".join(b"0%X;a=b\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
    data = CHUNKED + chunks + b"0\r\nX: y\r\nZ: a;b\n\r\n"
    data += POST + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    await http.serve(client := Dripping(cut(data, step)), echo)
    assert client.heard.count(b"<%s>" % body) == 2


async def test_the_gateway_records_a_malformed_request(provider):
    async with Rig() as rig, await anyio.connect_tcp("127.0.0.1", rig.port) as client:
        await client.send(POST + b"hush\r\n\r\n")
        assert (await client.receive()).startswith(b"HTTP/1.1 400")
    assert [found["decision"] for found in rig.recorded("model.request")] == ["deny"]
    assert "hush" not in str(rig.events)


async def test_a_tunnel_begins_with_the_bytes_that_followed_connect():
    async def shout(exchange):
        stream = await exchange.tunnel()
        await stream.send((await stream.receive()).upper())

    said = await talk(shout, b"CONNECT h:1 HTTP/1.1\r\nHost: h:1\r\n\r\nearly")
    assert said == b"HTTP/1.1 200 OK\r\n\r\nEARLY"


async def test_a_reason_cannot_add_a_header():
    said = await talk(lambda e: e.respond(403, [], reason="no\r\nX: y"), POST + b"\r\n")
    assert b"\r\nX: y" not in said
    assert said.startswith(b"HTTP/1.1 403 no")


letters = st.text("abAB\n", max_size=12).map(str.encode)
secrets = st.lists(st.text("ab", min_size=1, max_size=5).map(str.encode), max_size=3)


@given(secrets, st.lists(letters))
def test_masking_is_the_same_however_a_stream_is_cut(secrets, pieces):
    mask, whole = Mask(secrets), b"".join(pieces)
    masked = b"".join(map(mask.feed, pieces)) + mask.flush()
    assert masked == Mask(secrets).whole(whole)
    assert len(masked) == len(whole)
    assert not any(secret in masked.lower() for secret in secrets)


@given(letters)
def test_what_is_held_back_says_nothing_about_the_secret(guess):
    assert len(Mask([b"abab"]).feed(guess)) == len(Mask([b"zzzz"]).feed(guess))


async def test_a_request_past_the_size_limit_is_refused_by_name(provider):
    def body(size):
        return json.dumps(request()).encode().ljust(size)

    async def chunks(data):
        yield data

    async with Rig(gateway={"request_size": 200_000}) as rig:
        for frame in (bytes, chunks):
            reply = await rig.client.post("/v1/messages", content=frame(body(200_001)))
            assert reply.status_code == 413
            assert "gateway.request_size" in reply.text
            reply = await rig.client.post("/v1/messages", content=frame(body(200_000)))
            assert reply.status_code == 200
    assert len(provider.seen) == 2


async def test_many_large_requests_at_once_take_little_memory(provider):
    size, connections = 2**20, 48
    data = POST.replace(b"/", b"/v1/messages", 1) + b"Content-Length: %d\r\n\r\n" % size
    data += json.dumps(request("x" * (size - 200))).encode().ljust(size)
    answered = 0

    async def answer(exchange):
        nonlocal answered
        provider.seen.clear()
        await exchange.respond(200, EVENTS, opening() + closing())
        answered += 1

    async def send(client):
        for start in range(0, len(data), 2**14):
            await client.send(data[start : start + 2**14])

    provider.answer = answer
    async with Rig(gateway={"request_size": size}) as rig, AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(await anyio.connect_tcp("127.0.0.1", rig.port))
            for _ in range(connections)
        ]
        tracemalloc.start()
        try:
            await asyncio.gather(*map(send, clients))
            await until(lambda: answered == connections)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < size * connections / 2
