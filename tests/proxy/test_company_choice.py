"""The one rule by which the gateway and the proxy choose the host's own proxy."""

import urllib.request

import pytest

from orchestrator.config.hosts import Target
from orchestrator.egress.company import CompanyProxy

PROXY = "http://proxy.example.com:3128"


def proxy_for(scheme, host, port):
    return CompanyProxy.read().url_for(scheme, host, port)


@pytest.mark.parametrize(
    ("variables", "http", "https"),
    [
        ({}, None, None),
        ({"HTTPS_PROXY": "a.test:1"}, None, "http://a.test:1"),
        ({"ALL_PROXY": PROXY, "HTTP_PROXY": "https://a.test"}, "https://a.test", PROXY),
        ({"HTTPS_PROXY": "a.test", "https_proxy": PROXY}, None, PROXY),
    ],
)
def test_the_variable_for_the_scheme_counts_or_else_all_proxy(monkeypatch, variables, http, https):
    monkeypatch.setattr(urllib.request, "getproxies", dict)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [proxy_for(scheme, "example.com", 1) for scheme in ("http", "https")] == [http, https]


def test_loopback_is_always_direct(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", PROXY)
    for host in ["localhost", "LocalHost.", "127.0.0.2", "::1", "[::1]", "::ffff:127.0.0.1"]:
        assert proxy_for("https", host, 443) is None, host
    for host in ["localhost.example.com", "10.0.0.1", "fd00::1"]:
        assert proxy_for("https", host, 443) == PROXY, host


def test_the_systems_settings_count_only_where_no_variable_is_set(monkeypatch):
    monkeypatch.setattr(urllib.request, "getproxies", lambda: {"https": PROXY})
    monkeypatch.setattr(urllib.request, "proxy_bypass", lambda host: host == "near.test:443")
    assert [proxy_for("https", host, 443) for host in ("far.test", "near.test")] == [PROXY, None]
    monkeypatch.setenv("NO_PROXY", "other.test")
    assert proxy_for("https", "far.test", 443) is None


@pytest.mark.parametrize(
    ("no_proxy", "covered", "not_covered"),
    [
        ("example.com", "a.example.com:80", "badexample.com:80"),
        (".example.com", "example.com:80", "example.com.evil.test:80"),
        ("*.example.com", "a.b.example.com:80", "example.org:80"),
        ("a.test, B.TEST. c.test;,", "b.test:80", "c.test:80"),
        ("example.com:8443", "example.com:8443", "example.com:443"),
        ("10.0.0.0/8", "10.1.2.3:80", "11.1.2.3:80"),
        ("10.1.2.3:81,2.3", "10.1.2.3:81", "10.1.2.3:80"),
        ("fd00::1", "[fd00::1]:80", "[fd00::2]:80"),
        ("[fd00::1]:81,fc00::/16", "[fc00::9]:80", "[fd00::1]:80"),
        ("localhost,*:80", "a.test:80", "a.test:443"),
    ],
)
def test_the_forms_of_no_proxy(monkeypatch, no_proxy, covered, not_covered):
    monkeypatch.setenv("ALL_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    targets = map(Target.parse, (covered, not_covered))
    assert [proxy_for("http", each.host, each.port) for each in targets] == [None, PROXY]
