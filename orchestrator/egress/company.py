"""Chooses the proxy that the host itself must use, for the gateway and the sandbox's proxy alike.

Loopback is always reached directly. For any other host, HTTPS_PROXY or HTTP_PROXY counts, or else
ALL_PROXY, unless NO_PROXY covers it. Where no such variable is set, macOS's own settings count.
"""

from contextlib import suppress

from orchestrator.config.hosts import address_of, canonical_host, in_no_proxy


def proxy_for(scheme: str, host: str, port: int) -> str | None:
    """The proxy's URL, or None to connect directly. `host` is ASCII; brackets are optional.

    The URL has a scheme, but is not checked, and it may hold a password: never show it.
    """
    import urllib.request  # slow to import

    with suppress(ValueError):
        host = canonical_host(f"[{host.strip('[]')}]" if ":" in host else host)
    address = address_of(host)
    if host == "localhost" or (address and address.is_loopback):
        return None
    variables = urllib.request.getproxies_environment()
    proxies = variables or urllib.request.getproxies()
    url = proxies.get(scheme) or proxies.get("all")
    if not url or in_no_proxy(variables.get("no", ""), host, port):
        return None
    if not variables and urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    return url if "://" in url else f"http://{url}"
