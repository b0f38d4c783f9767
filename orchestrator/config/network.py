"""The `[network]` section: what the sandbox may reach besides the model."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.base import Names, OneOrMore, Section
from orchestrator.config.credential import CredentialSource
from orchestrator.config.hosts import HostPattern, Target, address_of, canonical_host, host_in
from orchestrator.config.spelling import tidy
from orchestrator.layout import GATEWAY_PORT, PROXY_PORT

# Headers that say where a request goes or how it is framed, which the proxy sets itself.
_RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "accept-encoding"}


def _host(text: str) -> str:
    try:
        return str(HostPattern.parse(tidy(text)))
    except ValueError as error:
        meant = None if address_of(text.partition("/")[0]) else host_in(tidy(text))
        raise ValueError(f"{error}; did you mean {meant!r}?" if meant else str(error)) from None


def _name(text: str) -> str:
    if address_of(name := canonical_host(tidy(text))):
        raise ValueError("the key is a host name and the value is its address")
    return name


def _method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z-]*", text) or text.upper() == "CONNECT":
        raise ValueError('give a method such as "GET", or leave `methods` out to allow all')
    return text.upper()


def _path(text: str) -> str:
    path, _, query = text.partition("?")
    if not path.startswith(("/", "*")):
        raise ValueError('a path starts with "/", as in "/acme/*"')
    if "%" in path:
        raise ValueError("write a path without percent-encoding")
    if "*" in query:
        raise ValueError("a query is matched exactly; leave it out to allow any")
    return text


def _template(text: str) -> str:
    if "{}" not in text:
        raise ValueError('it must hold {} where the secret goes, as in "Bearer {}"')
    if not (text.isascii() and text.isprintable()):
        raise ValueError("it must be one line of ASCII")
    return text.strip()


def _port(port: int) -> int:
    if port < 1024:
        raise ValueError("a sandbox has no privileges, so choose a port from 1024 up")
    if port in (GATEWAY_PORT, PROXY_PORT):
        raise ValueError(f"the sandbox itself uses port {port}; choose another")
    return port


def _target(text: str) -> str:
    if "/" in text or not re.search(r":\d+$", text := tidy(text)):
        raise ValueError('write HOST:PORT, as in "cache.example.com:6379"')
    return str(Target.parse(text, 0))


def _published(value: object) -> object:
    found = re.fullmatch(r"(?:(\d{1,5}):)?(\d{1,5})", tidy(str(value)))
    if not found or not (int(found[1] or 0) < 2**16 and 0 < int(found[2]) < 2**16):
        raise ValueError("write PORT or HOST_PORT:PORT; it is always on the host's loopback")
    return f"{int(found[1] or found[2])}:{_port(int(found[2]))}"


Port = Annotated[int, Field(lt=2**16), AfterValidator(_port)]
"""On a sandbox's loopback."""
Published = Annotated[str, BeforeValidator(_published, json_schema_input_type=int | str)]
Host = Annotated[str, AfterValidator(_host)]
Name = Annotated[str, AfterValidator(_name)]
IpAddress = Annotated[str, AfterValidator(lambda text: str(ip_address(text)))]
IpNetwork = Annotated[str, AfterValidator(lambda text: str(ip_network(text)))]
Method = Annotated[str, AfterValidator(_method)]
PathPattern = Annotated[str, AfterValidator(_path)]


class HostCredential(CredentialSource):
    """A secret that the host adds to requests, and that never enters the container."""

    header: str = Field(default="Authorization", pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")
    """The header that carries it."""
    template: Annotated[str, AfterValidator(_template)] | None = None
    """Its value, with `{}` for the secret. Unset: "Bearer {}" in Authorization, else "{}"."""
    username: str | None = Field(default=None, pattern=r"^[ -9;-~]*$")
    """Send the secret as this user's password in Basic authentication, as git servers expect."""
    plain_http: bool = False
    """Send it over unencrypted HTTP too, where anyone on the way can read it."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.header.lower() in _RESERVED_HEADERS:
            raise ValueError(f"the header {self.header} cannot carry a credential")
        if self.username is not None and self.template is not None:
            raise ValueError("give username or template, not both")
        return self


class NetworkRule(Section):
    """Requests that one host may be sent. A host with rules gets no others, on any port."""

    host: Host
    """The host, written as in `allow`. It need not be listed there too."""
    methods: Annotated[tuple[Method, ...], Field(min_length=1), Names] | None = None
    """The methods allowed. Unset: all."""
    paths: Annotated[tuple[PathPattern, ...], Field(min_length=1), OneOrMore] | None = None
    """The paths allowed; `*` is any text, slashes too. After a `?`, the exact query. Unset: all."""
    credential: HostCredential | None = None
    """A secret to add to the requests that this rule allows."""

    @model_validator(mode="after")
    def _credential_for_one_host(self) -> Self:
        if self.credential and not HostPattern.parse(self.host).exact:
            raise ValueError(
                "a credential is for one host; write a rule for each, with no wildcard"
            )
        return self


class Forward(Section):
    """Plain TCP from a port of the sandbox's loopback to one place. Nothing in it is judged."""

    port: Port
    """Where the sandbox finds it, at localhost."""
    to: Annotated[str, AfterValidator(_target)]
    """HOST:PORT, as the host would dial it. A name with a private address needs `allow_private`."""


class Network(Section):
    """What the sandbox may reach besides the model."""

    mode: Literal["none", "proxy"] = "none"
    """With "none", only the model and `forwards`. With "proxy", also `allow` and `rules`."""
    allow: Annotated[tuple[Host, ...], Names] = ()
    """`HOST`, `*.DOMAIN` or `*`, each with `:PORT` or else on 80 and 443. Empty: nothing."""
    ask: bool = True
    """Ask about a host that is not listed, where there is a terminal or `on_blocked`."""
    rules: tuple[NetworkRule, ...] = ()
    """Hosts that are limited by method or path, or get a credential. The first match applies."""
    forwards: tuple[Forward, ...] = ()
    """Ports that lead to a database or the like, in either mode."""
    publish: Annotated[tuple[Published, ...], OneOrMore] = ()
    """The sandbox's ports to offer on the host's loopback: `PORT` or `HOST_PORT:PORT`."""
    allow_private: Annotated[tuple[IpNetwork, ...], Names] = ()
    """Non-public addresses or ranges, such as "10.20.0.0/16", that allowed names may resolve to."""
    addresses: dict[Name, IpAddress] = Field(default_factory=dict)
    """Fixed addresses, public or not, to use for these names in place of DNS. It allows no name."""
    company_proxy_resolves: bool = False
    """Give the host's own proxy names, not checked addresses. It must then guard private ones."""

    @model_validator(mode="after")
    def _mode_is_chosen(self) -> Self:
        if (self.allow or self.rules) and "mode" not in self.model_fields_set:
            raise ValueError('allow and rules take effect only with mode = "proxy"; add that line')
        return self
