"""One request's way to the provider and back.

Nothing is sent until it is screened, reserved for and recorded. Whatever is sent is charged,
however it ends.
"""

import json
import time
from collections.abc import Collection
from contextlib import ExitStack, aclosing, nullcontext, suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import httpx2
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from orchestrator.config.root import SandboxConfig
from orchestrator.egress.http import ClientGone, Exchange
from orchestrator.errors import SandboxError
from orchestrator.gateway.intake import Intake
from orchestrator.gateway.purse import Clearance, Purse
from orchestrator.gateway.relay import ReplyRelay
from orchestrator.gateway.replies import json_object
from orchestrator.gateway.trouble import Trouble
from orchestrator.gateway.upstream import Upstream
from orchestrator.guard.model import routes
from orchestrator.guard.model.caps import MICRO
from orchestrator.guard.model.ids import plain
from orchestrator.guard.model.known import Json
from orchestrator.guard.model.memory import Memory
from orchestrator.guard.model.meter import Meter
from orchestrator.guard.model.prefixes import Prefixes
from orchestrator.guard.model.prices import Prices
from orchestrator.guard.model.quote import Quote
from orchestrator.guard.model.screen import Screened, limited, screen
from orchestrator.guard.model.walk import DOCUMENTS
from orchestrator.guard.strict_json import encoded
from orchestrator.guard.verdict import Denied
from orchestrator.records.caps import CapReached
from orchestrator.records.run import Run
from orchestrator.tasks import background
from orchestrator.text import quoted
from orchestrator.wire.memory import MemoryShare

if TYPE_CHECKING:
    from orchestrator.gateway.deck import Deck
    from orchestrator.gateway.listener import Listener

COUNT_SECONDS = 30

_COUNT_KEYS = ("input_tokens", "inputTokens")  # the latter is Bedrock's
_COUNTED = frozenset(  # the fields that the provider's token counter takes
    {"anthropic_beta", "anthropic_version", "context_management", "messages", "model"}
    | {"output_config", "output_format", "system", "thinking", "tool_choice", "tools"}
)


class RunParts:
    """What all the model requests of one run share."""

    def __init__(
        self, config: SandboxConfig, run: Run, memory: MemoryShare, workspace: Path | None
    ) -> None:
        self.deck: Deck | None = None  # if it records or replays
        self.settings, self.trail = config.gateway, run.trail
        self.intake = Intake(config.gateway.request_size, memory)
        self.prices, self.prefixes = Prices(config.budget.prices), Prefixes()
        self.screened = Memory()
        self.purse = Purse(config.budget, run)
        self.upstream = Upstream(config, run.trail.conceal, [workspace])
        self.trouble = Trouble(self.upstream, run.id)
        self.named: list[Collection[str]] = []  # the models that each agent's program has named


class ModelCall:
    def __init__(self, run: RunParts, exchange: Exchange, number: int) -> None:
        self._run, self._exchange, self._number = run, exchange, number
        self._model: str | None = None
        self._provider_name: str | None = None
        self.sent = self._has_no_counter = False

    async def make(self) -> None:
        run, exchange = self._run, self._exchange
        # An agent's start can change the run's provider. This request keeps the one that read it.
        self._provider = provider = run.upstream.provider
        self._provider_name = provider.name
        self._route = provider.route(exchange.method, exchange.target)
        self._headers = routes.passed_on(exchange.headers)
        self._ids = provider.ids([model for models in run.named for model in models])
        async with run.intake.body(exchange, rewritten=provider.rewrites) as body:
            quote = await self._screened(body)
            if not self._route.generates:
                await self._count(quote)
            elif run.deck:
                await self._with_tape(run.deck, quote, body)
            else:
                await self._generate(quote, body)

    async def _count(self, quote: Quote) -> None:
        """Counting is free."""
        name, count = "", None
        if deck := self._run.deck:
            name, count = await self._run.intake.aside(partial(deck.count, quote.request.data))
        self.record("allow", "it passed screening", counting=True, **_left_out(quote))
        if count is not None:
            await self._exchange.respond_json(200, dict.fromkeys(_COUNT_KEYS, count))
        elif (count := _count_in((await self._send(quote, None)).message)) and deck:
            deck.tape.keep_count(name, count)

    async def _generate(
        self, quote: Quote, body: bytes, listener: "Listener | None" = None
    ) -> None:
        run, clearance = self._run, await self._reserved(quote, body)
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
                **_left_out(quote),
            )
            unless_sent.pop_all()
        await self._send(quote, clearance, listener)

    async def _with_tape(self, deck: "Deck", quote: Quote, body: bytes) -> None:
        exchange, request = self._exchange, quote.request
        news, entry = await self._run.intake.aside(partial(deck.find, exchange, request.data))
        listener = deck.listener(exchange, news)
        async with listener.listening() if listener else nullcontext():
            if entry is None:
                await self._generate(quote, body, listener)
                return
            self.record("allow", "the recording answers it", max_tokens=request.max_tokens)
            self._run.trail.record(
                "model.reply",
                request=self._number,
                model=None,
                status=getattr(entry.reply, "status", 200),
                cost_usd=0,
                recording_sha256=deck.tape.sha256,
                step=entry.step,
            )
            await deck.player.play(entry, exchange, request, self._provider, listener)

    def record(self, decision: str, reason: str, **more: Any) -> None:
        self._run.trail.record(
            "model.request",
            request=self._number,
            method=self._exchange.method[:16],
            path=self._exchange.target[:256],
            provider=self._provider_name,
            model=self._model,
            decision=decision,
            reason=reason,
            **more,
        )

    async def _screened(self, body: bytes, *, documents: bool = True) -> Quote:
        run = self._run
        betas = [header for header in self._headers if header[0].startswith(b"anthropic-")]
        request = await run.intake.parse(
            len(body),
            lambda: screen(
                self._provider.as_messages(self._route, body),
                run.settings,
                generates=self._route.generates,
                counts=run.prefixes.counts,
                context=repr(betas).encode(),
                ids=self._ids,
                documents=documents,
                memory=run.screened,
            ),
        )
        self._model = request.model
        for word in (quoted(word) for word in request.left_out if word != DOCUMENTS):
            run.trouble.warn(
                f"Model requests go without {word}, which this release does not know to be safe. "
                f"Upgrade sandbox-orchestrator, or add {word} to gateway.allow."
            )
        return self._quoted(request)

    def _quoted(self, request: Screened) -> Quote:
        run, model, surcharge = self._run, request.model, Decimal(1)
        if self._ids and model not in run.prices.own:  # the user's price for this very id is final
            model, surcharge = plain(model), run.upstream.surcharge(self._provider, model)
        rates, like = run.prices.find(model) or (run.prices.dearest, "the dearest model")
        if like:
            run.trouble.warn(
                f"The model {quoted(request.model)} has no price, so it is charged as {like}. "
                "Add it to budget.prices."
            )
        return Quote(request, rates, surcharge)

    async def _reserved(self, quote: Quote, body: bytes) -> Clearance:
        try:
            return await self._run.purse.reserve(quote, self._counted, self._pause)
        except CapReached as error:
            if quote.request.searches:
                self._run.trouble.warn(str(error))  # and the run goes on: other work may still fit
                raise Denied(str(error), by="cap") from None
            # Only a cloud that cannot count would make every PDF the end of a run.
            if not (self._ids and self._has_no_counter and quote.request.documents):
                raise
        clearance = await self._reserved(await self._screened(body, documents=False), body)
        self._run.trouble.warn(
            "Model requests go without their documents: the provider does not count tokens, and "
            "the cap has no room for a whole context window. Raise the cap to send them."
        )
        return clearance

    async def _counted(self, quote: Quote) -> Quote:
        """The quote with the provider's own count of the input, if it gives one."""
        run, request, route = self._run, quote.request, replace(self._route, generates=False)
        if request.features:
            return quote
        self.record("allow", "its tokens are counted, to fit it under a cap", counting=True)
        body = await run.intake.parse(len(request.data), partial(_countable, request.data))
        with anyio.move_on_after(COUNT_SECONDS), suppress(httpx2.HTTPError):
            async with aclosing(await self._post(route, replace(request, data=body))) as reply:
                answer = json_object(await reply.aread())
            self._has_no_counter = reply.status_code in (400, 403, 404)
            if reply.is_success and (count := _count_in(answer)):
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
        limit = partial(limited, request, self._run.settings, max_tokens, searches, self._ids)
        return replace(quote, request=await self._run.intake.parse(len(request.data), limit))

    async def _send(
        self, quote: Quote, clearance: Clearance | None, listener: "Listener | None" = None
    ) -> ReplyRelay:
        run, self.sent = self._run, True
        meter = Meter(quote, run.prices, time.monotonic())
        relay = ReplyRelay(self._exchange, run.upstream, run.trouble, meter, count=not clearance)
        relay.listener, beside = listener, [relay.watch_client]
        if clearance and clearance.reservation:
            beside.append(partial(run.purse.keep, clearance.reservation, meter))
        async with background(*beside):
            try:
                await relay.run(self._post(self._route, quote.request), self._provider)
                await checkpoint()  # the reply's end leaves first, so the agent need not wait
            finally:
                if clearance:
                    self._charge(clearance, meter, relay)
        return relay

    async def _post(self, route: routes.ModelRoute, request: Screened) -> httpx2.Response:
        run = self._run
        return await run.upstream.post(self._provider, route, self._headers, request, run.intake)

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


def _left_out(quote: Quote) -> dict[str, Any]:
    return {"left_out": quote.request.left_out} if quote.request.left_out else {}


def _count_in(answer: Json) -> int | None:
    return next((n for n in map(answer.get, _COUNT_KEYS) if type(n) is int and n > 0), None)


def _countable(data: bytes) -> bytes:
    return encoded({key: value for key, value in json.loads(data).items() if key in _COUNTED})
