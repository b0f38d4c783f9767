import os
import socket

import pytest

from orchestrator.config import SandboxConfig
from orchestrator.records.runs import RunStore
from tests.proxy.rig import running
from tests.proxy.server import serving


@pytest.fixture(autouse=True)
def no_company_proxy(monkeypatch):
    theirs = ("_PROXY", "_CA_BUNDLE", "_CA_CERTS")
    for name in [name for name in os.environ if name.upper().endswith(theirs)]:
        monkeypatch.delenv(name)


@pytest.fixture
def no_dns(monkeypatch):
    """Fails the test if the host looks up an example name."""
    real, asked = socket.getaddrinfo, []

    def guarded(host, *rest, **options):
        if ".example." not in str(host):
            return real(host, *rest, **options)
        asked.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not asked


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server whose CA is the only one that the host trusts."""
    with serving() as server:
        bundle = tmp_path / "host-bundle.pem"
        bundle.write_bytes(server.authority.certificate)
        monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
        yield server


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    """One for all, because making a database takes longer than most of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCHESTRATOR_HOME", str(tmp_path_factory.mktemp("proxy-state")))
        return RunStore(SandboxConfig().records)


@pytest.fixture
def proxy(shared_store, server):
    """`async with proxy(allow=[...]) as rig`, with the keys of `[network]`."""
    return lambda asking=None, **network: running(shared_store, server, network, asking)
