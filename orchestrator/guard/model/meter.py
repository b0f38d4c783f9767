"""Works out what a request cost from the provider's reply, as it passes. No I/O.

Whatever the reply leaves unsaid is charged at its worst case, so cutting it short saves nothing.
"""

import json
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from orchestrator.guard.model import prices
from orchestrator.guard.model.prices import Prices, Usage
from orchestrator.guard.model.quote import SERVER_ROUNDS, Quote

MAX_UNREAD = 16 * 2**20  # one event or one whole reply; only a fetched file comes near it

# A refusal before any output is not billed in these categories. It reports usage all the same.
_FREE_REFUSALS = (None, "cryptanalysis", "cyber", "general_harms")

Json = dict[str, Any]


@dataclass(frozen=True)
class Bill:
    cost: int
    model: str
    usage: Json
    """As the provider reported it."""
    complete: bool
    """False if part of `cost` is a worst case."""
    stop_reason: str | None = None


class Meter:
    """Follows one request, which is free only if the provider never got it or turned it down."""

    def __init__(self, quote: Quote, table: Prices) -> None:
        self.whole = False
        """Whether the reply has come to a message's proper end, with or without its usage."""
        self.error: str | None = None
        """The error that the reply holds, in the provider's words."""
        self._quote = quote
        self._table = table
        self._unread = bytearray()
        self._events = self._free = self._final = False
        self._model = quote.request.model
        self._usage: Json = {}
        self._stop: Json = {}
        self._characters = self._blocks = self._searches = self._cached = self._output = 0

    @property
    def free(self) -> bool:
        return self._free

    @property
    def counted(self) -> Usage | None:
        """What the provider counted, once its reply is whole."""
        usage = _usage(self._usage)
        return usage if self._final and usage.prompt else None

    def declined(self) -> None:
        self._free = True

    def already_written(self, tokens: int) -> None:
        """Another attempt was charged for writing this much of the input to the cache."""
        self._cached = tokens

    def begin(self, content_type: str) -> None:
        self._events = content_type.lower().startswith("text/event-stream")

    def feed(self, chunk: bytes) -> None:
        self._unread += chunk
        if self._events and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._event(_object(line[5:]))
        if len(self._unread) > MAX_UNREAD:
            self._unread = bytearray(b":")  # so the rest of it is neither an event nor JSON

    def end(self) -> None:
        if not self._events:
            message = _object(self._unread)
            self._message(message)
            self._stop, self._blocks = message, len(_list(message.get("content")))
            self._final = "output_tokens" in self._usage
            self.whole = "content" in message or self._unread.startswith(b":")
            self.error = _error(message)

    def bill(self, seconds: float) -> Bill:
        """The cost if the reply ends here, `seconds` after the request was sent."""
        if self._free:
            return Bill(0, self._model, {}, complete=True)
        quote, usage = self._quote, _usage(self._usage)
        factor, complete = self._factor(), self._final
        stop_reason = reason if isinstance(reason := self._stop.get("stop_reason"), str) else None
        if self._refused_for_free():
            return Bill(0, self._model, self._usage, complete, stop_reason)
        if not self._final:
            seen = min(self._characters, quote.request.max_tokens)
            usage = replace(usage, output=max(usage.output, seen, quote.output_after(seconds)))
        searches = _count(_dict(self._usage.get("server_tool_use")), "web_search_requests")
        if not usage.prompt or (quote.request.searches and not self._final):
            # No request is empty, so the reply has not said; or not yet of its later rounds.
            usage, searches = self._worst(usage, searches)
            factor, complete = quote.factor, False
        # Passes for compaction, an advisor or a fallback are reported only as iterations.
        passes = [_dict(item) for item in _list(self._usage.get("iterations"))]
        cost = max(
            self._cost(usage, factor, self._model),
            sum(self._cost(_usage(item), factor, item.get("model")) for item in passes),
        )
        cost += searches * prices.WEB_SEARCH
        return Bill(cost, self._model, self._usage, complete, stop_reason)

    def _worst(self, reported: Usage, searches: int) -> tuple[Usage, int]:
        request = self._quote.request
        begun = self._searches if request.stream else SERVER_ROUNDS
        searches = max(searches, min(begun, request.searches))
        rounds = min(begun + 1, SERVER_ROUNDS) if searches else 1
        unwritten = max(request.input_tokens, reported.prompt) - self._cached
        quote = replace(self._quote, request=replace(request, input_tokens=unwritten))
        usage = quote.usage(reported.output, searches, rounds)
        return replace(usage, cache_read=self._cached), searches

    def _refused_for_free(self) -> bool:
        details = self._stop.get("stop_details")
        said = self._stop.get("stop_reason") == "refusal" and isinstance(details, dict)
        began = self._output or self._blocks or self._characters or self._quote.request.features
        return said and not began and _dict(details).get("category") in _FREE_REFUSALS

    def _event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = _dict(event.get("delta"))
                texts = (delta.get(key) for key in ("text", "thinking", "partial_json"))
                self._characters += sum(len(text) for text in texts if isinstance(text, str))
            case "content_block_start":
                self._blocks += 1
                self._searches += _dict(event.get("content_block")).get("name") == "web_search"
            case "message_start":
                self._message(_dict(event.get("message")))
            case "message_delta":  # its figures are totals so far, not additions
                self._message(event)
                self._stop = _dict(event.get("delta"))
                stopped = self._stop.get("stop_reason") is not None
                self._final = stopped and "output_tokens" in _dict(event.get("usage"))
                self.whole |= stopped
            case "message_stop":
                self.whole = True
            case "error":
                self.error = _error(event) or "error"
                if not self._usage and not self._characters:
                    self._free = True  # such as "overloaded", before the model began

    def _message(self, message: Json) -> None:
        if isinstance(model := message.get("model"), str):
            self._model = model
        self._output = _count(_dict(message.get("usage")), "output_tokens")  # as last reported
        for key, value in _dict(message.get("usage")).items():
            if value or (value == 0 and key not in self._usage):
                self._usage[key] = value

    def _factor(self) -> Decimal:
        fast = self._usage.get("speed", "fast" if self._quote.request.fast else None) == "fast"
        us_only = self._usage.get("inference_geo") == "us"
        return (prices.US_ONLY if us_only else Decimal(1)) * (prices.FAST if fast else 1)

    def _cost(self, usage: Usage, factor: Decimal, served: object) -> int:
        """At the price of the model that answered, unless the user priced the name asked for."""
        alias = served == self._model and self._quote.request.model in self._table.own
        rates = self._quote.rates
        if isinstance(served, str) and not alias:
            rates = self._table.find(served) or (self._table.of_family(served) or ("", rates))[1]
        return rates.cost(usage, factor)


def _usage(reported: Json) -> Usage:
    split = _dict(reported.get("cache_creation"))
    long = _count(split, "ephemeral_1h_input_tokens")
    written = _count(reported, "cache_creation_input_tokens")
    return Usage(
        input=_count(reported, "input_tokens"),
        output=_count(reported, "output_tokens"),
        cache_read=_count(reported, "cache_read_input_tokens"),
        cache_write_5m=max(written - long, _count(split, "ephemeral_5m_input_tokens")),
        cache_write_1h=long,
    )


def _error(reply: Json) -> str | None:
    error = _dict(reply.get("error"))
    words = (error.get("type"), error.get("message"), reply.get("error"))
    return ": ".join(word for word in words if isinstance(word, str)) or None


def _object(data: bytearray) -> Json:
    try:
        return _dict(json.loads(data))
    except (ValueError, RecursionError):
        return {}


def _dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _count(holder: Json, key: str) -> int:
    value = holder.get(key)
    return value if isinstance(value, int) and 0 < value < 2**40 else 0
