"""Looks up allowed names and connects to them. Only an address that was checked is ever dialled.

There are two exceptions, both behind a proxy of the host's own. `company_proxy_resolves` leaves
both steps to it. And if it opens no tunnel for plain HTTP, it must be given the name, because it
writes the Host header from the URL. That is done only for a name that the user spelt out, and
whose every address has just passed.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from orchestrator.config.hosts import Address, Target, address_of, host_of
from orchestrator.egress.http import STREAM_ERRORS
from orchestrator.egress.trust import client_context
from orchestrator.guard.network.access import Access, allow_flag
from orchestrator.guard.network.request import Origin
from orchestrator.proxy.company import LET_IT_RESOLVE, Hop, ProxiedLink
from orchestrator.proxy.link import Link
from orchestrator.proxy.refusal import NO_MEND, NoTunnel, Refusal, Unreachable
from orchestrator.proxy.setup import Setup

Resolver = Callable[[str], Awaitable[list[Address]]]
Connector = Callable[[str, int], Awaitable[ByteStream]]

STEP_SECONDS = 15  # for one connection attempt or handshake
MAX_ATTEMPTS = 4
MAX_LOOKUPS = 4  # at once for one sandbox: each takes a thread, and the container sets the pace


async def system_resolver(name: str) -> list[Address]:
    def look_up() -> list[Address]:
        # As bytes, so that Python's IDNA codec does not read the name in a way of its own.
        answers = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
        return [ip_address(answer[4][0]) for answer in answers]

    # anyio's threads, not asyncio's few, which the records need however slow DNS is.
    return await anyio.to_thread.run_sync(look_up, abandon_on_cancel=True)


@dataclass(frozen=True)
class Route:
    """How to reach an origin."""

    origin: Origin
    addresses: list[Address]
    """All checked. Empty only when the host's own proxy is trusted with the name."""
    url_host: str | None
    """What the host's own proxy may be asked for in a plain request, if anything."""


class Dialler:
    def __init__(
        self, access: Access, setup: Setup, by_name: bool, resolve: Resolver, connect: Connector
    ) -> None:
        self._access = access
        self._setup = setup
        self._by_name = by_name
        self._resolve = resolve
        self._connect = connect
        self._lookups = asyncio.Semaphore(MAX_LOOKUPS)

    async def route(self, origin: Origin) -> Route:
        """Find the addresses of an origin that has been allowed. Raises Refusal."""
        host = origin.target.host
        if named := self._access.named_addresses(host):
            return Route(origin, named, host_of(named[0]))
        hop = self._setup.company.hop(origin)
        if self._by_name and hop:
            return Route(origin, [], host)
        try:
            async with self._lookups:
                answers = await self._resolve(host)
        except OSError:
            mend = LET_IT_RESOLVE if hop else NO_MEND
            raise Unreachable(f"{host} does not resolve on the host", mend) from None
        checked = self._access.resolved_addresses(host, answers)
        if isinstance(checked, Refusal):
            raise checked
        safe_by_name = checked == answers and self._access.spells_out(origin.target)
        return Route(origin, checked[:MAX_ATTEMPTS], host if safe_by_name else None)

    async def open(self, route: Route) -> ByteStream:
        """A bare connection to the first address that answers. Raises Refusal."""
        target, hop = route.origin.target, self._setup.company.hop(route.origin)
        for host in [host_of(address) for address in route.addresses] or [target.host]:
            address = address_of(host)
            try:
                with anyio.fail_after(STEP_SECONDS):
                    if hop and not (address and address.is_loopback):
                        return await self._through(hop, Target(host, target.port))
                    assert address, "only a route through a proxy can lack an address"
                    return await self._connect(str(address), target.port)
            except Unreachable as error:
                failure = error
                if isinstance(error, NoTunnel) and address and not address_of(target.host):
                    failure.mend = LET_IT_RESOLVE
            except TimeoutError:
                failure = Unreachable(f"no answer in {STEP_SECONDS} s")
            except STREAM_ERRORS:
                failure = Unreachable("the connection was refused or lost")
        raise replace(failure, reason=f"cannot connect to {target}: {failure.reason}")

    async def open_for_http(self, route: Route, on_name_given: Callable[[], None]) -> Link:
        """A link ready for requests: in verified TLS, if the origin speaks it.

        `on_name_given` is called before the host's own proxy gets a name in place of an address.
        """
        origin, target = route.origin, route.origin.target
        if origin.tls:
            return Link(await self._verified(await self.open(route), target.host.strip("[]")))
        with suppress(NoTunnel):
            return Link(await self.open(route))
        if route.url_host is None:
            raise Refusal(
                f"the host's own proxy takes plain HTTP only by name, and {target.host} could "
                "then lead to an address that was not checked; use https://",
                "network.company_proxy_resolves = true"
                if self._access.spells_out(target)
                else allow_flag(target),
            )
        if route.addresses and not address_of(route.url_host):
            on_name_given()
        hop = self._setup.company.hops["http"]
        asked = Origin(Target(route.url_host, target.port), tls=False)
        return ProxiedLink(await self._to(hop), hop, asked)

    async def _to(self, hop: Hop) -> ByteStream:
        try:
            with anyio.fail_after(STEP_SECONDS):
                stream = await self._connect(hop.host, hop.port)
        except STREAM_ERRORS:
            mend = "check the host's HTTPS_PROXY and HTTP_PROXY"
            raise Unreachable("the host's own proxy does not answer", mend) from None
        return await self._verified(stream, hop.host) if hop.tls else stream

    async def _through(self, hop: Hop, target: Target) -> ByteStream:
        stream = await self._to(hop)
        try:
            await hop.connect(stream, target)
        except BaseException:
            await anyio.aclose_forcefully(stream)
            raise
        return stream

    async def _verified(self, stream: ByteStream, host: str) -> ByteStream:
        try:
            context = await asyncio.to_thread(client_context, self._setup.trusted)
            with anyio.fail_after(STEP_SECONDS):
                return await TLSStream.wrap(
                    stream, hostname=host, ssl_context=context, standard_compatible=False
                )
        except BaseException as error:
            await anyio.aclose_forcefully(stream)
            if isinstance(error, ssl.SSLCertVerificationError):
                raise Refusal(
                    f"the host does not trust the certificate of {host}: {error.verify_message}",
                    "SSL_CERT_FILE on the host, naming a bundle with the server's CA",
                    status=502,
                ) from None
            if isinstance(error, STREAM_ERRORS):
                raise Unreachable(f"the TLS handshake with {host} failed") from None
            raise
