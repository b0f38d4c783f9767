"""How the host reaches the provider: through its own proxy, trusting its own certificates.

What is slow to make, the TLS context, is made once in a process.
"""

import asyncio
import base64
import ipaddress
import os
import ssl
import urllib.parse
import urllib.request
from contextlib import suppress
from functools import lru_cache

import httpcore2  # noqa: F401  (httpx2 would import it during the first request)
import httpx2

from orchestrator.config.hosts import in_no_proxy
from orchestrator.egress import trust
from orchestrator.errors import ConfigError

_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=8, keepalive_expiry=30)
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


async def transport_to(base_url: str) -> httpx2.AsyncHTTPTransport:
    """A bare transport: unlike a client, it knows nothing of redirects, cookies or .netrc."""
    url = _checked(base_url)
    proxy = _company_proxy(url)
    tls = _NO_TRUST
    if "https" in (url.scheme, proxy and proxy.scheme):
        tls = await asyncio.to_thread(_context, *map(os.environ.get, trust.VARIABLES))
    via = proxy and httpx2.Proxy(proxy, ssl_context=tls if proxy.scheme == "https" else None)
    return httpx2.AsyncHTTPTransport(verify=tls, proxy=via, limits=_POOL)


def proxy_login(base_url: str) -> set[str]:
    """The login to the host's proxy, in the spellings in which its error pages quote a request."""
    proxy = _company_proxy(_checked(base_url))
    if not (proxy and proxy.userinfo):
        return set()
    login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode().rstrip("=")
    return {login, urllib.parse.quote(login), urllib.parse.quote(login, safe="")}


def _checked(base: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(base)
        plain = not url.userinfo and not {"?", "#"} & set(base) and (url.port or 0) < 2**16
        if url.scheme in ("http", "https") and url.host and plain:
            return url
    raise ConfigError(
        "gateway.base_url, or else ANTHROPIC_BASE_URL, must look like https://HOST[:PORT][/PATH], "
        "with no user name, password or query."
    )


def _company_proxy(url: httpx2.URL) -> httpx2.URL | None:
    """The proxy that HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY choose for `url`."""
    with suppress(ValueError):
        if url.host == "localhost" or ipaddress.ip_address(url.host).is_loopback:
            return None
    proxies = urllib.request.getproxies()
    chosen = proxies.get(url.scheme) or proxies.get("all")
    if not chosen or urllib.request.proxy_bypass(url.netloc.decode()):  # macOS's settings too
        return None
    host = f"[{url.host}]" if ":" in url.host else url.host
    if in_no_proxy(proxies.get("no", ""), host, url.port or (443 if url.scheme == "https" else 80)):
        return None
    with suppress(httpx2.InvalidURL):
        proxy = httpx2.URL(chosen if "://" in chosen else f"http://{chosen}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise ConfigError(
        f"The host's proxy for {url.host} is not an http:// or https:// URL. "
        "Correct HTTPS_PROXY or ALL_PROXY, or add the host to NO_PROXY."
    )


@lru_cache(maxsize=1)
def _context(*chosen: str | None) -> ssl.SSLContext:
    """Reading the bundles would slow every warm start, so it is done again only for new ones."""
    return trust.client_context(trust.host_certificates())
