"""Reads where a request is going, and writes the headers with which it is sent on.

A request names one place or is refused, and its server is told of no other.
"""

import re
from dataclasses import dataclass

from orchestrator.config.hosts import Target
from orchestrator.guard.verdict import Denied

Headers = list[tuple[bytes, bytes]]

MALFORMED = "malformed"
WEBSOCKET = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]

_URL = re.compile(r"(https?)://([^/?#]*)(.*)", re.IGNORECASE)
_FRAMING = re.compile(rb"content[-_]length|transfer[-_]encoding|expect")
# Web frameworks let these stand in for the method, path or host that was judged.
_OVERRIDE = re.compile(
    rb"host$|forwarded|x-(forwarded-|host|http-|method-override|original-|rewrite-url)"
)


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
class ProxyRequest:
    origin: Origin
    method: str
    resource: str
    """The path and query, as they were sent."""
    host_header: str | None = None
    length: int | None = 0
    """Of the body. None if it comes in chunks."""
    websocket: bool = False
    """It asks to become one."""

    @property
    def only_reads(self) -> bool:
        return self.method in ("GET", "HEAD")

    @property
    def path(self) -> str:
        return self.resource.partition("?")[0]

    def names_one_host(self) -> bool:
        target = self.origin.target
        try:
            return self.host_header is None or Target.parse(self.host_header, target.port) == target
        except ValueError:
            return False

    def as_judged(self, headers: Headers) -> Headers:
        """The client's headers, less all that could send the request somewhere else."""
        kept = [pair for pair in headers if not _OVERRIDE.match(pair[0].replace(b"_", b"-"))]
        return [(b"host", self.origin.authority.encode()), *kept]

    def framed(self, headers: Headers) -> Headers:
        """With our framing in place of the client's."""
        kept = [pair for pair in headers if not _FRAMING.fullmatch(pair[0])]
        if self.length is None:
            kept.append((b"transfer-encoding", b"chunked"))
        elif self.length or not self.only_reads:
            kept.append((b"content-length", b"%d" % self.length))
        if self.length != 0:
            # A server that leaves a body unread would take it for the start of our next request,
            # and that request's credential for one of its headers. So there is no next request.
            return [*kept, (b"connection", b"close")]
        return kept + WEBSOCKET if self.websocket else kept


def read_target(authority: str, default_port: int | None = None) -> Target:
    try:
        return Target.parse(authority, default_port)
    except ValueError as error:
        raise Denied(f"the host is malformed: {error}", MALFORMED) from None


def read_url(url: str, tunnel: Origin | None) -> tuple[Origin, str]:
    """Split a request line's URL into origin and resource. In a tunnel it is only a resource."""
    if "#" in url:
        raise Denied("a request must not carry a fragment", MALFORMED)
    if tunnel:
        if not url.startswith("/"):
            raise Denied("inside a tunnel a request must name only a path", MALFORMED)
        return tunnel, url
    if not (found := _URL.fullmatch(url)):
        raise Denied("a proxy takes CONNECT or a whole http:// or https:// URL", MALFORMED)
    scheme, authority, resource = found.groups()
    tls = scheme.lower() == "https"
    return Origin(read_target(authority, 443 if tls else 80), tls), f"/{resource.removeprefix('/')}"
