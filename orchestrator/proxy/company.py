"""The proxy that the host itself must use, as HTTPS_PROXY, HTTP_PROXY and NO_PROXY say.

Its password goes to that proxy and nowhere else: not into an error, nor the container.
"""

import base64
import urllib.request
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

import h11
from anyio.abc import ByteStream

from orchestrator.config.hosts import Target, in_no_proxy
from orchestrator.egress.http import Headers
from orchestrator.errors import ConfigError
from orchestrator.guard.network.request import Origin
from orchestrator.proxy.injection import spellings
from orchestrator.proxy.link import Link
from orchestrator.proxy.refusal import NoTunnel, Unreachable

# What proxies answer when their rules forbid a tunnel. Squid's is 403.
_FORBIDDEN = (400, 403, 405, 501, 502)
# With Max-Forwards, a TRACE would have the proxy itself echo the request. After Upgrade, a server's
# 101 would leave the container talking to that proxy, about any host.
_NOT_FOR_A_PROXY = (b"max-forwards", b"upgrade")
_LOGIN = (
    "put USER:PASSWORD@ in the host's HTTPS_PROXY and HTTP_PROXY. For NTLM or Kerberos, "
    "point them at a local relay that logs in"
)
LET_IT_RESOLVE = "if that proxy wants names, set network.company_proxy_resolves = true"


@dataclass(frozen=True)
class Hop:
    """One proxy server."""

    host: str
    port: int
    tls: bool
    headers: Headers = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        headers = []
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers.append((b"proxy-authorization", b"Basic " + base64.b64encode(login.encode())))
        tls = parts.scheme == "https"
        return cls(parts.hostname, parts.port or (443 if tls else 80), tls, headers)

    async def connect(self, stream: ByteStream, target: Target) -> None:
        """Turn a connection to this proxy into one to `target`."""
        link, authority = Link(stream), str(target).encode()
        headers = [(b"host", authority), *self.headers]
        await link.send(h11.Request(method="CONNECT", target=authority, headers=headers))
        await link.send(h11.EndOfMessage())
        status = (await link.response()).status_code
        _require_login(status)
        if status in _FORBIDDEN:
            raise NoTunnel(f"the host's own proxy answered {status}")
        if status // 100 != 2:
            raise Unreachable(f"the host's own proxy answered {status}")


class ProxiedLink(Link):
    """Plain HTTP to one server with no tunnel: the proxy reads each request and sends it on."""

    def __init__(self, stream: ByteStream, hop: Hop, origin: Origin) -> None:
        super().__init__(stream)
        self._hop = hop
        self._url = f"http://{origin.authority}".encode()
        # Squid's error pages quote the request, its login included.
        logins = [value.split()[1].rstrip(b"=").decode() for _, value in hop.headers]
        self.secrets = frozenset().union(*map(spellings, logins))

    async def send(self, event: h11.Event) -> None:
        if isinstance(event, h11.Request):
            headers = [pair for pair in event.headers if pair[0] not in _NOT_FOR_A_PROXY]
            event = h11.Request(
                method=event.method,
                target=self._url + event.target,
                headers=headers + self._hop.headers,
            )
        await super().send(event)

    async def response(self) -> h11.Response | h11.InformationalResponse:
        reply = await super().response()
        _require_login(reply.status_code)
        return reply


def _require_login(status: int) -> None:
    if status == 407:
        raise Unreachable("the host's own proxy answered 407, asking for a login", _LOGIN)


@dataclass(frozen=True)
class CompanyProxy:
    hops: dict[str, Hop]
    """By the scheme that each serves."""
    bypass: str

    @classmethod
    def from_environment(cls) -> Self:
        variables = urllib.request.getproxies_environment()
        hops = {}
        for scheme in ("http", "https"):
            name = scheme if scheme in variables else "all"
            try:
                if name in variables:
                    hops[scheme] = Hop.parse(variables[name])
            except ValueError:
                raise ConfigError(
                    f"{name.upper()}_PROXY is not an http:// or https:// URL, so the sandbox's "
                    "proxy cannot use it. Correct it or unset it."
                ) from None
        return cls(hops, variables.get("no", ""))

    def hop(self, origin: Origin) -> Hop | None:
        """The proxy to use for this server, if any."""
        if in_no_proxy(self.bypass, origin.target.host, origin.target.port):
            return None
        return self.hops.get("https" if origin.tls else "http")
