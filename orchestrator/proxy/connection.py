"""Serves one connection from the container.

Every path through here keeps one order: read the name, decide, resolve, check the address, write
the audit event, and only then connect.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import TypeVar

import anyio
from anyio.abc import ByteStream

from orchestrator.config.hosts import Target
from orchestrator.egress import http
from orchestrator.egress.http import STREAM_ERRORS, Exchange, end_to_end
from orchestrator.guard.network.access import Access
from orchestrator.guard.network.request import (
    Origin,
    Request,
    check_host_header,
    read_target,
    read_url,
)
from orchestrator.proxy.authority import Authority
from orchestrator.proxy.dial import Dialler, Route
from orchestrator.proxy.explain import explain, tell
from orchestrator.proxy.forward import as_judged, forward
from orchestrator.proxy.injection import Injection, Keyring
from orchestrator.proxy.inside import own_server
from orchestrator.proxy.journal import Attempt, Journal
from orchestrator.proxy.link import Link
from orchestrator.proxy.opening import opening, terminate
from orchestrator.proxy.refusal import Refusal, Unreachable
from orchestrator.proxy.tunnel import splice
from orchestrator.wire.guest import Guest

T = TypeVar("T")


@dataclass(frozen=True)
class Parts:
    """What all of a run's connections share."""

    access: Access
    dialler: Dialler
    keyring: Keyring
    authority: Authority
    journal: Journal
    guest: Guest | None


class Connection:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._server: tuple[Route, Link] | None = None  # kept for the client's next request

    async def serve(self, stream: ByteStream, tunnel: Origin | None = None) -> None:
        """Answer requests: those made to a proxy, or else those made inside `tunnel`."""

        def malformed(reason: str) -> None:
            attempt = Attempt("", tunnel.target if tunnel else None)
            self._parts.journal.refused(attempt, Refusal(reason))

        try:
            await http.serve(stream, functools.partial(self._answer, tunnel), malformed)
        finally:
            await self._hang_up()

    async def _answer(self, tunnel: Origin | None, exchange: Exchange) -> None:
        attempt = Attempt(exchange.method, tunnel.target if tunnel else None)
        try:
            if exchange.method != "CONNECT":
                await self._request(exchange, attempt, tunnel)
            elif tunnel:
                raise Refusal("a tunnel cannot be opened inside a tunnel")
            else:
                await self._connect(exchange, attempt)
        except Refusal as refusal:
            self._parts.journal.refused(attempt, refusal)
            if not exchange.started:
                await explain(refusal, exchange, attempt.target, self._parts.authority)

    async def _request(self, exchange: Exchange, attempt: Attempt, tunnel: Origin | None) -> None:
        parts = self._parts
        origin, resource = _unless_refused(read_url(exchange.target, tunnel))
        websocket = (exchange.header("upgrade") or "").lower() == "websocket"
        request = Request(origin, exchange.method, resource, exchange.length != 0, websocket)
        attempt.target, attempt.path = origin.target, request.path
        if not origin.tls and await self._served_inside(exchange, origin.target, request):
            return
        _unless_refused(check_host_header(origin.target, exchange.header("host")))
        grant = _unless_refused(parts.access.request(request))
        injection = await parts.keyring.injection(origin.target.host, grant.rule)
        headers = as_judged(request, exchange.headers)

        # A server may close a kept connection at any moment, so one gets only what can be resent.
        kept = self._server
        if kept and kept[0].origin == origin and request.repeatable and kept[1].recycle():
            parts.journal.allowed(attempt, grant.reason, kept[0].addresses)
            try:
                await forward(exchange, request, headers, kept[1], injection)
                return
            except Unreachable:
                if exchange.started:
                    raise
        await self._hang_up()
        route = await parts.dialler.route(origin)
        parts.journal.allowed(attempt, grant.reason, route.addresses)

        def on_name_given() -> None:
            nonlocal route
            route = Route(origin, [], route.url_host)
            parts.journal.allowed_by_name(attempt)

        link = await parts.dialler.open_for_http(route, on_name_given)
        self._server = route, link
        await forward(exchange, request, headers, link, injection)

    async def _connect(self, exchange: Exchange, attempt: Attempt) -> None:
        parts = self._parts
        target = attempt.target = _unless_refused(read_target(exchange.target))
        if await self._served_inside(exchange, target, None):
            return
        grant = _unless_refused(parts.access.connection(target))
        origin, route = Origin(target, tls=True), None
        if not grant.inspect:  # an inspected host is not even looked up until a request is allowed
            route = await parts.dialler.route(origin)
            parts.journal.allowed(attempt, grant.reason, route.addresses)

        with contextlib.suppress(*STREAM_ERRORS):
            tls, client = await opening(await exchange.tunnel(), target)
            if not tls:  # so it is HTTP, with every request checked, or it goes nowhere
                await self.serve(client, Origin(target, tls=False))
            elif route:
                await self._tunnel(client, route)
            else:
                await self.serve(await self._terminate(client, target), origin)

    async def _served_inside(
        self, exchange: Exchange, target: Target, request: Request | None
    ) -> bool:
        """Such a request never leaves the sandbox, so it is neither judged nor recorded."""
        if not isinstance(self._parts.access.connection(target), Refusal):
            return False  # the config means the host's own loopback by it
        async with own_server(self._parts.guest, target) as server:
            if server and request:
                headers = end_to_end(exchange.headers)
                if b"host" not in dict(headers):
                    headers = as_judged(request, headers)
                with contextlib.suppress(Unreachable):  # the client sees the cut for itself
                    await forward(exchange, request, headers, Link(server), Injection())
            elif server:
                await splice(await exchange.tunnel(), server)
            return server is not None

    async def _tunnel(self, client: ByteStream, route: Route) -> None:
        try:
            server = await self._parts.dialler.open(route)
        except Refusal as refusal:
            # CONNECT has had its 200, so the only place left to say why is inside TLS.
            with contextlib.suppress(Refusal, *STREAM_ERRORS):
                inside = await self._terminate(client, route.origin.target)
                await http.serve(inside, functools.partial(tell, refusal))
            raise
        try:
            await splice(client, server)
        finally:
            await anyio.aclose_forcefully(server)

    async def _terminate(self, client: ByteStream, target: Target) -> ByteStream:
        return await terminate(client, self._parts.authority.server_context, target.host)

    async def _hang_up(self) -> None:
        if self._server:
            (_, link), self._server = self._server, None
            await anyio.aclose_forcefully(link.stream)


def _unless_refused(verdict: T | Refusal) -> T:
    if isinstance(verdict, Refusal):
        raise verdict
    return verdict
