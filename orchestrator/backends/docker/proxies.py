"""Decides which proxies an image build is told of, and whether it needs the host's network. Pure.

A build has a network of its own, where a proxy on this machine's loopback is out of reach.
"""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

_KINDS = ("http", "https", "no")


@dataclass(frozen=True)
class BuildNetwork:
    variables: dict[str, str]
    host_network: bool = False
    notice: str | None = None


def for_build(host: Mapping[str, str], docker: Mapping[str, str], local: bool) -> BuildNetwork:
    """`host` has this machine's proxies by scheme, and `docker` those of Docker's config.json.

    `local` says that the engine can give a build this machine's network.
    """
    theirs = {kind: docker[f"{kind}Proxy"] for kind in _KINDS if docker.get(f"{kind}Proxy")}
    ours = {kind: host[kind] for kind in _KINDS if kind in host}
    reachable = _off_loopback(theirs) | _off_loopback(ours)
    stranded = {kind: url for kind, url in (theirs | ours).items() if kind not in reachable}
    if not stranded:
        return BuildNetwork(variables(reachable))
    problem = f"The proxy for {' and '.join(stranded)} is on this machine's loopback"
    if local:
        notice = f"{problem}, so the build shares this machine's network."
        return BuildNetwork(variables(reachable | stranded), True, notice)
    return BuildNetwork(
        variables(reachable),
        notice=f"{problem}, which a build on this engine cannot reach, so it goes without. If it "
        "needs one, set `proxies` in Docker's config.json to an address that containers can reach.",
    )


def variables(proxies: Mapping[str, str]) -> dict[str, str]:
    """In both cases, since apt reads only the lower."""
    lower = {f"{kind}_proxy": proxies[kind] for kind in _KINDS if kind in proxies}
    return lower | {name.upper(): value for name, value in lower.items()}


def _off_loopback(proxies: Mapping[str, str]) -> dict[str, str]:
    return {kind: url for kind, url in proxies.items() if kind == "no" or not _on_loopback(url)}


def _on_loopback(url: str) -> bool:
    try:
        name = (urlsplit(url if "://" in url else f"//{url}").hostname or "").rstrip(".")
        if name.rpartition(".")[2] == "localhost":
            return True
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
