"""Chooses the proxy that the host itself must use, for the gateway, a forge or the sandbox's proxy.

Loopback is always reached directly. For any other host, HTTPS_PROXY or HTTP_PROXY counts, or else
ALL_PROXY, unless NO_PROXY covers it. Where no such variable is set, macOS's own settings count.
"""

import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import httpx2

from orchestrator.config.hosts import address_of, canonical_host, in_no_proxy
from orchestrator.errors import ConfigError


@dataclass(frozen=True, repr=False)
class CompanyProxy:
    """The settings as they were when read: a later change must not take a run past the proxy."""

    urls: Mapping[str, str] = field(default_factory=dict)
    """By the variable's prefix, such as "https". They may hold a password: never show them."""
    from_system: bool = False
    """Then `url_for` can block, for macOS's list of exceptions can take a lookup."""

    @classmethod
    def read(cls) -> Self:
        variables = urllib.request.getproxies_environment()
        system = {} if variables else urllib.request.getproxies()
        return cls(variables or system, from_system=bool(system))

    def url_for(self, scheme: str, host: str, port: int) -> str | None:
        """None to connect directly. `host` is ASCII; brackets are optional.

        The URL has a scheme, but is not checked.
        """
        if not (url := self.urls.get(scheme) or self.urls.get("all")):
            return None
        with suppress(ValueError):
            host = canonical_host(f"[{host.strip('[]')}]" if ":" in host else host)
        address = address_of(host)
        if host == "localhost" or (address and address.is_loopback):
            return None
        if in_no_proxy(self.urls.get("no", ""), host, port):
            return None
        if self.from_system and urllib.request.proxy_bypass(f"{host}:{port}"):
            return None
        return url if "://" in url else f"http://{url}"


def proxy_for(url: httpx2.URL) -> httpx2.URL | None:
    """For a request of the host's own, by the settings as they are now."""
    port = url.port or (443 if url.scheme == "https" else 80)
    if not (chosen := CompanyProxy.read().url_for(url.scheme, url.raw_host.decode(), port)):
        return None
    with suppress(httpx2.InvalidURL):
        if (proxy := httpx2.URL(chosen)).scheme in ("http", "https") and proxy.host:
            return proxy
    raise ConfigError(
        f"The host's proxy for {url.host} is not an http:// or https:// URL. "
        "Correct HTTPS_PROXY or ALL_PROXY, or add the host to NO_PROXY."
    )
