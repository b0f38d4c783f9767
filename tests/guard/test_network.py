"""Properties of the code that reads hostile names, addresses, paths and TLS hellos."""

import base64
import posixpath
import socket
import ssl
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import pairwise
from operator import add
from string import ascii_lowercase, digits
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from orchestrator.config.hosts import Target, address_of, canonical_host, patterns_for
from orchestrator.egress.echo import Mask
from orchestrator.guard.network import hello, paths
from orchestrator.guard.network.addresses import non_public_kind
from orchestrator.guard.network.request import read_url
from orchestrator.guard.verdict import Denied
from orchestrator.proxy.keyring import spellings

VISIBLE = "".join(map(chr, range(0x21, 0x7F)))


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


labels = st.builds(
    add, st.sampled_from(ascii_lowercase), st.text(ascii_lowercase + digits, max_size=8)
)
names = st.lists(labels, min_size=1, max_size=4).map(".".join)
numbers = st.lists(
    st.sampled_from(["1", "127", "010", "0x7f", "0X1", "65536"]), min_size=1, max_size=4
)
hosts = st.one_of(
    names,
    numbers.map(".".join),
    made_of(*"aB1.-[]:@%\\\0\n\u212a", "::1", "::ffff:1.2.3.4", ":80"),
    st.ip_addresses(v=6).map(lambda address: f"[{address.exploded}]"),
)


@given(hosts)
def test_a_canonical_host_has_one_reading(text):
    try:
        host = canonical_host(text)
    except ValueError:
        return
    assert canonical_host(host) == host
    assert urlsplit(f"http://{host}/").hostname == host.strip("[]")
    with suppress(OSError):  # what the C library takes for an address, we take for the same one
        assert IPv4Address(socket.inet_aton(host)) == address_of(host)


@given(hosts, made_of(*"/?#@\\a", "//b"))
@example("A.b.:81", "?/c")
def test_a_url_goes_where_the_standard_library_thinks(host, rest):
    url = f"http://{host}{rest}"
    with suppress(Denied):
        (origin, resource), parts = read_url(url, None), urlsplit(url)
        name = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        assert origin.target == Target(canonical_host(name), parts.port or 80)
        assert resource.partition("?")[0] == (parts.path or "/")


@given(names, names)
def test_a_wildcard_stops_at_a_label_boundary(prefix, domain):
    assert f"*.{domain}" in patterns_for(f"{prefix}.{domain}")
    for other in (domain, f"{prefix}{domain}", f"{prefix}.{domain}.evil-host"):
        assert f"*.{domain}" not in patterns_for(other)


@given(st.ip_addresses(v=4))
def test_no_ipv6_wrapping_of_an_ipv4_address_is_public(address):
    wrappings = ["::", "::ffff:", "::ffff:0:", "64:ff9b::", "64:ff9b:1::", "2001::", "2a00::5efe:"]
    for wrapped in [
        *(f"{prefix}{address}" for prefix in wrappings),
        0x2002 << 112 | int(address) << 80,
    ]:
        assert non_public_kind(IPv6Address(wrapped))


@given(st.ip_addresses())
def test_what_python_calls_special_is_never_public(address):
    if not address.is_global or address.is_multicast or address.is_reserved:
        assert non_public_kind(address)


@pytest.mark.parametrize(
    "text", ["1.1.1.1", "100.128.0.1", "172.32.0.1", "2001:4860::1", "2a00::1"]
)
def test_ordinary_addresses_are_public(text):
    assert non_public_kind(ip_address(text)) is None


@given(made_of("a", "/", "/", ".", "..", "%2e", "%2F", "%5c", "\\", ";", "%25", "2e", "%20", "%"))
@example("a/%2ea")
def test_a_matching_path_stays_under_its_prefix_however_a_server_reads_it(rest):
    path = f"/ok/{rest}"
    if paths.matches("/ok/*", path):
        for reading in (path, unquote(path), unquote(unquote(path))):
            segments = [part.partition(";")[0] for part in reading.replace("\\", "/").split("/")]
            resolved = posixpath.normpath("/".join(part.strip() for part in segments))
            assert f"{resolved}/".startswith("/ok/")


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def vector(width, data):
    return len(data).to_bytes(width) + data


def record(data):
    return b"\x16\x03\x01" + vector(2, data)


def crafted(*extensions):
    start = b"\x03\x03" + bytes(32) + vector(1, b"") + vector(2, b"\x13\x01") + vector(1, b"\0")
    return record(b"\x01" + vector(3, start + vector(2, b"".join(extensions))))


def named(*names):
    return b"\0\0" + vector(2, vector(2, b"".join(b"\0" + vector(2, name) for name in names)))


@given(st.none() | names, st.sets(st.integers(1, 200), max_size=10), st.integers(0, 200))
def test_the_name_is_found_however_openssls_hello_is_cut_into_records(name, cuts, arrived):
    message = client_hello(name)[5:]
    edges = [0, *sorted(cuts), len(message)]
    data = b"".join(record(message[a:b]) for a, b in pairwise(edges))
    assert hello.server_name(data + b"\x17early data") == name
    with pytest.raises(hello.Incomplete):
        hello.server_name(data[:arrived])


@given(st.dictionaries(st.integers(0, 69), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_hello_passes_only_if_it_still_names_the_target(damage):
    data = bytearray(crafted(named(b"a.example.com")))
    for offset, byte in damage.items():
        data[offset] = byte
    with suppress(hello.Incomplete):
        if hello.check_hello(Target("a.example.com", 443), bytes(data)).allowed:
            assert named(b"a.example.com") in data.lower()


@pytest.mark.parametrize(
    "data",
    [
        crafted(named(b"a.test"), named(b"evil.test")),
        crafted(named(b"a.test", b"evil.test")),
        crafted(named(b"a.test\0evil.test")),
        crafted(named(b"a.test\xff")),
        record(crafted(named(b"a.test"))[5:] + crafted(named(b"evil.test"))[5:]),
        record(b"") * 100,
        b"\x16\x03\x01\xff\xff",
    ],
)
def test_a_hello_with_two_readings_or_no_end_is_refused(data):
    target = Target("a.test", 443)
    assert "malformed" in hello.check_hello(target, data).reason
    assert hello.check_hello(target, crafted(named(b"A.test."))).allowed


@given(st.text(VISIBLE, min_size=12, max_size=40), st.binary(max_size=5), st.binary(max_size=5))
def test_a_secret_is_masked_in_base64_wherever_it_stands(secret, before, after):
    encoded = base64.b64encode(before + secret.encode() + after)
    assert Mask(spellings([secret])).whole(encoded).count(b"*") >= len(secret) * 4 // 3 - 1
