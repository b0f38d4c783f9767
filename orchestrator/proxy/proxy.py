"""One run's proxy. Once it is closed, it connects to nothing and records nothing.

Every path through here keeps one order: read the name, decide, resolve, check the address, write
the audit event, and only then connect.
"""

import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio
import httpx2
from anyio.abc import ByteStream

from orchestrator.config import SandboxConfig
from orchestrator.config.hosts import Address, Target, address_of
from orchestrator.config.spelling import warn
from orchestrator.egress import http
from orchestrator.egress.company import CompanyProxy
from orchestrator.egress.http import STREAM_ERRORS, Exchange, end_to_end
from orchestrator.errors import SandboxError
from orchestrator.guard.network.destinations import ALLOW_FLAG, BY_RULES, Destinations, DialPlan
from orchestrator.guard.network.injection import Injection
from orchestrator.guard.network.request import Origin, ProxyRequest, read_target, read_url
from orchestrator.guard.verdict import Denied, Verdict
from orchestrator.proxy.consent import Consent
from orchestrator.proxy.dial import Connector, Dialler, Resolver, system_resolver
from orchestrator.proxy.doubts import doubts
from orchestrator.proxy.explain import explain, tell
from orchestrator.proxy.hop import Hop, NoTunnel
from orchestrator.proxy.inside import own_server
from orchestrator.proxy.keyring import Keyring
from orchestrator.proxy.link import Link, NetworkFailure
from orchestrator.proxy.network_log import Blocked, NetworkLog, RequestSoFar
from orchestrator.proxy.setup import Setup
from orchestrator.proxy.tunnel import opening, splice, terminate
from orchestrator.records.run import Run
from orchestrator.tasks import Signal, shielded
from orchestrator.wire.guest import Guest

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10

_Kept = dict[Origin, tuple[Link, list[Address]]]
"""At most one connection to a server, kept for one client's next request."""


class Proxy:
    def __init__(
        self,
        config: SandboxConfig,
        run: Run,
        setup: Setup,
        guest: Guest | None = None,
        *,
        resolve: Resolver = system_resolver,
        connect: Connector = anyio.connect_tcp,
        allow_by: str = ALLOW_FLAG,
        ask: Callable[[str, int], Awaitable[object]] | None = None,
    ) -> None:
        self._consent = ask and Consent(ask, run.trail)
        self._destinations = Destinations(config.network, allow_by)
        self._dialler = Dialler(self._destinations, setup, resolve, connect)
        # A company's proxy is for HTTP: a database's client on the host would not ask it either.
        self._direct = replace(self._dialler, setup=replace(setup, company=CompanyProxy()))
        self._keyring = Keyring(config.network, run.trail.conceal)
        self._log = NetworkLog(run.trail)
        self._authority = setup.authority
        self._guest = guest
        self._serving: set[anyio.CancelScope] = set()
        self._one_ended = Signal()
        self._closed = self._warned = False
        self.reserve(config.gateway.base_url or os.environ.get("ANTHROPIC_BASE_URL", ""))
        if config.network.mode == "proxy":
            for doubt in doubts(config.network):
                warn(doubt)

    def reserve(self, model_url: str) -> None:
        """Keep the server at this URL for the gateway: no entry in `network.allow` reaches it."""
        # A host that the proxy cannot read is one that it refuses.
        with suppress(ValueError, httpx2.InvalidURL):
            url = httpx2.URL(model_url)  # as the gateway reads it
            usual_port = 443 if url.scheme == "https" else 80
            self._destinations.reserve(Target.parse(url.netloc.decode(), usual_port))

    async def serve(self, stream: ByteStream) -> None:
        """Serve one connection from the container. The caller closes the stream afterwards."""
        await self._until_closed(partial(self._serve, stream, None))

    async def forward(self, target: Target, stream: ByteStream) -> None:
        """As `serve`, for a connection to the port of one of `network.forwards`."""
        await self._until_closed(partial(self._forward, target, stream))

    async def _until_closed(self, work: Callable[[], Awaitable[None]]) -> None:
        if self._closed:
            return
        with anyio.CancelScope() as scope:
            self._serving.add(scope)
            try:
                await work()
            except SandboxError as error:
                if not self._warned:
                    self._warned = True
                    log.warning("The proxy dropped a request that it could not record: %s", error)
            finally:
                self._serving.remove(scope)
                self._one_ended.notify()

    def blocked(self) -> list[Blocked]:
        """What was refused, with the flag or config line that would allow each."""
        return list(self._log.blocked.values())

    async def aclose(self) -> None:
        """Cut every connection, and wait until each has let go of its server."""
        self._closed = True
        for scope in self._serving:
            scope.cancel()
        with shielded(CLOSE_SECONDS):
            await self._one_ended.until(lambda: not self._serving)

    async def _serve(
        self, stream: ByteStream, tunnel: Origin | None, yes: Verdict | None = None
    ) -> None:
        """Answer requests: those made to a proxy, or those inside `tunnel`, opened by `yes`."""
        kept: _Kept = {}
        target = tunnel.target if tunnel else None

        async def answer(exchange: Exchange) -> None:
            seen = RequestSoFar(exchange.method, target)
            try:
                if exchange.method != "CONNECT":
                    await self._request(exchange, seen, tunnel, kept, yes)
                elif tunnel:
                    raise Denied("a tunnel cannot be opened inside a tunnel")
                else:
                    await self._connect(exchange, seen)
            except (Denied, NetworkFailure) as refusal:
                self._log.refused(seen, refusal)
                if not exchange.started:
                    await explain(refusal, exchange, seen.target, self._authority)

        def malformed(reason: str) -> None:
            self._log.refused(RequestSoFar("", target), Denied(reason))

        try:
            await http.serve(stream, answer, malformed)
        finally:
            await _hang_up(kept)

    async def _forward(self, target: Target, client: ByteStream) -> None:
        seen = RequestSoFar("TCP", target)
        try:
            verdict = _obey(self._destinations.forward(target))
            plan, _ = await self._direct.plan(Origin(target, tls=False))
            self._log.allowed(seen, verdict.reason, plan.addresses)
            server = await self._direct.open(plan, None)
        except (Denied, NetworkFailure) as refusal:
            self._log.refused(seen, refusal)
            return
        try:
            await splice(client, server)
        finally:
            await anyio.aclose_forcefully(server)

    async def _request(
        self,
        exchange: Exchange,
        seen: RequestSoFar,
        tunnel: Origin | None,
        kept: _Kept,
        yes: Verdict | None,
    ) -> None:
        origin, resource = read_url(exchange.target, tunnel)
        websocket = (exchange.header("upgrade") or "").lower() == "websocket"
        request = ProxyRequest(
            origin, exchange.method, resource, exchange.header("host"), exchange.length, websocket
        )
        seen.target, seen.path = origin.target, request.path
        if not origin.tls and await self._served_inside(exchange, origin.target, request):
            return
        verdict = await self._obey_or_ask(origin.target, self._destinations.request(request), yes)
        injection = await self._keyring.injection(origin.target.host, verdict)
        headers = request.as_judged(end_to_end(exchange.headers))
        on_401 = partial(self._keyring.rejected, verdict.by)

        # A server may close a kept connection at any moment, so one gets only what can be resent.
        if origin in kept and request.only_reads and request.length == 0:
            link, addresses = kept[origin]
            if link.recycle():
                self._log.allowed(seen, verdict.reason, addresses)
                try:
                    await link.forward(exchange, request, headers, injection, on_401)
                    return
                except NetworkFailure:
                    if exchange.started:
                        raise
        await _hang_up(kept)
        link, _ = kept[origin] = await self._link(origin, seen, verdict)
        await link.forward(exchange, request, headers, injection, on_401)

    async def _link(
        self, origin: Origin, seen: RequestSoFar, verdict: Verdict
    ) -> tuple[Link, list[Address]]:
        plan, hop = await self._dialler.plan(origin)
        self._log.allowed(seen, verdict.reason, plan.addresses)
        try:
            return await self._dialler.link(plan, hop), plan.addresses
        except NoTunnel:
            if origin.tls or not hop:
                raise
        asked = self._destinations.without_tunnel(plan)
        if by_name := plan.addresses and not address_of(asked.target.host):
            self._log.allowed_by_name(seen)
        return await self._dialler.to_hop(hop, asked), [] if by_name else plan.addresses

    async def _connect(self, exchange: Exchange, seen: RequestSoFar) -> None:
        target = seen.target = read_target(exchange.target)
        if await self._served_inside(exchange, target, None):
            return
        verdict = await self._obey_or_ask(target, self._destinations.connection(target))
        origin, plan, hop = Origin(target, tls=True), None, None
        if verdict.by != BY_RULES:  # such a host is not even looked up until a request is allowed
            plan, hop = await self._dialler.plan(origin)
            self._log.allowed(seen, verdict.reason, plan.addresses)
        with suppress(*STREAM_ERRORS):
            tls, client = await opening(await exchange.tunnel(), target)
            if not tls:  # so it is HTTP, with every request checked, or it goes nowhere
                await self._serve(client, Origin(target, tls=False), verdict)
            elif plan:
                await self._tunnel(client, plan, hop)
            else:
                await self._serve(await self._terminate(client, target), origin)

    async def _obey_or_ask(
        self, target: Target, verdict: Verdict, yes: Verdict | None = None
    ) -> Verdict:
        """What a person said to a tunnel holds for the requests in it, which go nowhere else."""
        if self._consent and self._destinations.may_ask(target, verdict):
            verdict = await self._consent.given(target, verdict) if yes is None else yes
        return _obey(verdict)

    async def _served_inside(
        self, exchange: Exchange, target: Target, request: ProxyRequest | None
    ) -> bool:
        """Such a request never leaves the sandbox, so it is neither judged nor recorded."""
        if self._destinations.connection(target).allowed:
            return False  # the settings mean the host's own loopback by it
        async with own_server(self._guest, target) as server:
            if server and request:
                headers = end_to_end(exchange.headers)
                if b"host" not in dict(headers):
                    headers = request.as_judged(headers)
                with suppress(NetworkFailure):  # the client sees the cut for itself
                    await Link(server).forward(exchange, request, headers, Injection())
            elif server:
                await splice(await exchange.tunnel(), server)
            return server is not None

    async def _tunnel(self, client: ByteStream, plan: DialPlan, hop: Hop | None) -> None:
        try:
            server = await self._dialler.open(plan, hop)
        except (Denied, NetworkFailure) as refusal:
            # CONNECT has had its 200, so the only place left to say why is inside TLS.
            with suppress(Denied, *STREAM_ERRORS):
                inside = await self._terminate(client, plan.origin.target)
                await http.serve(inside, partial(tell, refusal))
            raise
        try:
            await splice(client, server)
        finally:
            await anyio.aclose_forcefully(server)

    async def _terminate(self, client: ByteStream, target: Target) -> ByteStream:
        return await terminate(client, self._authority.server_context, target.host)


def _obey(verdict: Verdict) -> Verdict:
    if not verdict.allowed:
        raise Denied(verdict.reason, verdict.by, verdict.mend)
    return verdict


async def _hang_up(kept: _Kept) -> None:
    if kept:
        _, (link, _) = kept.popitem()
        await anyio.aclose_forcefully(link.stream)
