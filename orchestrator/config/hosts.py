"""The one reading of host names and ports.

The configuration, a CONNECT target, a URL, a Host header and a TLS server name all pass through
`canonical_host`, and only its result is compared, resolved or sent on. A spelling that two
programs could read differently is refused, not repaired.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Self

Address = IPv4Address | IPv6Address

WEB_PORTS = (80, 443)
MAX_NAME = 253  # RFC 1035

_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([^:]*))?")
_LABEL = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}")
_PORT = re.compile(r"[1-9][0-9]{0,4}")
# C libraries and browsers take 127.1, 0x7f.1, 017700000001 and 2130706433 for addresses.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def canonical_host(text: str) -> str:
    """A name in lower case with no final dot, or an address in its usual form. Or ValueError."""
    if not text.isascii():  # before lower(), which turns the Kelvin sign into a k
        raise ValueError("a host name must be ASCII; write it in its xn-- form")
    if text.startswith("[") and text.endswith("]") and "%" not in text:
        try:
            address = IPv6Address(text[1:-1])
        except ValueError:
            raise ValueError("only an IPv6 address goes in brackets") from None
        return host_of(address)
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > MAX_NAME or not all(_LABEL.fullmatch(label) for label in labels):
        raise ValueError("a host name holds only letters, digits, hyphens and single dots")
    if _NUMBER.fullmatch(labels[-1]):
        try:
            IPv4Address(text)
        except ValueError:
            raise ValueError("an IPv4 address must be four plain decimal numbers") from None
    return name


def host_of(address: Address) -> str:
    """An address as a canonical host. An IPv4-mapped one is the IPv4 address that it reaches."""
    if isinstance(address, IPv4Address):
        return str(address)
    return str(address.ipv4_mapped or f"[{address}]")


def address_of(host: str) -> Address | None:
    """The address that a canonical host spells, or None if it is a name."""
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def patterns_for(host: str) -> list[str]:
    """Every pattern that means this canonical host, narrowest first. Wildcards mean DNS names."""
    if host == "localhost" or address_of(host):
        return [host]
    labels = host.split(".")
    return [host, *(".".join(["*", *labels[n + 1 :]]) for n in range(len(labels)))]


def in_no_proxy(no_proxy: str, host: str, port: int) -> bool:
    """Whether the host's NO_PROXY covers this canonical host, in a form that common tools read."""
    address = address_of(host)
    for entry in no_proxy.replace(",", " ").split():
        with suppress(ValueError):
            if address and address in ip_network(entry, strict=False):
                return True
        with suppress(ValueError):
            name, only_port = _split(entry.removeprefix("*.").removeprefix("."))
            name = name if name == "*" else canonical_host(name)
            covered = name in ("*", host) or (not address and host.endswith(f".{name}"))
            if covered and only_port in (None, port):
                return True
    return False


def host_in(text: str) -> str | None:
    """The host pattern that a URL, `domain:HOST`, `.DOMAIN` or a regular expression comes to."""
    host = re.sub(r"^\^?(?:\w+://|domain\s*:\s*)*(?:[^/@]*@)?|[/$].*|\\|:\*$", "", text)
    host = re.sub(r"^(?:\.\*|\*+|(?=\.))\.?", "*.", host)
    with suppress(ValueError):
        return str(HostPattern.parse(host if host.isascii() else host.encode("idna").decode()))
    return None


def _split(authority: str) -> tuple[str, int | None]:
    found = _AUTHORITY.fullmatch(authority)
    if not found:
        raise ValueError("write HOST or HOST:PORT, with an IPv6 address in brackets")
    host, port = found.groups()
    if port is not None and not (_PORT.fullmatch(port) and int(port) < 2**16):
        raise ValueError("a port is a plain number from 1 to 65535")
    return host, int(port) if port else None


@dataclass(frozen=True)
class Target:
    """Where a connection goes: a canonical host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int | None = None) -> Self:
        host, port = _split(authority)
        if not (port := port or default_port):
            raise ValueError("the port is missing")
        return cls(canonical_host(host), port)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class HostPattern:
    """`HOST`, `*.DOMAIN` or `*`, with a port or else standing for 80 and 443."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> Self:
        if "/" in text or "@" in text:
            raise ValueError('give a host, such as "example.com" or "example.com:8443", not a URL')
        host, port = _split(text)
        if host == "*":
            return cls(host, port)
        domain = host.removeprefix("*.")
        if "*" in domain:
            raise ValueError('a wildcard stands for whole leading labels, as in "*.example.com"')
        canonical = canonical_host(domain)
        if domain != host and address_of(canonical):
            raise ValueError("a wildcard goes with a name, not with an address")
        return cls(canonical if domain == host else f"*.{canonical}", port)

    @property
    def exact(self) -> bool:
        return not self.host.startswith("*")

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host
