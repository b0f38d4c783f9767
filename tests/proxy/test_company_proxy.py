"""The host's own proxy is used, and does not weaken the address check unless the config says so."""

import ssl
from contextlib import asynccontextmanager
from urllib.parse import quote

import anyio
import pytest
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream
from cryptography import x509

from orchestrator.config.network import Network
from orchestrator.errors import ConfigError
from orchestrator.proxy import authority
from orchestrator.proxy.setup import Setup
from orchestrator.proxy.tunnel import splice
from tests.proxy.rig import PUBLIC, drain, request
from tests.proxy.server import reply, serving

HOST = "pkg.example.com"
AT = f"{HOST}:443"
LOGIN = "bWU6cEBzcw=="


@pytest.fixture(autouse=True)
def variables(no_company_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:p%40ss@proxy.example.com:3128")
    monkeypatch.setenv("HTTP_PROXY", "me:p%40ss@proxy.example.com:3128")  # no scheme
    monkeypatch.setenv("NO_PROXY", ".corp.example.com")


@asynccontextmanager
async def company(rig, status=200, tls=None):
    """Takes the rig's connections, notes each CONNECT, and joins it to the test's server."""
    heads = []

    async def serve(connection):
        if tls:
            connection = await TLSStream.wrap(
                connection, ssl_context=tls, standard_compatible=False
            )
        async with BufferedByteStream(connection) as client:
            heads.append((await client.receive_until(b"\r\n\r\n", 2**16)).decode())
            await client.send(b"HTTP/1.1 %d Test\r\n\r\n" % status)
            async with await anyio.connect_tcp("127.0.0.1", rig.server.server_port) as server:
                await splice(client, server)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        rig.dial_port = listener.extra(anyio.abc.SocketAttribute.local_port)
        tasks.start_soon(listener.serve, serve)
        yield heads
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("network", [{"allow": [HOST]}, {"rules": [{"host": HOST}]}])
async def test_it_is_given_the_checked_address(proxy, network):
    async with proxy(**network) as rig, company(rig) as heads:
        assert (await rig.https(AT)).body == b"hello"
        rig.answers = ["10.0.0.1"]
        assert (await rig.https(AT)).status == 403
    assert rig.dialled == [("proxy.example.com", 3128)]
    assert heads[0].startswith(f"CONNECT {PUBLIC}:443 ")
    assert "Basic bWU6cEBzcw==" in heads[0]
    assert "proxy-authorization" not in rig.server.seen[0].headers


@pytest.mark.parametrize("network", [{"allow": [HOST]}, {"rules": [{"host": HOST}]}])
async def test_it_may_itself_speak_tls(proxy, server, monkeypatch, network):
    monkeypatch.setenv("HTTPS_PROXY", "https://proxy.example.com")
    context = server.authority.server_context("proxy.example.com")
    async with proxy(**network) as rig, company(rig, tls=context):
        assert (await rig.https(AT)).body == b"hello"
    assert rig.dialled == [("proxy.example.com", 443)]


async def test_it_is_given_names_only_when_the_config_says_so(proxy):
    async with proxy(allow=[HOST], company_proxy_resolves=True) as rig, company(rig) as heads:
        assert (await rig.https(AT)).body == b"hello"
        assert (await rig.https("evil.test:443")).status == 403
    assert [head.split()[1] for head in heads] == [AT]
    assert not rig.looked_up


async def test_no_proxy_and_loopback_go_direct_and_are_still_checked(proxy):
    inside = "git.corp.example.com:443"
    async with proxy(allow=[inside, "localhost"], company_proxy_resolves=True) as rig:
        await rig.https(inside)
        await rig.https("localhost:443")
        rig.answers = ["10.0.0.1"]
        assert (await rig.https(inside)).status == 403
    assert rig.dialled == [(PUBLIC, 443), ("127.0.0.1", 443)]


async def test_a_later_change_to_the_variables_takes_no_run_past_it(proxy, monkeypatch):
    async with proxy(allow=[HOST]) as rig, company(rig):
        monkeypatch.delenv("HTTPS_PROXY")
        await rig.https(AT)
    assert rig.dialled == [("proxy.example.com", 3128)]


async def test_the_systems_proxy_is_given_the_checked_address_too(proxy, monkeypatch):
    monkeypatch.setattr("urllib.request.getproxies_environment", dict)
    monkeypatch.setattr("urllib.request.getproxies", lambda: {"https": "http://mac.example.com:1"})
    async with proxy(allow=[HOST]) as rig, company(rig) as heads:
        assert (await rig.https(AT)).body == b"hello"
    assert rig.dialled == [("mac.example.com", 1)]
    assert heads[0].startswith(f"CONNECT {PUBLIC}:443 ")


async def test_its_refusal_is_passed_on_and_not_worked_round(proxy):
    async with proxy(allow=[HOST]) as rig, company(rig, status=407):
        answer = await rig.https(AT)
    assert b"the host's own proxy answered 407" in answer.body
    assert (len(rig.dialled), rig.server.seen) == (1, [])


def test_one_that_cannot_be_used_is_an_error_that_shows_no_password(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:hush@proxy.example.com")
    with pytest.raises(ConfigError, match="HTTPS_PROXY is not an http") as raised:
        Setup.create(Network(), 1)
    assert "hush" not in str(raised.value)


@asynccontextmanager
async def squid(rig, status=None):
    """Like Squid 5: no tunnel for plain HTTP, and error pages that quote the request."""

    def answer(seen):
        if seen.method == "CONNECT":
            return [*reply(b"", 403), None]
        return reply(quote(str(seen.headers)).encode(), status) if status else reply()

    with serving(answer) as server:
        rig.dial_port = server.server_port
        yield server.seen


async def test_plain_http_passes_a_proxy_that_tunnels_only_to_443(proxy, caplog):
    async with proxy(allow=[HOST]) as rig, squid(rig) as seen:
        answer = await rig.http(f"http://{HOST}/a?b", "POST", body=b"data")
    tunnel, plain = seen
    assert (answer.status, answer.body) == (200, b"hello")
    assert (tunnel.target, plain.target) == (f"{PUBLIC}:80", f"http://{HOST}/a?b")
    assert (plain.body, plain.headers["proxy-authorization"]) == (b"data", f"Basic {LOGIN}")
    assert set(rig.dialled) == {("proxy.example.com", 3128)}
    assert [event["addresses"] for event in rig.events] == [[PUBLIC], []]
    assert rig.events_at_dial == [1, 2]
    assert "looks up the address itself" in caplog.text


async def test_plain_http_keeps_to_the_checked_address_where_a_tunnel_is_allowed(proxy):
    async with proxy(allow=["*"]) as rig, company(rig) as heads:
        assert (await rig.http(f"http://{HOST}/")).body == b"hello"
    assert [head.split()[1] for head in heads] == [f"{PUBLIC}:80"]


@pytest.mark.parametrize(
    ("allow", "answers", "mend", "allowed_by"),
    [
        (HOST, ["10.0.0.1"], "allow_private", {"allow_private": ["10.0.0.1"]}),
        (HOST, [PUBLIC, "10.0.0.1"], "company_proxy_resolves", {"company_proxy_resolves": True}),
        ("*.example.com", [PUBLIC], f"--allow-host {HOST}", {"allow": [HOST]}),
    ],
)
async def test_it_gets_no_name_that_could_lead_past_the_check(
    proxy, allow, answers, mend, allowed_by
):
    async with proxy(allow=[allow]) as rig, squid(rig) as seen:
        rig.answers = answers
        assert (await rig.http(f"http://{HOST}/")).status == 403
    assert {each.target for each in seen} <= {f"{PUBLIC}:80"}
    assert mend in rig.proxy.blocked()[0].mend
    async with proxy(**{"allow": [allow], **allowed_by}) as rig, squid(rig):
        rig.answers = answers
        assert (await rig.http(f"http://{HOST}/")).body == b"hello"


async def test_a_fixed_address_is_what_it_is_asked_for(proxy):
    async with proxy(allow=[HOST], addresses={HOST: "10.0.0.1"}) as rig, squid(rig) as seen:
        await rig.http(f"http://{HOST}/")
    assert (seen[-1].target, seen[-1].headers["host"]) == ("http://10.0.0.1/", HOST)


async def test_https_is_never_sent_to_it_in_the_clear(proxy):
    async with proxy(rules=[{"host": HOST}]) as rig, squid(rig) as seen:
        assert (await rig.https(AT)).status == 502
    assert [each.method for each in seen] == ["CONNECT"]


async def test_its_error_page_does_not_carry_its_login_in(proxy):
    async with proxy(allow=[HOST]) as rig, squid(rig, status=403) as seen:
        page = await rig.http(f"http://{HOST}/", "TRACE", headers={"Max-Forwards": 0})
    assert b"Basic%20****" in page.body
    assert LOGIN[:8].encode() not in page.raw
    assert "max-forwards" not in seen[-1].headers


async def test_a_servers_101_does_not_hand_the_sandbox_the_connection_to_it(proxy):
    """A proxy that knows no WebSockets passes a 101 on, and then reads more requests."""
    switching = [b"HTTP/1.1 101 Switching Protocols\r\n\r\n"]
    async with proxy(allow=[HOST]) as rig, await rig.open() as stream:
        with serving(lambda seen: reply(b"", 403) if seen.method == "CONNECT" else switching) as it:
            rig.dial_port = it.server_port
            upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
            await stream.send(request(f"http://{HOST}/", headers=upgrade))
            answer = await stream.receive()
            await stream.send(request("http://evil.test/"))
            await drain(stream)
    assert [each.target for each in it.seen] == [f"{PUBLIC}:80", f"http://{HOST}/"]
    assert answer.startswith(b"HTTP/1.1 502 ")


async def test_its_call_for_a_login_is_explained_to_the_user(proxy, caplog):
    async with proxy(allow=[HOST]) as rig, squid(rig, status=407):
        assert (await rig.http(f"http://{HOST}/")).status == 502
    assert "put USER:PASSWORD@ in" in caplog.text


async def test_one_that_is_down_or_wants_names_is_explained(proxy, caplog):
    async with proxy(allow=[HOST]) as rig:
        async with squid(rig):
            await rig.https(AT)
        rig.dial_port = None
        await rig.https(AT)
        rig.answers = []
        await rig.https(AT)
    refuses, down, unresolved = caplog.messages
    assert "company_proxy_resolves" in refuses
    assert "own proxy does not answer" in down
    assert "company_proxy_resolves" in unresolved


async def test_a_ca_with_no_key_usage_is_trusted_as_curl_trusts_it(
    proxy, server, tmp_path, monkeypatch
):
    def as_in_python_313(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    create = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_313)
    monkeypatch.setenv("NO_PROXY", "*")
    with monkeypatch.context() as patch:
        patch.setattr(x509, "KeyUsage", lambda **_: x509.OCSPNoCheck())
        server.authority = authority.Authority()
    async with proxy(rules=[{"host": HOST}]) as rig:
        assert (await rig.https(AT)).status == 502  # not until it is in the bundle
    (tmp_path / "host-bundle.pem").write_bytes(server.authority.certificate)
    async with proxy(rules=[{"host": HOST}]) as rig:
        assert (await rig.https(AT)).body == b"hello"
