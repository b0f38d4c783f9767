"""A request's worst case in money, and how to shorten a request to fit an amount. No I/O."""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

from orchestrator.guard.model import prices, tokens
from orchestrator.guard.model.screen import Screened, encoded
from orchestrator.records.caps import Need

LEAST_OUTPUT = 2_048  # room for the smallest thinking budget and an answer
ENOUGH_OUTPUT = 16_384  # few replies are longer, and the agent goes on after one that is cut
# What a reply that was cut off is taken to have written, as hidden thinking shows in no event.
# It is set well above the speed of the models in the price table.
OUTPUT_PER_SECOND = 500
# With its own tools the provider runs the model again for each result, ten times at most.
SERVER_ROUNDS = 10
# Under a cap, what each of a web search's rounds may write. Every later round reads it again.
SEARCH_OUTPUT = 4_096

_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_MAX_TOKENS = re.compile(rb'"max_tokens"\s*:\s*\d+')
_COUNTED = frozenset(
    {"context_management", "messages", "model", "output_config", "output_format"}
    | {"system", "thinking", "tool_choice", "tools"}
)


@dataclass(frozen=True)
class Quote:
    """The most that one request can cost, in millionths of a dollar."""

    request: Screened
    rates: prices.Rates

    @property
    def open_ended(self) -> bool:
        """Whether the provider may add work of its own, which the body gives no bound for."""
        return bool(self.request.features - {"web_search"})

    @property
    def factor(self) -> Decimal:
        # An organisation can make US-only inference its default, which no request shows.
        return prices.US_ONLY * (prices.FAST if self.request.fast else 1)

    def cost(self, output: int, searches: int | None = None) -> int:
        """With replies of this length, and this many web searches or else all that it allows."""
        searches = self.request.searches if searches is None else searches
        # The model can make all its searches at once, and then go on asking for more in vain.
        usage = self.usage(output, searches, SERVER_ROUNDS if searches else 1)
        return self.rates.cost(usage, self.factor) + searches * prices.WEB_SEARCH

    def usage(self, output: int, searches: int = 0, rounds: int = 1) -> prices.Usage:
        """The dearest usage, if each round writes `output` and reads all that went before."""
        again = (rounds - 1) * searches * tokens.SEARCH + math.comb(rounds, 2) * output
        return self._written(rounds * self.request.input_tokens + again, rounds * output)

    def _written(self, prompt: int, output: int) -> prices.Usage:
        if self.request.long_cache:
            return prices.Usage(cache_write_1h=prompt, output=output)
        return prices.Usage(cache_write_5m=prompt, output=output)

    def need(self) -> Need:
        asked = self.request.max_tokens
        shortest, enough = min(asked, LEAST_OUTPUT), min(asked, ENOUGH_OUTPUT)
        if self.open_ended:
            full = self.rates.cost(self._written(tokens.CONTEXT_WINDOW, asked), self.factor)
            return Need(self.cost(shortest, 0), self.cost(enough, 0), SERVER_ROUNDS * full)
        if self.request.searches:
            longest = min(asked, SEARCH_OUTPUT)
            return Need(self.cost(shortest, 1), self.cost(longest, 1), self.cost(longest))
        return Need(self.cost(shortest), self.cost(enough), self.cost(asked))

    def within(self, amount: int) -> "Quote":
        """Cut to fit `amount`, which is at least `need().least`: searches first, then the reply."""
        asked, searches, priced = self.request.max_tokens, self.request.searches, 0
        if searches and not self.open_ended:
            asked = min(asked, SEARCH_OUTPUT)
            searches = priced = max(1, _most(searches, lambda n: self.cost(asked, n), amount))
        max_tokens = _most(asked, lambda length: self.cost(length, priced), amount)
        return replace(
            self, request=replace(self.request, max_tokens=max_tokens, searches=searches)
        )

    def output_after(self, seconds: float) -> int:
        """The most that the model has written this long after the request was sent."""
        if not self.request.stream:  # the provider may not notice that no one is listening
            return self.request.max_tokens
        return min(self.request.max_tokens, math.ceil((seconds + 1) * OUTPUT_PER_SECOND))


def _most(limit: int, cost: Callable[[int], int], amount: int) -> int:
    """The largest number up to `limit` whose cost is within `amount`."""
    return limit if cost(limit) <= amount else bisect_right(range(limit), amount, key=cost) - 1


def shortened(data: bytes, max_tokens: int) -> bytes:
    """A screened body with a lower `max_tokens`, and a thinking budget that is still below it."""
    # The usual case, without parsing: if no letter is escaped, the body spells out its own
    # max_tokens, so a name that occurs only once is that one.
    plain = not _ESCAPED_LETTER.search(data) and b'"budget_tokens"' not in data
    if plain and data.count(b'"max_tokens"') == 1:
        return _MAX_TOKENS.sub(b'"max_tokens":%d' % max_tokens, data, count=1)
    body = json.loads(data)
    body["max_tokens"] = max_tokens
    thinking = body.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    if isinstance(budget, int) and budget >= max_tokens:
        thinking["budget_tokens"] = max(1_024, max_tokens // 2)
    return encoded(body)


def countable(data: bytes) -> bytes:
    """A screened body with only the fields that the provider's token counter takes."""
    return encoded({key: value for key, value in json.loads(data).items() if key in _COUNTED})
