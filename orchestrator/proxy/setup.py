"""Points a container's tools at the proxy, and has them trust its CA.

Nothing that goes in is secret, and nothing is a guard: a tool that ignores it finds no network.
"""

from dataclasses import dataclass
from typing import Self

from orchestrator.config.hosts import HostPattern
from orchestrator.config.network import Network
from orchestrator.egress.company import CompanyProxy
from orchestrator.egress.trust import host_certificates
from orchestrator.layout import GATEWAY_PORT, HOME, HOSTNAME
from orchestrator.proxy.authority import Authority
from orchestrator.proxy.hop import usable_company_proxy
from orchestrator.tasks import in_thread
from orchestrator.wire.guest import Guest

BUNDLE = f"{HOME}/.ca-bundle.pem"

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, Python, Go, uv
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",  # Node, and Claude Code itself
    "npm_config_cafile",  # or a `cafile` in the image's npmrc would win over Node's
    "CARGO_HTTP_CAINFO",
)


@dataclass(frozen=True)
class Setup:
    """What a sandbox's proxy needs that does not depend on the run."""

    environment: dict[str, str]
    authority: Authority
    trusted: bytes
    """The host's CA bundle."""
    company: CompanyProxy

    @classmethod
    def create(cls, network: Network, port: int) -> Self:
        trusted, company = host_certificates(), usable_company_proxy()
        return cls(environment(network, port), Authority(), trusted, company)


async def prepare(guest: Guest, network: Network, port: int) -> Setup:
    """Make the sandbox's CA, and have the container trust it beside those that the host trusts."""
    setup = await in_thread(Setup.create, network, port)
    await guest.write_file(BUNDLE, setup.authority.certificate + setup.trusted)
    return setup


def prepare_offline() -> Setup:
    """For a proxy that only refuses. The host's own proxy and CAs do not matter to it."""
    return Setup({}, Authority(), b"", CompanyProxy())


def environment(network: Network, port: int) -> dict[str, str]:
    return {
        **dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{port}"),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(_direct(network))),
        **dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE),
        "NODE_USE_ENV_PROXY": "1",
    }


def _direct(network: Network) -> list[str]:
    """Loopback means the container's own, unless the config names that spelling of the host's."""
    patterns = [*network.allow, *(rule.host for rule in network.rules)]
    named = {HostPattern.parse(pattern).host.strip("[]") for pattern in patterns}
    own = ("localhost", "127.0.0.1", "::1", "0.0.0.0", HOSTNAME)
    direct = [host for host in own if host not in named]
    if "127.0.0.1" in named:
        direct.append(f"127.0.0.1:{GATEWAY_PORT}")
    if not any(host.startswith("127.") for host in named):
        direct.append("127.0.0.0/8")
    return direct
