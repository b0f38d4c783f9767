"""Reads where a request is going. It names one place, or it is refused."""

import re
from dataclasses import dataclass

from orchestrator.config.hosts import Target
from orchestrator.proxy.refusal import Refusal

_URL = re.compile(r"(https?)://([^/?#]*)(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Origin:
    """A server, and whether it is spoken to in TLS."""

    target: Target
    tls: bool

    @property
    def authority(self) -> str:
        """The Host header that it expects."""
        usual = self.target.port == (443 if self.tls else 80)
        return self.target.host if usual else str(self.target)


@dataclass(frozen=True)
class Request:
    origin: Origin
    method: str
    resource: str
    """The path and query, as they were sent."""
    has_body: bool = False
    websocket: bool = False
    """It asks to become one."""

    @property
    def repeatable(self) -> bool:
        return self.method in ("GET", "HEAD") and not self.has_body

    @property
    def path(self) -> str:
        return self.resource.partition("?")[0]

    @property
    def query(self) -> str:
        return self.resource.partition("?")[2]


def read_target(authority: str, default_port: int | None = None) -> Target | Refusal:
    try:
        return Target.parse(authority, default_port)
    except ValueError as error:
        return Refusal(f"the host is malformed: {error}", status=400)


def read_url(url: str, tunnel: Origin | None) -> tuple[Origin, str] | Refusal:
    """Split a request line's URL into origin and resource. In a tunnel it is only a resource."""
    if "#" in url:
        return Refusal("a request must not carry a fragment", status=400)
    if tunnel:
        if not url.startswith("/"):
            return Refusal("inside a tunnel a request must name only a path", status=400)
        return tunnel, url
    if not (found := _URL.fullmatch(url)):
        return Refusal("a proxy takes CONNECT or a whole http:// or https:// URL", status=400)
    scheme, authority, resource = found.groups()
    tls = scheme.lower() == "https"
    target = read_target(authority, 443 if tls else 80)
    if isinstance(target, Refusal):
        return target
    return Origin(target, tls), resource if resource.startswith("/") else f"/{resource}"


def check_host_header(target: Target, header: str | None) -> Refusal | None:
    if header is not None and read_target(header, target.port) != target:
        return Refusal(f"the Host header names another host than {target}")
    return None
