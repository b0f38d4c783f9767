"""The `[network]` section's errors, and what is handed to the container."""

import os

import anyio
import pytest

from orchestrator.config import SandboxConfig
from orchestrator.config.network import Network
from orchestrator.errors import ConfigError
from orchestrator.layout import GATEWAY_PORT
from orchestrator.proxy.authority import Authority
from orchestrator.proxy.setup import BUNDLE, Setup, environment
from tests.proxy import sites


def rule(**fields):
    return {"rules": [{"host": "a.test", **fields}]}


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"allow": ["https://a.test/x"]}, r"network.allow\[0\]: give a host"),
        ({"allow": ["*a.test"]}, "whole leading labels"),
        ({"allow": ["*.1.2.3.4"]}, "not with an address"),
        ({"allow": ["a.test:0"]}, "1 to 65535"),
        ({"allow": ["::1"]}, "in brackets"),
        ({"allow": [""]}, "only letters"),
        ({"allow": ["bücher.test"]}, "xn--"),
        ({"allow_private": ["10.0.0.1/8"]}, "host bits"),
        ({"addresses": {"a.test": "b.test"}}, "IPv4 or IPv6"),
        (rule(methods=[]), "at least 1"),
        (rule(paths=[]), "at least 1"),
        (rule(methods=["*"]), "leave `methods` out"),
        (rule(paths=["acme/*"]), 'starts with "/"'),
        (rule(paths=["/a?b=*"]), "matched exactly"),
        (rule(credential={"env": "T", "template": "Bearer"}), r"must hold \{\}"),
        (rule(credential={"env": "T", "template": "{}\r\nX: y"}), "one line"),
        (rule(credential={"env": "T", "header": "Host"}), "cannot carry"),
        (rule(credential={"env": "T", "username": "u", "template": "{}"}), "not both"),
        (rule(host="*.a.test", credential={"env": "T"}), "for one host"),
    ],
)
def test_a_wrong_setting_is_named_with_its_mend(network, message):
    with pytest.raises(ConfigError, match=message):
        SandboxConfig.load(network={"mode": "proxy", **network})


def test_an_allowlist_is_not_silently_ignored():
    with pytest.raises(ConfigError, match='mode = "proxy"'):
        SandboxConfig.load(network={"allow": ["a.test"]})


@pytest.mark.parametrize(
    ("allow", "direct"),
    [
        (["*"], "localhost,127.0.0.1,::1,0.0.0.0,sandbox,127.0.0.0/8"),
        (["localhost:8000"], "127.0.0.1,::1,0.0.0.0,sandbox,127.0.0.0/8"),
        (["127.0.0.1:8000"], f"localhost,::1,0.0.0.0,sandbox,127.0.0.1:{GATEWAY_PORT}"),
    ],
)
def test_the_gateway_always_stays_direct(allow, direct):
    variables = environment(Network(mode="proxy", allow=allow), 1)
    assert variables["NO_PROXY"] == variables["no_proxy"] == direct


async def test_the_variables_are_enough_for_npm(proxy, server, tmp_path):
    """On the host, because the default image has no Node."""
    server.answer, bundle = sites.npm_registry, tmp_path / "bundle.pem"
    (tmp_path / "package.json").write_text("{}")
    (tmp_path / ".npmrc").write_text(f"cafile={tmp_path / 'host-bundle.pem'}")
    async with proxy(rules=[{"host": "npm.example.com", "paths": ["/@acme*"]}]) as rig:
        bundle.write_bytes(rig.setup.authority.certificate)
        given = environment(Network(), rig.port)
        variables = {name: value.replace(BUNDLE, str(bundle)) for name, value in given.items()}
        await anyio.run_process(
            "npm install @acme/greeting --registry https://npm.example.com "
            "--fetch-retries 0 --no-audit --no-update-notifier",
            env={**variables, "PATH": os.environ["PATH"], "HOME": str(tmp_path)},
            cwd=tmp_path,
        )
    assert (tmp_path / "node_modules/@acme/greeting/package.json").exists()


def test_a_key_in_the_hosts_bundle_stays_on_the_host(server, tmp_path):
    with (tmp_path / "host-bundle.pem").open("a") as bundle:
        bundle.write("-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n")
    assert Setup.create(Network(), 1).trusted == server.authority.certificate


def test_a_companys_extra_bundle_is_added_once(server, tmp_path, monkeypatch):
    extra = tmp_path / "extra.pem"
    extra.write_bytes(Authority().certificate + server.authority.certificate)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(extra))
    assert Setup.create(Network(), 1).trusted.count(b"BEGIN CERTIFICATE") == 2


def test_a_missing_bundle_is_an_error_and_not_a_reason_to_use_another(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(ConfigError, match="Set SSL_CERT_FILE"):
        Setup.create(Network(), 1)
