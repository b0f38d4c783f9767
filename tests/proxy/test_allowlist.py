"""The faults that egress proxies have shipped, each beside the request that should get through."""

import ssl

import anyio
import pytest

from orchestrator.guard.network.addresses import non_public_kind
from orchestrator.proxy.dial import system_resolver
from tests.proxy.rig import PUBLIC, drain, parsed, request

HOST = "pkg.example.com"


async def both_ways(rig, authority):
    """The status of a plain request and of a CONNECT."""
    plain = await rig.http(f"http://{authority}/")
    async with rig.tunnel(authority) as (answer, _):
        return {plain.status, answer.status}


async def test_an_allowed_host_is_reached_in_plain_http(proxy):
    async with proxy(allow=[HOST]) as rig:
        answer = await rig.http(f"http://{HOST}/a?b=c", "POST", body=b"data")
    [seen] = rig.server.seen
    assert (answer.status, answer.body) == (200, b"hello")
    assert (seen.target, seen.headers["host"], seen.body) == ("/a?b=c", HOST, b"data")
    assert (rig.looked_up, rig.dialled) == ([HOST], [(PUBLIC, 80)])


async def test_an_allowed_host_is_tunnelled_with_its_own_certificate(proxy, server):
    async with proxy(allow=[HOST]) as rig:
        answer = await rig.https(f"{HOST}:443", trusting=[server.authority])
    assert answer.body == b"hello"
    assert rig.dialled == [(PUBLIC, 443)]


@pytest.mark.parametrize("network", [{}, {"mode": "none", "allow": [HOST]}])
async def test_an_empty_list_or_mode_none_denies_all(proxy, network):
    async with proxy(**network) as rig:
        assert await both_ways(rig, f"{HOST}:443") == {403}
    assert rig.untouched


async def test_only_the_named_ports_are_open(proxy):
    async with proxy(allow=[HOST, "other.example.com:8443"]) as rig:
        for closed in [f"{HOST}:22", f"{HOST}:8443", "other.example.com:80"]:
            assert await both_ways(rig, closed) == {403}
        assert rig.untouched
        assert await both_ways(rig, "other.example.com:8443") == {200}


async def test_no_other_name_passes_for_an_allowed_one(proxy):
    names = [
        f"evil.test\0.{HOST}",
        f"{HOST}\0.evil.test",
        "evil.test%00.example.org",
        f"{HOST}.evil.test",
        f"evil{HOST}",
        f"sub.{HOST}",
        f"{HOST}..",
        f"[{HOST}]",
        f"{HOST}@evil.test",
        f"evil.test@{HOST}",
        "evil.test\\.example.org",
        "evil.test#.example.org",
        "p\u212ag.example.com",
        "evilexample.org",
        "example.org",
        ".example.org",
        "*.example.org",
    ]
    async with proxy(allow=[HOST, "*.example.org"]) as rig:
        for name in names:
            assert await both_ways(rig, f"{name}:443") <= {400, 403}, name
        for port in ["0443", "+443", "65979", "443:443", "0x1bb", "4_43", ""]:
            assert await both_ways(rig, f"{HOST}:{port}") == {400}, port
        assert rig.untouched
        assert await both_ways(rig, "a.b.example.org:443") == {200}


async def test_resolver_and_server_get_the_spelling_that_was_judged(proxy):
    async with proxy(allow=[HOST]) as rig:
        await rig.http("http://PKG.Example.COM.:80/")
    assert (rig.looked_up, rig.server.seen[0].headers["host"]) == ([HOST], HOST)


async def test_no_wildcard_covers_an_address_however_it_is_spelt(proxy):
    spellings = ["127.0.0.1", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.0.0.1."]
    spellings += ["0", "[::1]", "[::ffff:7f00:1]", "[fe80::1%25eth0]", "[127.0.0.1]", PUBLIC]
    async with proxy(allow=["*"]) as rig:
        for name in [*spellings, "localhost"]:
            assert await both_ways(rig, f"{name}:80") <= {400, 403}, name
        assert rig.untouched
        assert await both_ways(rig, f"{HOST}:80") == {200}


async def test_an_allowed_name_cannot_lead_to_a_non_public_address(proxy):
    addresses = ["127.0.0.1", "10.1.2.3", "169.254.169.254", "0.0.0.0", "::1", "fd00:ec2::254"]
    addresses += ["::ffff:10.1.2.3", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"]
    async with proxy(allow=[HOST], allow_private=["10.9.0.0/16"]) as rig:
        for address in addresses:
            rig.answers = [address]
            assert await both_ways(rig, f"{HOST}:80") == {403}, address
        assert not rig.dialled
        rig.answers = ["10.9.8.7"]
        assert (await rig.http(f"http://{HOST}/")).status == 200
    assert rig.dialled == [("10.9.8.7", 80)]


@pytest.mark.parametrize(
    ("host", "addresses", "dialled"),
    [
        ("10.1.2.3", {}, "10.1.2.3"),
        ("[fd00::1]", {}, "fd00::1"),
        ("localhost", {}, "127.0.0.1"),
        (HOST, {HOST: "192.168.0.9"}, "192.168.0.9"),
    ],
)
async def test_an_address_that_the_config_names_needs_no_lookup(proxy, host, addresses, dialled):
    async with proxy(allow=[f"{host}:81"], addresses=addresses) as rig:
        assert (await rig.http(f"http://{host}:81/")).status == 200
    assert (rig.looked_up, rig.dialled) == ([], [(dialled, 81)])


async def test_the_systems_resolver_gives_addresses_that_can_be_checked():
    answers = await system_resolver("localhost")
    assert {non_public_kind(address) for address in answers} == {"loopback"}


async def test_a_fixed_address_does_not_allow_its_name(proxy):
    async with proxy(addresses={HOST: PUBLIC}) as rig:
        assert await both_ways(rig, f"{HOST}:80") == {403}
    assert rig.untouched


async def test_the_address_dialled_is_the_one_checked(proxy):
    async with proxy(allow=[HOST]) as rig:
        rig.answers = ["10.0.0.1", PUBLIC]
        async with rig.tunnel(f"{HOST}:443") as (_, stream):
            rig.answers = ["127.0.0.1"]  # rebound between the check and the connection
            await rig.handshake(stream, HOST)
    assert (rig.looked_up, rig.dialled) == ([HOST], [(PUBLIC, 443)])


@pytest.mark.parametrize("name", ["evil.example.com", None])
@pytest.mark.parametrize("network", [{"allow": ["*.example.com"]}, {"rules": [{"host": HOST}]}])
async def test_the_tls_server_name_must_be_the_connect_target(proxy, network, name):
    async with proxy(**network) as rig:
        async with rig.tunnel(f"{HOST}:443") as (_, stream):
            with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
                await rig.handshake(stream, name)
        assert not rig.dialled
        assert (await rig.https(f"{HOST}:443")).status == 200
    assert "TLS" in rig.proxy.blocked()[0].reason


async def test_a_tunnel_to_an_address_carries_no_server_name(proxy):
    async with proxy(allow=["127.0.0.1:443"]) as rig:
        async with rig.tunnel("127.0.0.1:443") as (_, stream):
            with pytest.raises(ssl.SSLError):
                await rig.handshake(stream, HOST)
        assert not rig.dialled
        assert (await rig.https("127.0.0.1:443")).status == 200


@pytest.mark.parametrize("opening", [b"SSH-2.0-x\r\n\r\n", b"\x15\x03\x01\x00\x02\x01\x5a\x16"])
async def test_a_tunnel_carries_nothing_but_tls_or_http(proxy, opening):
    async with proxy(allow=[HOST]) as rig, rig.tunnel(f"{HOST}:443") as (_, stream):
        await stream.send(opening)
        assert parsed(await drain(stream)).status == 400
    assert not rig.dialled


@pytest.mark.parametrize(
    ("header", "status"), [("evil.test", 403), (f"{HOST}:81", 403), (HOST, 200)]
)
async def test_the_host_header_must_be_the_target(proxy, header, status):
    async with proxy(allow=[HOST]) as rig:
        assert (await rig.http(f"http://{HOST}/", host=header)).status == status
        async with rig.tunnel(f"{HOST}:80") as (_, stream):
            await stream.send(request("/", host=header))
            assert parsed(await drain(stream)).status == status
    async with proxy(rules=[{"host": HOST}]) as inspected:
        assert (await inspected.https(f"{HOST}:443", host=header)).status == status
    assert len(rig.dialled + inspected.dialled) == (3 if status == 200 else 0)


async def test_each_request_on_a_kept_connection_is_judged(proxy):
    urls = [f"http://{HOST}/1", "http://other.example.com/2", "http://evil.test/3"]
    async with proxy(allow=["*.example.com"]) as rig, await rig.open() as stream:
        await stream.send(b"".join(request(url, close=False) for url in urls))
        assert (await drain(stream)).count(b"hello") == 2
    assert rig.looked_up == [HOST, "other.example.com"]
    assert (len(rig.dialled), rig.decisions) == (2, ["allow", "allow", "deny"])


@pytest.mark.parametrize("target", ["api.anthropic.com:443", "llm.example.com:443"])
async def test_only_a_rule_with_its_name_opens_the_model_api(proxy, monkeypatch, target):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://LLM.example.com/v1")
    for network in [{"allow": ["*", target]}, {"rules": [{"host": "*"}]}]:
        async with proxy(**network) as rig:
            assert await both_ways(rig, target) == {403}
            assert await both_ways(rig, target.replace("443", "80")) == {403}
        assert rig.untouched
        assert "spend caps" in rig.proxy.blocked()[0].mend
    async with proxy(rules=[{"host": target}]) as rig:
        assert (await rig.https(target)).status == 200


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("https://b\u00fccher.example.com", "xn--bcher-kva.example.com:443"),
        ("https://llm.example.com:/v1", "llm.example.com:443"),
    ],
)
async def test_the_models_address_is_read_as_the_gateway_reads_it(proxy, url, target):
    async with proxy(allow=["*"]) as rig:
        rig.proxy.reserve(url)
        assert await both_ways(rig, target) == {403}
    assert rig.untouched


async def test_a_model_on_loopback_is_not_reached_as_localhost(proxy):
    async with proxy(allow=["localhost:4000", "localhost:4001"]) as rig:
        rig.proxy.reserve("http://127.0.0.1:4000")
        assert await both_ways(rig, "localhost:4000") == {403}
        assert rig.untouched
        assert await both_ways(rig, "localhost:4001") == {200}


async def test_closing_the_proxy_cuts_its_tunnels(proxy):
    async with proxy(allow=[HOST]) as rig, rig.tunnel(f"{HOST}:443") as (_, stream):
        tls = await rig.handshake(stream, HOST)
        await rig.proxy.aclose()
        with anyio.fail_after(30):
            assert await drain(tls) == b""
