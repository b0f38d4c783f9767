"""Gives the container a script's step in the provider's own framing, at its turn in the order.

Nothing here reaches the provider or the ledger. The recorded token counts are replayed, so that
compaction comes at the same step. The SDK's own `total_cost_usd` therefore prices them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import anyio

from orchestrator.egress.http import Exchange
from orchestrator.gateway.listener import Listener
from orchestrator.gateway.providers.base import Provider
from orchestrator.guard.model.screen import Screened
from orchestrator.script import replies
from orchestrator.script.script import Entry, Question
from orchestrator.script.steps import Failure, ModelRequest, Reply, as_reply
from orchestrator.script.tape import Tape
from orchestrator.tasks import first_of, in_thread

PATIENCE = 60.0  # seconds that a reply waits for what came before it in the recording


@dataclass
class _Audience:
    """Whoever is to hear one reply."""

    exchange: Exchange
    request: Screened
    provider: Provider
    listener: Listener | None


class Player:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._calls: dict[str, tuple[int, int]] = {}  # by an id that we gave: its step and place
        self._finished: set[str] = set()
        self._names: dict[str, str] = {}

    def step_of(self, call_id: object) -> int | None:
        return call[0] if (call := self._calls.get(str(call_id))) else None

    def note_finished(self, call_id: object) -> None:
        """The agent says that this call's background work has ended."""
        if call := self._calls.get(str(call_id)):
            self._finished.add("{}.{}".format(*call))
            self._tape.moved.notify()

    def learn_names(self, entry: Entry, question: Question) -> None:
        if not question.aside:
            self._names |= self._tape.comparison.renamed(entry.hears or (), question.hears)

    async def play(
        self,
        entry: Entry,
        exchange: Exchange,
        request: Screened,
        provider: Provider,
        listener: Listener | None,
    ) -> None:
        """Returns when the reply has ended, or the agent has hung up."""
        self._tape.moved.notify()
        to = _Audience(exchange, request, provider, listener)
        await first_of(lambda: self._answer(entry, to), exchange.disconnected)
        if listener:
            listener.hang_up()

    async def _answer(self, entry: Entry, to: _Audience) -> None:
        await self._wait(lambda: all(self._tape.script.asked[step] for step in entry.after))
        body = {"model": to.request.model, "max_tokens": to.request.max_tokens}
        betas = {"anthropic-beta": to.exchange.header("anthropic-beta") or ""}
        request = ModelRequest(to.exchange.target, betas, body, 0)
        if isinstance(answer := as_reply(entry.reply, request), Failure):
            if to.listener:
                to.listener.message(answer.status, replies.error(answer))
            await to.exchange.respond_json(answer.status, replies.error(answer))
            return
        await anyio.sleep(answer.delay)
        message = replies.message(await self._for_this_run(answer), request)
        calls = [str(b.get("id")) for b in message["content"] if b.get("type") == "tool_use"]
        self._calls |= {call: (entry.step, place) for place, call in enumerate(calls, 1)}
        if streamed := to.request.stream:
            await to.exchange.start(200, [(b"content-type", to.provider.stream_type)])
        for event in replies.events(message):
            if event["type"] == "message_delta":
                await self._wait(lambda: self._finished >= {*entry.until} and not entry.interrupted)
            if to.listener:
                to.listener.event(event)
            if streamed:
                await to.exchange.send(to.provider.framed(event))
                await anyio.sleep(answer.pause)
        await (to.exchange.end() if streamed else to.exchange.respond_json(200, message))

    async def _for_this_run(self, reply: Reply) -> Reply:
        if self._names:
            rename = partial(self._tape.comparison.rename, names=self._names)
            reply = await in_thread(reply.rewritten, rename)
        # If the model may be asked next, it would refuse thinking with a made-up signature.
        return replace(reply, thinking=None) if self._tape.target else reply

    async def _wait(self, condition: Callable[[], bool]) -> None:
        with anyio.move_on_after(PATIENCE):
            await self._tape.moved.until(condition)
