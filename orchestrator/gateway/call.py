"""One request's way to the provider and back.

Nothing is sent until it is screened, reserved for and recorded. Whatever is sent is charged,
however it ends.
"""

import json
import time
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import httpx2
from anyio.lowlevel import checkpoint_if_cancelled

from orchestrator.config.root import SandboxConfig
from orchestrator.egress.http import ClientGone, Exchange
from orchestrator.errors import SandboxError
from orchestrator.gateway.intake import Intake
from orchestrator.gateway.purse import Clearance, Purse
from orchestrator.gateway.relay import ReplyRelay
from orchestrator.gateway.trouble import Trouble
from orchestrator.gateway.upstream import Upstream
from orchestrator.guard.model import routes
from orchestrator.guard.model.caps import MICRO
from orchestrator.guard.model.meter import Meter
from orchestrator.guard.model.prefixes import Prefixes
from orchestrator.guard.model.prices import Prices
from orchestrator.guard.model.quote import Quote
from orchestrator.guard.model.screen import encoded, limited, screen
from orchestrator.guard.verdict import Denied
from orchestrator.records.caps import CapReached
from orchestrator.records.run import Run
from orchestrator.tasks import background
from orchestrator.text import quoted
from orchestrator.wire.memory import MemoryShare

COUNT_SECONDS = 30

_COUNTED = frozenset(  # the fields that the provider's token counter takes
    {"context_management", "messages", "model", "output_config", "output_format"}
    | {"system", "thinking", "tool_choice", "tools"}
)


class RunParts:
    """What all the model requests of one run share."""

    def __init__(self, config: SandboxConfig, run: Run, memory: MemoryShare) -> None:
        self.settings, self.trail = config.gateway, run.trail
        self.intake = Intake(config.gateway.request_size, memory)
        self.prices, self.prefixes = Prices(config.budget.prices), Prefixes()
        self.purse = Purse(config.budget, run)
        self.upstream = Upstream(config.gateway, run.trail.conceal)
        self.trouble = Trouble(self.upstream, run.id)


class ModelCall:
    def __init__(self, run: RunParts, exchange: Exchange, number: int) -> None:
        self._run, self._exchange, self._number = run, exchange, number
        self._model: str | None = None
        self.sent = False

    async def make(self) -> None:
        run, exchange = self._run, self._exchange
        self._route = run.upstream.provider.route(exchange.method, exchange.target)
        self._headers = routes.passed_on(exchange.headers)
        async with run.intake.body(exchange) as body:
            quote = await self._screened(body)
            left_out = {"left_out": quote.request.left_out} if quote.request.left_out else {}
            if not self._route.generates:  # counting is free
                self.record("allow", "it passed screening", **left_out)
                await self._send(quote, None)
                return
            clearance = await self._reserved(quote)
            with ExitStack() as unless_sent:
                unless_sent.callback(run.purse.settle, clearance, 0)
                quote = await self._fitted(clearance)
                await checkpoint_if_cancelled()  # the run may have ended while a thread worked
                self.record(
                    "allow",
                    "it passed screening",
                    max_tokens=quote.request.max_tokens,
                    reserved_usd=clearance.reservation and clearance.reservation.amount / MICRO,
                    features=sorted(quote.request.features),
                    **left_out,
                )
                unless_sent.pop_all()
            await self._send(quote, clearance)

    def record(self, decision: str, reason: str, **more: Any) -> None:
        self._run.trail.record(
            "model.request",
            request=self._number,
            method=self._exchange.method[:16],
            path=self._exchange.target[:256],
            model=self._model,
            decision=decision,
            reason=reason,
            **more,
        )

    async def _screened(self, body: bytes) -> Quote:
        run = self._run
        betas = [header for header in self._headers if header[0].startswith(b"anthropic-")]
        request = await run.intake.parse(
            len(body),
            lambda: screen(
                run.upstream.provider.as_messages(self._exchange.target, body),
                run.settings,
                generates=self._route.generates,
                counts=run.prefixes.counts,
                context=repr(betas).encode(),
            ),
        )
        self._model = request.model
        for word in map(quoted, request.left_out):
            run.trouble.warn(
                f"Model requests go without {word}, which this release does not know to be safe. "
                f"Upgrade sandbox-orchestrator, or add {word} to gateway.allow."
            )
        rates, like = run.prices.find(request.model) or (run.prices.dearest, "the dearest model")
        if like:
            run.trouble.warn(
                f"The model {quoted(request.model)} has no price, so it is charged as {like}. "
                "Add it to budget.prices."
            )
        return Quote(request, rates)

    async def _reserved(self, quote: Quote) -> Clearance:
        try:
            return await self._run.purse.reserve(quote, self._counted, self._pause)
        except CapReached as error:
            if not quote.request.searches:
                raise
            self._run.trouble.warn(str(error))  # and the run goes on: other work may still fit
            raise Denied(str(error), by="cap") from None

    async def _counted(self, quote: Quote) -> Quote:
        """The quote with the provider's own count of the input, if it gives one."""
        run, request, route = self._run, quote.request, replace(self._route, generates=False)
        if request.features:
            return quote
        self.record("allow", "its tokens are counted, to fit it under a cap", counting=True)
        body = await run.intake.parse(len(request.data), partial(_countable, request.data))
        with anyio.move_on_after(COUNT_SECONDS), suppress(httpx2.HTTPError):
            posting = run.upstream.post(route, self._headers, replace(request, data=body))
            async with aclosing(await posting) as reply:
                decoder = run.upstream.provider.decoder("application/json")
                decoder.feed(await reply.aread())
            count = (decoder.end() or {}).get("input_tokens")
            if reply.is_success and type(count) is int and count > 0:
                return quote.counted(count)
        return quote

    async def _pause(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._exchange.disconnected()
            raise ClientGone

    async def _fitted(self, clearance: Clearance) -> Quote:
        quote, request = clearance.quote, clearance.quote.request
        if not clearance.reservation:
            return quote
        max_tokens, searches = quote.within(clearance.reservation.amount)
        if max_tokens == request.max_tokens and not searches:
            return quote
        limit = partial(limited, request, self._run.settings, max_tokens, searches)
        return replace(quote, request=await self._run.intake.parse(len(request.data), limit))

    async def _send(self, quote: Quote, clearance: Clearance | None) -> None:
        run, self.sent = self._run, True
        meter = Meter(quote, run.prices, time.monotonic())
        relay = ReplyRelay(self._exchange, run.upstream, run.trouble, meter, count=not clearance)
        beside = [relay.watch_client]
        if clearance and clearance.reservation:
            beside.append(partial(run.purse.keep, clearance.reservation, meter))
        async with background(*beside):
            try:
                await relay.run(run.upstream.post(self._route, self._headers, quote.request))
            finally:
                if clearance:
                    self._charge(clearance, meter, relay)

    def _charge(self, clearance: Clearance, meter: Meter, relay: ReplyRelay) -> None:
        bill = meter.close(self._run.prefixes, time.monotonic())
        self._run.purse.settle(clearance, bill.cost)
        with suppress(SandboxError):  # it has happened, and the next request will be refused
            self._run.trail.record(
                "model.reply",
                request=self._number,
                request_id=relay.request_id,
                model=bill.model,
                status=relay.status,
                usage=bill.usage,
                cost_usd=bill.cost / MICRO,
                complete=bill.complete,
                stop_reason=bill.stop_reason,
                failure=relay.progress.failure,
            )


def _countable(data: bytes) -> bytes:
    return encoded({key: value for key, value in json.loads(data).items() if key in _COUNTED})
