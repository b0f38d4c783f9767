"""Speaks to the proxy that the host itself must use.

Its password goes to that proxy and nowhere else: not into an error, nor the container.
"""

import base64
from urllib.parse import unquote, urlsplit

import h11
from anyio.abc import ByteStream

from orchestrator.egress.company import CompanyProxy
from orchestrator.egress.http import Headers
from orchestrator.errors import ConfigError
from orchestrator.guard.network.request import Origin
from orchestrator.proxy.keyring import spellings
from orchestrator.proxy.link import Link, NetworkFailure

# What proxies answer when their rules forbid a tunnel. Squid's is 403.
_FORBIDDEN = (400, 403, 405, 501, 502)
# With Max-Forwards, a TRACE would have the proxy itself echo the request. After Upgrade, a server's
# 101 would leave the container talking to that proxy, about any host.
_NOT_FOR_A_PROXY = (b"max-forwards", b"upgrade")
_LOGIN = (
    "put USER:PASSWORD@ in the host's HTTPS_PROXY and HTTP_PROXY. For NTLM or Kerberos, "
    "point them at a local relay that logs in"
)


class NoTunnel(NetworkFailure):
    """The host's own proxy will not CONNECT there, but may take a plain request."""


class Hop:
    """One proxy server. Raises ValueError if `url` is not one."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        self.tls = parts.scheme == "https"
        self.host, self.port = parts.hostname, parts.port or (443 if self.tls else 80)
        self.headers: Headers = []
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            self.headers.append((b"proxy-authorization", b"Basic " + base64.b64encode(login)))


class HopLink(Link):
    """Speaks to a proxy about one server: it opens a tunnel, or sends each plain request on."""

    def __init__(self, stream: ByteStream, hop: Hop, origin: Origin) -> None:
        super().__init__(stream)
        self._login, self._origin = hop.headers, origin
        # Squid's error pages quote the request, its login included.
        self.secrets = spellings(value.split()[1].rstrip(b"=").decode() for _, value in hop.headers)

    async def connect(self) -> None:
        """Turn `stream` into a connection to the server itself."""
        authority = str(self._origin.target)
        await super().begin("CONNECT", authority, [(b"host", authority.encode()), *self._login])
        status = (await self.response()).status_code
        if status // 100 != 2:
            failure = NoTunnel if status in _FORBIDDEN else NetworkFailure
            raise failure(f"the host's own proxy answered {status}")

    async def begin(self, method: str, target: str, headers: Headers) -> None:
        kept = [pair for pair in headers if pair[0] not in _NOT_FOR_A_PROXY]
        await super().begin(method, f"http://{self._origin.authority}{target}", kept + self._login)

    async def response(self) -> h11.Response | h11.InformationalResponse:
        if (reply := await super().response()).status_code == 407:
            raise NetworkFailure("the host's own proxy answered 407, asking for a login", _LOGIN)
        return reply


def usable_company_proxy() -> CompanyProxy:
    """Raises ConfigError if the host has a proxy that we cannot use."""
    company = CompanyProxy.read()
    proxies = company.urls
    names = [scheme if scheme in proxies else "all" for scheme in ("http", "https")]
    for name in filter(proxies.get, names):
        try:
            Hop(proxies[name])
        except ValueError:
            raise ConfigError(
                f"{name.upper()}_PROXY is not an http:// or https:// URL, so the sandbox's "
                "proxy cannot use it. Correct it or unset it."
            ) from None
    return company
