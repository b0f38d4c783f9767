"""Works out what a request cost from the provider's reply, as it passes.

Whatever the reply leaves unsaid is charged at its worst case, so cutting it short saves nothing.
"""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from orchestrator.guard.model import prices
from orchestrator.guard.model.known import Json
from orchestrator.guard.model.prefixes import LEAST_CACHED, Prefixes
from orchestrator.guard.model.prices import Prices, Usage
from orchestrator.guard.model.quote import SERVER_ROUNDS, Quote

# Whoever gave one of these stopped waiting for the model, which may have done the work.
_TIMED_OUT = (408, 504, 524)
# A refusal before any output is not billed in these categories. It reports usage all the same.
# That is Anthropic's rule: a provider that bills such a refusal is undercharged.
_FREE_REFUSALS = (None, "cryptanalysis", "cyber", "general_harms")


@dataclass(frozen=True)
class Bill:
    cost: int
    model: str
    usage: Json  # as the provider reported it
    complete: bool  # false if part of `cost` is a worst case
    stop_reason: str | None = None


class Meter:
    """Follows one request, which is free only if the provider never got it or turned it down."""

    def __init__(self, quote: Quote, table: Prices, sent: float) -> None:
        self._quote, self._request, self._table, self._sent = quote, quote.request, table, sent
        self._model = quote.request.model
        self._free = self._final = self._answered = False
        self._usage: Json = {}
        self._stop: Json = {}
        self._characters = self._blocks = self._searches = self._cached = self._output = 0

    @property
    def needs_the_end(self) -> bool:
        """Unless it is streamed and bounded, only the end of a reply says what it cost."""
        return bool(self._request.features) or not self._request.stream

    def not_sent(self) -> None:
        self._free = True

    def status(self, status: int) -> None:
        self._answered = status not in _TIMED_OUT
        self._free = self._answered and not 200 <= status < 300

    def event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                texts = map(_dict(event.get("delta")).get, ("text", "thinking", "partial_json"))
                self._characters += sum(len(text) for text in texts if isinstance(text, str))
            case "content_block_start":
                self._blocks += 1
                self._searches += _dict(event.get("content_block")).get("name") == "web_search"
            case "message_start":
                self._totals(_dict(event.get("message")))
            case "message_delta":
                self._totals(event)
                self._stop = _dict(event.get("delta"))
                stopped = self._stop.get("stop_reason") is not None
                self._final = stopped and "output_tokens" in _dict(event.get("usage"))
            case "error" if not self._usage and not self._characters:
                self._free = True  # such as "overloaded", before the model began

    def message(self, message: Json) -> None:
        """A reply that is not streamed."""
        self._totals(message)
        self._stop, self._blocks = message, len(_list(message.get("content")))
        self._final = "output_tokens" in self._usage

    def close(self, prefixes: Prefixes, now: float) -> Bill:
        """The last bill. `prefixes` learns the prompt's count, or that its reply was lost."""
        request, usage = self._request, _usage(self._usage)
        if (prompt := request.prompt) and not self._free:
            if self._final and usage.prompt:
                prefixes.answered(prompt, usage)
            elif not self._answered and prefixes.lost_again(
                prompt, request.long_cache, self._sent, now
            ):
                self._cached = max(0, request.input_tokens - LEAST_CACHED)
        return self.bill(now)

    def bill(self, end: float) -> Bill:
        """The cost if the reply says no more, and ends at that time."""
        if self._free:
            return Bill(0, self._model, {}, complete=True)
        usage, factor, complete = _usage(self._usage), self._factor(), self._final
        stop_reason = reason if isinstance(reason := self._stop.get("stop_reason"), str) else None
        if stop_reason == "refusal" and self._refusal_is_free():
            return Bill(0, self._model, self._usage, complete, stop_reason)
        if not self._final:
            seen = min(self._characters, self._request.max_tokens)
            unseen = self._quote.output_after(end - self._sent)
            usage = replace(usage, output=max(usage.output, seen, unseen))
        searches = _count(self._usage.get("server_tool_use"), "web_search_requests")
        if not usage.prompt or (self._request.searches and not self._final):
            # No request is empty, so the reply has not said; or not yet of its later rounds.
            usage, searches = self._worst(usage, searches)
            factor, complete = self._quote.factor, False
        # Passes for compaction, an advisor or a fallback are reported only as iterations.
        passes = map(_dict, _list(self._usage.get("iterations")))
        cost = searches * prices.WEB_SEARCH + max(
            self._rates(self._model).cost(usage, factor),
            sum(self._rates(each.get("model")).cost(_usage(each), factor) for each in passes),
        )
        return Bill(cost, self._model, self._usage, complete, stop_reason)

    def _worst(self, reported: Usage, searches: int) -> tuple[Usage, int]:
        begun = self._searches if self._request.stream else SERVER_ROUNDS
        searches = max(searches, min(begun, self._request.searches))
        rounds = min(begun + 1, SERVER_ROUNDS) if searches else 1
        unwritten = max(self._request.input_tokens, reported.prompt) - self._cached
        usage = self._quote.usage(unwritten, reported.output, searches, rounds)
        return replace(usage, cache_read=self._cached), searches

    def _refusal_is_free(self) -> bool:
        details = self._stop.get("stop_details")
        began = self._output or self._blocks or self._characters or self._request.features
        return not began and isinstance(details, dict) and details.get("category") in _FREE_REFUSALS

    def _totals(self, message: Json) -> None:
        """Its figures are totals so far, not additions."""
        if isinstance(model := message.get("model"), str):
            self._model = model
        self._output = _count(message.get("usage"), "output_tokens")  # as last reported
        for key, value in _dict(message.get("usage")).items():
            if value or (value == 0 and key not in self._usage):
                self._usage[key] = value

    def _factor(self) -> Decimal:
        fast = self._usage.get("speed", "fast" if self._request.fast else None) == "fast"
        us_only = self._usage.get("inference_geo") == "us"
        return prices.factor(fast=fast, us_only=us_only, surcharge=self._quote.surcharge)

    def _rates(self, served: object) -> prices.Rates:
        """Those of the model that answered, unless the user priced the name asked for."""
        alias = served == self._model and self._request.model in self._table.own
        found = self._table.find(served) if isinstance(served, str) and not alias else None
        return found[0] if found else self._quote.rates


def _usage(reported: Json) -> Usage:
    split = reported.get("cache_creation")
    long = _count(split, "ephemeral_1h_input_tokens")
    written = _count(reported, "cache_creation_input_tokens")
    return Usage(
        input=_count(reported, "input_tokens"),
        output=_count(reported, "output_tokens"),
        cache_read=_count(reported, "cache_read_input_tokens"),
        cache_write_5m=max(written - long, _count(split, "ephemeral_5m_input_tokens")),
        cache_write_1h=long,
    )


def _dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _count(holder: object, key: str) -> int:
    value = _dict(holder).get(key)
    return value if isinstance(value, int) and 0 < value < 2**40 else 0
