"""Looks up allowed names and connects to them. Only what a DialPlan names is ever dialled."""

import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from typing import TypeVar

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from orchestrator.config.hosts import Address, Target, address_of, host_of
from orchestrator.egress.http import STREAM_ERRORS
from orchestrator.egress.trust import client_context
from orchestrator.guard.network.destinations import Destinations, DialPlan
from orchestrator.guard.network.request import Origin
from orchestrator.guard.verdict import Denied
from orchestrator.proxy.hop import Hop, HopLink, NoTunnel
from orchestrator.proxy.link import Link, NetworkFailure
from orchestrator.proxy.setup import Setup
from orchestrator.tasks import in_thread

T = TypeVar("T")
Resolver = Callable[[str], Awaitable[list[Address]]]
Connector = Callable[[str, int], Awaitable[ByteStream]]

UNTRUSTED = "untrusted"
STEP_SECONDS = 15  # for one connection attempt or handshake
MAX_LOOKUPS = 4  # at once for one sandbox: each takes a thread, and the container sets the pace

_LET_IT_RESOLVE = "if that proxy wants names, set network.company_proxy_resolves = true"


async def _aside(look_up: Callable[[], T]) -> T:
    """In a thread outside the shared limit, so that slow DNS cannot hold up the records."""
    own = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(look_up, abandon_on_cancel=True, limiter=own)


async def system_resolver(name: str) -> list[Address]:
    # As bytes, so that Python's IDNA codec does not read the name in a way of its own.
    answers = await _aside(lambda: socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM))
    return [ip_address(answer[4][0]) for answer in answers]


@dataclass
class Dialler:
    """Each method raises Denied or NetworkFailure."""

    destinations: Destinations
    setup: Setup
    resolve: Resolver
    connect: Connector
    _lookups: anyio.Semaphore = field(default_factory=lambda: anyio.Semaphore(MAX_LOOKUPS))

    async def plan(self, origin: Origin) -> tuple[DialPlan, Hop | None]:
        """Find the addresses of an origin that has been allowed, and the proxy on the way there."""
        hop = await self._hop(origin)
        if plan := self.destinations.without_lookup(origin, behind_proxy=bool(hop)):
            return plan, hop
        try:
            async with self._lookups:
                answers = await self.resolve(origin.target.host)
        except OSError:
            reason = f"{origin.target.host} does not resolve on the host"
            raise NetworkFailure(reason, _LET_IT_RESOLVE if hop else "") from None
        return self.destinations.after_lookup(origin, answers), hop

    async def open(self, plan: DialPlan, hop: Hop | None) -> ByteStream:
        """A bare connection to the first address that answers."""
        target = plan.origin.target
        for host in [*map(host_of, plan.addresses)] or [target.host]:
            address = address_of(host)
            try:
                with anyio.fail_after(STEP_SECONDS):
                    if hop and not (address and address.is_loopback):
                        link = await self.to_hop(hop, Origin(Target(host, target.port), tls=False))
                        async with _closed_on_failure(link.stream):
                            await link.connect()
                        return link.stream
                    assert address, "only a plan for the host's own proxy can lack an address"
                    return await self.connect(str(address), target.port)
            except NetworkFailure as error:
                failure = error
            except TimeoutError:
                failure = NetworkFailure(f"no answer in {STEP_SECONDS} s")
            except STREAM_ERRORS:
                failure = NetworkFailure("the connection was refused or lost")
        wants_name = isinstance(failure, NoTunnel) and address and not address_of(target.host)
        mend = _LET_IT_RESOLVE if wants_name else failure.mend
        raise type(failure)(f"cannot connect to {target}: {failure}", mend)

    async def link(self, plan: DialPlan, hop: Hop | None) -> Link:
        """A connection ready for requests: in verified TLS, if the origin speaks it."""
        stream = await self.open(plan, hop)
        if plan.origin.tls:
            stream = await self._verified(stream, plan.origin.target.host.strip("[]"))
        return Link(stream)

    async def to_hop(self, hop: Hop, origin: Origin) -> HopLink:
        try:
            with anyio.fail_after(STEP_SECONDS):
                stream = await self.connect(hop.host, hop.port)
        except STREAM_ERRORS:
            mend = "check the host's HTTPS_PROXY and HTTP_PROXY"
            raise NetworkFailure("the host's own proxy does not answer", mend) from None
        return HopLink(await self._verified(stream, hop.host) if hop.tls else stream, hop, origin)

    async def _hop(self, origin: Origin) -> Hop | None:
        company, target = self.setup.company, origin.target
        choose = partial(
            company.url_for, "https" if origin.tls else "http", target.host, target.port
        )
        if company.from_system:
            async with self._lookups:
                url = await _aside(choose)
        else:
            url = choose()
        return Hop(url) if url else None

    async def _verified(self, stream: ByteStream, host: str) -> ByteStream:
        try:
            async with _closed_on_failure(stream):
                context = await in_thread(client_context, self.setup.trusted)
                with anyio.fail_after(STEP_SECONDS):
                    return await TLSStream.wrap(
                        stream, hostname=host, ssl_context=context, standard_compatible=False
                    )
        except ssl.SSLCertVerificationError as error:
            reason = f"the host does not trust the certificate of {host}: {error.verify_message}"
            mend = "SSL_CERT_FILE on the host, naming a bundle with the server's CA"
            raise Denied(reason, UNTRUSTED, mend) from None
        except STREAM_ERRORS:
            raise NetworkFailure(f"the TLS handshake with {host} failed") from None


@asynccontextmanager
async def _closed_on_failure(stream: ByteStream) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        stack.push_async_callback(anyio.aclose_forcefully, stream)
        yield
        stack.pop_all()
