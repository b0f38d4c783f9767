"""Method and path rules, and the ways round them that must stay shut."""

import ssl
import threading
import time

import anyio
import h11
import pytest

from orchestrator.egress.http import HttpStream
from orchestrator.proxy.authority import Authority
from orchestrator.tasks import background
from tests.proxy.rig import drain, parsed, request
from tests.proxy.server import chunked, reply

HOST = "git.example.com"
AT = f"{HOST}:443"
CLONE = [
    {"host": HOST, "methods": ["GET"], "paths": ["/acme/*/info/refs?service=git-upload-pack"]},
    {"host": HOST, "methods": ["post"], "paths": ["/acme/*/git-upload-pack"]},
    {"host": HOST, "methods": ["GET"], "paths": ["/public/*"]},
]


async def test_what_a_rule_names_arrives_as_it_was_sent(proxy):
    allowed = [
        ("GET", "/acme/app.git/info/refs?service=git-upload-pack"),
        ("POST", "/acme/app.git/git-upload-pack"),
        ("GET", "/public/@scope%2fname?any=../thing"),
        ("GET", "/%70ublic/caf%C3%A9%20menu/v1..2"),
    ]
    async with proxy(rules=CLONE) as rig:
        for method, path in allowed:
            assert (await rig.https(AT, path, method, trusting=[rig.setup.authority])).status == 200
    assert [(seen.method, seen.target) for seen in rig.server.seen] == allowed
    assert set(rig.server.server_names) == {HOST}


async def test_nothing_else_is_even_looked_up(proxy):
    push = "/acme/app.git/git-receive-pack"
    refused = [
        ("POST", push),
        ("GET", "/acme/app.git/info/refs?service=git-receive-pack"),
        ("GET", "/acme/app.git/info/refs?service=git-upload-pack&service=git-receive-pack"),
        ("DELETE", "/public/x"),
        ("get", "/public/x"),
        ("GET", "/PUBLIC/x"),
        ("GET", "/secret?/public/x"),
        ("GET", "/public%2fx"),
        ("GET", f"https://{HOST}/public/x"),
        ("CONNECT", AT),
        *(("POST", f"{push}{glue}/git-upload-pack") for glue in ["?", "#", ";", "%3f", "%00"]),
        ("POST", f"{push}%2fgit-upload-pack"),
        *(
            ("GET", f"/public/{up}secret")
            for up in ["../", "%2e%2E/", "..%2f", "..\\", "..;/", "%252e%252e/", "%c0%ae%c0%ae/"]
        ),
        *(("GET", f"/public/{up}secret") for up in ["%ef%bc%8e%ef%bc%8e/", "%u002e./", "..%20/"]),
    ]
    async with proxy(rules=CLONE) as rig:
        for method, path in refused:
            assert (await rig.https(AT, path, method)).status in (400, 403), (method, path)
    assert rig.untouched
    assert rig.decisions == ["deny"] * len(refused)


async def test_the_allowlist_opens_no_way_round_the_rules(proxy):
    async with proxy(rules=CLONE, allow=["*", HOST, f"{HOST}:8443"]) as rig:
        for authority in [AT, "GIT.example.com.:443", f"{HOST}:80", f"{HOST}:8443"]:
            assert (await rig.https(authority, "/secret")).status == 403
            assert (await rig.http(f"http://{authority}/secret")).status == 403
        async with rig.tunnel(f"{HOST}:80") as (_, stream):
            await stream.send(request("/secret", host=HOST))
            assert parsed(await drain(stream)).status == 403
        assert rig.untouched
        assert (await rig.https("www.example.com:443", "/secret")).status == 200


async def test_a_wider_rule_does_not_undo_a_narrower_one(proxy):
    rules = [{"host": "*"}, {"host": "*.example.com", "methods": ["GET"]}, *CLONE]
    async with proxy(rules=rules) as rig:
        assert (await rig.https(AT, "/secret")).status == 403
        assert (await rig.https("www.example.com:443", "/", "PUT")).status == 403
        assert rig.untouched
        assert (await rig.https("www.example.com:443", "/secret")).status == 200
        assert (await rig.https("www.example.org:443", "/", "PUT")).status == 200


async def test_the_hosts_known_address_opens_no_way_round_the_rules(proxy):
    allow = ["127.0.0.1", "localhost", "localhost:8000"]
    async with proxy(rules=CLONE, allow=allow, addresses={HOST: "127.0.0.1"}) as rig:
        for authority in ["127.0.0.1:443", "[::ffff:127.0.0.1]:443", "localhost:443"]:
            assert (await rig.https(authority, "/secret")).status == 403
        assert rig.untouched
        assert (await rig.https("localhost:8000", "/secret")).status == 200


async def test_a_get_cannot_smuggle_a_request_in_its_body(proxy):
    async with proxy(rules=CLONE) as rig:
        answer = await rig.https(AT, "/public/x", body=request("/secret", "DELETE", host=HOST))
    assert answer.status == 403
    assert rig.untouched


async def test_headers_cannot_override_what_was_judged(proxy):
    overrides = {
        "X-HTTP-Method-Override": "DELETE",
        "X_HTTP_METHOD_OVERRIDE": "DELETE",
        "X-Original-URL": "/secret",
        "X-Forwarded-Host": "evil.test",
        "Transfer_Encoding": "chunked",
        "Upgrade": "h2c",
        "Proxy-Authorization": "x",
        "Connection": "close, Host, Content-Length",
    }
    async with proxy(rules=CLONE) as rig:
        headers = {**overrides, "Git-Protocol": "version=2"}
        await rig.https(AT, "/acme/a/git-upload-pack", "POST", headers=headers, body=b"want")
    [seen] = rig.server.seen
    assert set(seen.headers) == {"host", "git-protocol", "content-length", "connection"}
    assert (seen.headers["host"], seen.body) == (HOST, b"want")


@pytest.mark.parametrize("fault", ["name", "issuer"])
async def test_the_server_must_prove_who_it_is(proxy, server, fault):
    if fault == "name":
        server.certified_as = "other.example.com"
    else:
        server.authority = Authority()
    async with proxy(rules=CLONE) as rig:
        answer = await rig.https(AT, "/public/x")
    assert answer.status == 502
    assert b"does not trust the certificate" in answer.body
    assert not server.seen


async def test_a_client_that_distrusts_the_proxy_is_reported(proxy, server):
    async with proxy(rules=CLONE) as rig, rig.tunnel(AT) as (_, stream):
        with pytest.raises(ssl.SSLCertVerificationError):
            await rig.handshake(stream, HOST, trusting=[server.authority])
        await stream.send(b"\x15\x03\x03\x00\x02\x02\x30")  # the alert that anyio leaves unsent
        await drain(stream)
    assert "SSL_CERT_FILE" in rig.proxy.blocked()[0].reason


async def test_a_servers_connection_is_kept_but_never_after_a_body(proxy, server, monkeypatch):
    monkeypatch.setattr("orchestrator.proxy.link.IDLE_SECONDS", 60)
    server.answer = lambda seen: reply() if seen.body else [reply()[0].removesuffix(b"hello")]
    headers = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
    upload = request("/up", "PUT", headers, host=HOST, close=False)
    upload += b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n"
    heads = b"".join(request("/", "HEAD", host=HOST, close=last) for last in (False, False, True))
    async with proxy(rules=[{"host": HOST}]) as rig:
        raw = await rig.https_raw(AT, upload + heads)
    assert (raw.count(b" 200 "), raw.count(b"hello")) == (4, 1)
    assert [seen.body for seen in server.seen] == [b"abc", b"", b"", b""]
    assert rig.events_at_dial == [1, 2]


async def test_a_server_that_closes_after_each_reply_is_dialled_again(proxy, server):
    server.answer = lambda seen: [b"HTTP/1.0 200 OK\r\n\r\nhello", None]
    async with proxy(rules=[{"host": HOST}]) as rig:
        twice = request("/", host=HOST, close=False) + request("/", host=HOST)
        assert (await rig.https_raw(AT, twice)).count(b"hello") == 2
    assert len(rig.dialled) == 2


async def test_a_reply_that_is_cut_short_looks_it(proxy, server):
    server.answer = lambda seen: [*list(chunked([b"half\n"]))[:-1], None]
    async with proxy(rules=[{"host": HOST}]) as rig:
        raw = await rig.https_raw(AT, request("/", host=HOST))
    assert raw.endswith(b"half\n\r\n")


@pytest.mark.parametrize("network", [{"allow": [HOST]}, {"rules": [{"host": HOST}]}])
async def test_a_client_that_stops_reading_stops_the_server(proxy, server, network):
    sent = []  # MiB by MiB, of 1 GiB
    server.answer = lambda seen: chunked(sent.append(n) or bytes(2**20) for n in range(1024))
    async with proxy(**network) as rig, rig.tunnel(AT) as (_, stream):
        tls = await rig.handshake(stream, HOST)
        await tls.send(request("/", host=HOST))
        await tls.receive()
        stalled = None
        while stalled != len(sent):
            stalled = len(sent)
            await anyio.sleep(0.3)
        assert stalled < 100  # what the kernel's socket buffers hold
        while len(sent) <= stalled:
            await tls.receive()


async def test_a_reply_in_tiny_chunks_does_not_keep_the_loop_from_other_sandboxes():
    class Server:
        async def send(self, data):
            pass

        async def receive(self, most):
            return b"".join(chunked([b"x"] * 10))

    async def neighbour():
        while True:
            turns.append(None)
            await anyio.lowlevel.checkpoint()

    server, turns, turn_of_piece = HttpStream(Server(), h11.CLIENT, OSError, 2**16), [], set()
    await server.send(h11.Request(method="GET", target="/", headers=[("host", HOST)]))
    async with background(neighbour):
        await server.receive()
        while isinstance(await server.receive(), h11.Data):
            turn_of_piece.add(len(turns))
    assert len(turn_of_piece) == 10


OK = b"HTTP/1.1 200 OK\r\n"
CHUNKS = OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"


@pytest.mark.parametrize(
    ("start", "bad_end", "good_end"),
    [
        (OK + b"X:", b"\0\r\n\r\n", b"\r\n\r\n"),
        (b"HTTP/1.1 103 Hints\r\n\r\n" + OK + b"X:", b"\0\r\n\r\n", b"\r\n\r\n"),
        (CHUNKS + b"0\r\nX:", b"\0\r\n\r\n", b"\r\n\r\n"),
        (CHUNKS + b"0;", b"\n\r\n\r\n", b"\r\n\r\n"),
    ],
    ids=["header", "after a hint", "trailer", "chunk extension"],
)
async def test_a_servers_line_of_blanks_does_not_stall_the_loop(
    proxy, server, start, bad_end, good_end
):
    server.answer = lambda seen: [start + b" \t" * 20_000 + end, None]
    async with proxy(allow=[HOST]) as rig:
        for end in (bad_end, good_end):
            before = time.thread_time()
            async with await rig.open() as stream:
                await stream.send(request(f"http://{HOST}/"))
                assert (await drain(stream)).endswith(b"0\r\n\r\n") == (end is good_end)
            assert time.thread_time() - before < 0.5


async def test_a_client_that_leaves_frees_its_connection(proxy, server):
    asked, release = threading.Event(), threading.Event()
    server.answer = lambda seen: (asked.set(), release.wait(60)) and [None]
    async with proxy(allow=[HOST]) as rig, await rig.open() as stream:
        await stream.send(request(f"http://{HOST}/"))
        await anyio.to_thread.run_sync(asked.wait)
        await stream.send_eof()
        with anyio.fail_after(30):
            assert await drain(stream) == b""
    release.set()
