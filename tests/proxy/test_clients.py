"""What ordinary clients send, and what ordinary servers answer."""

import os

import anyio
import pytest
from anyio.streams.buffered import BufferedByteStream

from orchestrator.config.network import Network
from orchestrator.egress import offline
from orchestrator.proxy import setup
from tests.proxy.rig import drain, parsed, request
from tests.proxy.server import reply

HOST = "pkg.example.com"
URL = f"http://{HOST}"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "a2V5"}


async def curl(rig, *arguments):
    command = ["curl", "-q", "-sS", "-x", f"127.0.0.1:{rig.port}", *map(str, arguments)]
    return (await anyio.run_process(command)).stdout


@pytest.mark.parametrize(
    "flags",
    [["-0"], ["-H", "Expect: 100-continue"], ["-H", "Transfer-Encoding: chunked"], ["-p"]],
    ids=["HTTP/1.0", "Expect", "chunked", "in a tunnel"],
)
async def test_an_upload(proxy, tmp_path, flags):
    (file := tmp_path / "file").write_bytes(data := bytes(range(256)) * 8192)
    async with proxy(allow=[HOST]) as rig:
        assert await curl(rig, *flags, "-T", file, f"{URL}/up") == b"hello"
    [seen] = rig.server.seen
    assert seen.body == data
    assert "proxy-connection" not in seen.headers


async def test_http_1_0_needs_no_host_header(proxy):
    async with proxy(allow=[HOST]) as rig:
        assert (await rig.send(f"GET {URL} HTTP/1.0\r\n\r\n".encode())).body == b"hello"


async def test_a_redirect_to_another_host_and_a_reply_that_ends_by_closing(proxy, server):
    moved = reply(b"", 302, {"Location": "http://cdn.example.com/file"})
    old = [b"HTTP/1.0 200 OK\r\n\r\nto the end", None]
    server.answer = lambda seen: old if seen.target == "/file" else moved
    async with proxy(allow=["*.example.com"]) as rig:
        assert await curl(rig, "-L", URL) == b"to the end"
    assert rig.looked_up == [HOST, "cdn.example.com"]


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_server_may_close_after_a_reply_without_saying_so(proxy, server, method):
    server.answer = lambda seen: [*reply(), None]
    async with proxy(allow=[HOST]) as rig:
        assert await curl(rig, "-X", method, f"{URL}/[1-3]") == b"hello" * 3
    assert [seen.target for seen in server.seen] == ["/1", "/2", "/3"]


async def test_a_servers_own_status_text_arrives(proxy, server):
    server.answer = lambda seen: [b"HTTP/1.1 400 File already exists\r\n\r\n", None]
    async with proxy(allow=[HOST]) as rig:
        assert (await rig.http(URL)).reason == "File already exists"


async def test_a_status_text_cannot_echo_a_credential(proxy, server, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-token")
    server.answer = lambda seen: [b"HTTP/1.1 400 Bad made-up-token\r\n\r\n", None]
    async with proxy(rules=[{"host": HOST, "credential": {"env": "TOKEN"}}]) as rig:
        assert (await rig.https(f"{HOST}:443")).reason == "Bad *************"


async def echo_after_upgrade(connection):
    async with BufferedByteStream(connection) as client:
        head = await client.receive_until(b"\r\n\r\n", 2**16)
        assert b"upgrade: websocket" in head.lower()
        await client.send(b"HTTP/1.1 101 OK\r\nSec-WebSocket-Accept: yes\r\n\r\nfirst ")
        async for data in client:
            await client.send(data)


@pytest.mark.parametrize("tunnelled", [False, True])
async def test_a_websocket_in_plain_http(proxy, tunnelled):
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with proxy(allow=[HOST]) as rig, listener, anyio.create_task_group() as tasks:
        rig.dial_port = listener.extra(anyio.abc.SocketAttribute.local_port)
        tasks.start_soon(listener.serve, echo_after_upgrade)
        async with BufferedByteStream(await rig.open()) as stream:
            if tunnelled:
                await stream.send(request(f"{HOST}:80", "CONNECT", host=HOST, close=False))
                await stream.receive_until(b"\r\n\r\n", 2**16)
            await stream.send(request("/" if tunnelled else URL, headers=UPGRADE, host=HOST))
            head = await stream.receive_until(b"\r\n\r\n", 2**16)
            await stream.send(b"\x81frame")
            await stream.send_eof()
            assert await drain(stream) == b"first \x81frame"
        tasks.cancel_scope.cancel()
    assert head.startswith(b"HTTP/1.1 101 ")
    assert b"sec-websocket-accept: yes" in head


async def test_a_websocket_that_the_server_declines_stays_http(proxy):
    async with proxy(allow=[HOST]) as rig, await rig.open() as stream:
        await stream.send(request(URL, headers=UPGRADE) + request("http://evil.test/"))
        first, _, second = (await drain(stream)).partition(b"hello")
    assert (first[:12], parsed(second).status) == (b"HTTP/1.1 200", 403)


async def test_a_websocket_is_no_way_round_the_rules(proxy):
    async with proxy(rules=[{"host": HOST, "methods": ["GET"]}]) as rig:
        answer = await rig.https(f"{HOST}:443", headers=UPGRADE)
    assert (answer.status, rig.untouched) == (403, True)
    assert "WebSocket" in answer.reason


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_npm_shows_the_flag_that_mends_a_refusal(proxy, tmp_path, scheme):
    """On the host, because the default image has no Node."""
    async with proxy() as rig:
        own = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "npm_config_cafile": ""}
        done = await anyio.run_process(
            ["npm", "view", "greeting", "--registry", f"{scheme}://{HOST}"],
            env=offline.environment(rig.port) | setup.environment(Network(), rig.port) | own,
            cwd=tmp_path,
            check=False,
        )
    assert done.returncode
    assert f"--allow-host {HOST}" in done.stderr.decode()
    assert (rig.decisions, rig.untouched) == (["deny"], True)


async def test_refusals_have_the_host_make_only_so_many_certificates(proxy, monkeypatch):
    monkeypatch.setattr("orchestrator.proxy.explain.MAX_CERTIFICATES", 2)
    statuses = []
    async with proxy(mode="none") as rig:
        for number in range(4):
            name = f"{number}.example.com"
            async with BufferedByteStream(await rig.open()) as stream:
                git = {"User-Agent": "git/2"}
                await stream.send(request(f"{name}:443", "CONNECT", git, host=name, close=False))
                statuses.append(int((await stream.receive_until(b"\r\n\r\n", 2**16))[9:12]))
                if statuses[-1] == 200:
                    await rig.handshake(stream, name)
    assert (statuses, rig.untouched) == ([200, 200, 403, 403], True)
