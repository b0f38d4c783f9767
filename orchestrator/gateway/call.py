"""One request's way to the provider and back. Whatever is sent is charged, however it ends."""

import asyncio
import json
import logging
import time
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import httpx2

from orchestrator.egress.http import ClientGone, Exchange
from orchestrator.errors import ConfigError, LimitError, SandboxError, Status
from orchestrator.gateway.purse import Grant
from orchestrator.gateway.refusal import Refusal
from orchestrator.gateway.relay import relay
from orchestrator.gateway.shared import Shared
from orchestrator.gateway.trouble import NOT_SENT, Attempt
from orchestrator.guard.model import routes, tokens
from orchestrator.guard.model.meter import Meter
from orchestrator.guard.model.prefixes import LEAST_CACHED
from orchestrator.guard.model.quote import Quote, countable, shortened
from orchestrator.guard.model.screen import Screened, screen, with_searches
from orchestrator.records.caps import MICRO, dollars
from orchestrator.text import quoted

log = logging.getLogger(__name__)

COUNT_SECONDS = 30

# Whoever gave one of these stopped waiting for the model, which may have done the work.
_TIMED_OUT = (504, 524)


class Call:
    def __init__(self, shared: Shared, exchange: Exchange, number: int) -> None:
        self._shared = shared
        self._exchange = exchange
        self._headers = routes.passed_on(exchange.headers)
        self._number = number
        self._model: str | None = None
        self._sent = False
        self._attempt = Attempt(shared.trouble, shared.upstream)
        self._status: int | None = None
        self._request_id: str | None = None

    async def make(self, path: str, body: bytes) -> None:
        shared, generates = self._shared, path == routes.MESSAGES
        request = await self._screened(body, generates=generates)
        quote, body = self._quote(request), request.data
        left_out = {"left_out": request.left_out} if request.left_out else {}
        if not generates:  # counting is free
            self._record("allow", "it passed screening", **left_out)
            self._attempt.close()  # and the agent does without a count that fails
            await self._send(body, Meter(quote, shared.prices), to_the_end=False)
            return
        grant = await self._reserved(quote)
        try:
            body, quote = await self._fitted(body, grant)
            self._record(
                "allow",
                "it passed screening",
                max_tokens=quote.request.max_tokens,
                reserved_usd=grant.hold and grant.hold.amount / MICRO,
                features=sorted(request.features),
                **left_out,
            )
        except BaseException:
            shared.purse.settle(grant, 0)
            raise
        await self._send_charged(body, quote, grant)

    def record_refusal(self, refusal: Refusal) -> None:
        if not self._sent:
            if refusal.status != 404:
                self._shared.trouble.forget()
            self._record("deny", refusal.reason)
            if refusal.status not in (404, 429, 502):  # harmless, or said by the run's own end
                self._shared.warn(f"Refused a model request: {refusal.reason}")

    def _record(self, decision: str, reason: str, **more: Any) -> None:
        self._shared.trail.record(
            "model.request",
            request=self._number,
            method=self._exchange.method[:16],
            path=self._exchange.target[:256],
            model=self._model,
            decision=decision,
            reason=reason,
            **more,
        )

    async def _screened(self, body: bytes, *, generates: bool) -> Screened:
        shared = self._shared
        betas = [header for header in self._headers if header[0].startswith(b"anthropic-")]
        check = partial(
            screen,
            settings=shared.settings,
            generates=generates,
            counts=shared.prefixes.counts,
            context=repr(betas).encode(),
        )
        request = await shared.parse(check, body)
        self._model = request.model
        for word in map(quoted, request.left_out):
            shared.warn(
                f"Model requests go without {word}, which this release does not know to be safe. "
                f"Upgrade sandbox-orchestrator, or add {word} to gateway.allow."
            )
        return request

    def _quote(self, request: Screened) -> Quote:
        prices = self._shared.prices
        rates = prices.find(request.model)
        if not rates:
            like, rates = prices.of_family(request.model) or ("the dearest model", prices.dearest)
            self._shared.warn(
                f"The model {quoted(request.model)} has no price, so it is charged as {like}. "
                "Add it to budget.prices."
            )
        return Quote(request, rates)

    async def _reserved(self, quote: Quote) -> Grant:
        try:
            return await self._shared.purse.reserve(
                quote, partial(self._counted, quote), self._pause
            )
        except LimitError as error:
            if error.status is Status.BUDGET_REACHED and quote.request.searches:
                self._shared.warn(str(error))  # and the run goes on: other work may still fit
                raise Refusal(str(error), 429) from None
            raise

    async def _counted(self, quote: Quote) -> Quote:
        """The quote with the provider's own count of the input, if it gives one."""
        request = quote.request
        if request.features:
            return quote
        self._record("allow", "its tokens are counted, to fit it under a cap", counting=True)
        body = await self._shared.parse(countable, request.data)
        target = self._exchange.target.replace(routes.MESSAGES, routes.COUNT_TOKENS)
        with suppress(httpx2.HTTPError, TimeoutError, ValueError, LookupError, TypeError):
            async with asyncio.timeout(COUNT_SECONDS):
                reply = await self._shared.upstream.post(target, self._headers, body)
                async with aclosing(reply):
                    counted = json.loads(await reply.aread())["input_tokens"]
            if reply.is_success and type(counted) is int and counted > 0:
                most = min(request.input_tokens, tokens.from_count(counted))
                return replace(quote, request=replace(request, input_tokens=most))
        return quote

    async def _pause(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._exchange.disconnected()
            raise ClientGone

    async def _fitted(self, body: bytes, grant: Grant) -> tuple[bytes, Quote]:
        if not grant.hold:
            return body, grant.quote
        shared, quote = self._shared, grant.quote.within(grant.hold.amount)
        max_tokens, searches = quote.request.max_tokens, quote.request.searches
        if max_tokens < grant.quote.request.max_tokens:
            body = await shared.parse(partial(shortened, max_tokens=max_tokens), body)
        if searches and not quote.open_ended:
            limit = partial(with_searches, settings=shared.settings, searches=searches)
            body = await shared.parse(limit, body)
        return body, quote

    async def _send_charged(self, body: bytes, quote: Quote, grant: Grant) -> None:
        shared, meter, started = self._shared, Meter(quote, self._shared.prices), time.monotonic()

        def cost_in(seconds: float) -> int:
            return meter.bill(time.monotonic() - started + seconds).cost

        try:
            with shared.purse.keeping(grant, cost_in):
                # Unless it is streamed and bounded, only the end of a reply says what it cost.
                to_the_end = bool(quote.request.features) or not quote.request.stream
                await self._send(body, meter, to_the_end=to_the_end)
        finally:
            self._remember(quote.request, meter, started)
            bill = meter.bill(time.monotonic() - started)
            shared.purse.settle(grant, bill.cost)
            if grant.hold and bill.cost > grant.hold.amount:
                log.warning(
                    "A model request cost %s with only %s reserved, so a cap may be passed.",
                    dollars(bill.cost),
                    dollars(grant.hold.amount),
                )
            with suppress(SandboxError):  # it has happened, and the next request will be refused
                shared.trail.record(
                    "model.reply",
                    request=self._number,
                    request_id=self._request_id,
                    model=bill.model,
                    status=self._status,
                    usage=bill.usage,
                    cost_usd=bill.cost / MICRO,
                    complete=bill.complete,
                    stop_reason=bill.stop_reason,
                    failure=self._attempt.failure,
                )

    def _remember(self, request: Screened, meter: Meter, started: float) -> None:
        prefixes, prompt = self._shared.prefixes, request.prompt
        if not prompt or meter.free:
            return
        lost = self._status in (None, *_TIMED_OUT)
        if usage := meter.counted:
            prefixes.answered(prompt, usage)
        elif lost and prefixes.lost_again(prompt, request.long_cache, started, time.monotonic()):
            meter.already_written(max(0, request.input_tokens - LEAST_CACHED))

    async def _send(self, body: bytes, meter: Meter, *, to_the_end: bool) -> None:
        upstream, attempt, self._sent = self._shared.upstream, self._attempt, True

        async def watch_client() -> None:
            await self._exchange.disconnected()
            attempt.abandoned()

        left = asyncio.create_task(watch_client())
        attempt.listen()
        try:
            reply = await upstream.post(self._exchange.target, self._headers, body)
            async with aclosing(reply):
                self._status, self._request_id = reply.status_code, reply.headers.get("request-id")
                if not reply.is_success and reply.status_code not in _TIMED_OUT:
                    meter.declined()
                    self._refuse_redirect(reply.status_code)
                await relay(
                    reply,
                    self._exchange,
                    upstream,
                    meter,
                    attempt,
                    left=left,
                    to_the_end=to_the_end,
                )
        except (ConfigError, Refusal):  # the credential has gone, or the address has moved
            meter.declined()
            self._shared.trouble.forget()
            raise
        except httpx2.HTTPError as error:
            if isinstance(error, NOT_SENT):
                meter.declined()
            attempt.broke(error)
            raise Refusal("the provider was not reached, or broke off.", 502) from None
        finally:
            left.cancel()
            attempt.close()

    def _refuse_redirect(self, status: int) -> None:
        if status < 400:
            reason = "the provider answered with a redirect; set gateway.base_url to its target."
            self._shared.warn(f"A model request failed: {reason}")
            raise Refusal(reason)
