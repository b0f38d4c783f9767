"""A request's worst case in money, and how to shorten a request to fit an amount."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

from orchestrator.guard.model import prices, tokens
from orchestrator.guard.model.caps import Need
from orchestrator.guard.model.screen import Screened

LEAST_OUTPUT = 2_048  # room for the smallest thinking budget and an answer
ENOUGH_OUTPUT = 16_384  # few replies are longer, and the agent goes on after one that is cut
# What a reply that was cut off is taken to have written, as hidden thinking shows in no event.
# It is set well above the speed of the models in the price table.
OUTPUT_PER_SECOND = 500
# With its own tools the provider runs the model again for each result, ten times at most.
SERVER_ROUNDS = 10
# Under a cap, what each of a web search's rounds may write. Every later round reads it again.
SEARCH_OUTPUT = 4_096


@dataclass(frozen=True)
class Quote:
    """The most that one request can cost."""

    request: Screened
    rates: prices.Rates
    surcharge: Decimal = Decimal(1)

    @property
    def open_ended(self) -> bool:
        """Whether the provider may add work of its own, which the body gives no bound for.

        Only a reply that is read whole reports that work, so one that is cut is undercharged.
        """
        return bool(self.request.features - {"web_search"})

    @property
    def factor(self) -> Decimal:
        # An organisation can make US-only inference its default, which no request shows.
        return prices.factor(fast=self.request.fast, us_only=True, surcharge=self.surcharge)

    def cost(self, output: int, searches: int = 0) -> int:
        """With replies of this length, and this many web searches."""
        # The model can make all its searches at once, and then go on asking for more in vain.
        rounds = SERVER_ROUNDS if searches else 1
        usage = self.usage(self.request.input_tokens, output, searches, rounds)
        return self.rates.cost(usage, self.factor) + searches * prices.WEB_SEARCH

    def usage(self, prompt: int, output: int, searches: int = 0, rounds: int = 1) -> prices.Usage:
        """The dearest usage, if each round writes `output` and caches all that went before."""
        again = (rounds - 1) * searches * tokens.SEARCH + math.comb(rounds, 2) * output
        if self.request.long_cache:
            return prices.Usage(cache_write_1h=rounds * prompt + again, output=rounds * output)
        return prices.Usage(cache_write_5m=rounds * prompt + again, output=rounds * output)

    def need(self) -> Need:
        longest, searches = self._bounds()
        least, enough = (
            self.cost(min(longest, length), min(searches, 1))
            for length in (LEAST_OUTPUT, ENOUGH_OUTPUT)
        )
        if self.open_ended:
            full = self.rates.cost(self.usage(tokens.CONTEXT_WINDOW, longest), self.factor)
            return Need(least, enough, SERVER_ROUNDS * full)
        return Need(least, enough, self.cost(longest, searches))

    def within(self, amount: int) -> tuple[int, int]:
        """The `max_tokens` and web searches that fit `amount`, which is at least `need().least`.

        Searches are cut first, then the reply. No searches means that they get no limit here.
        """
        longest, searches = self._bounds()
        searches = searches and max(1, _most(searches, lambda n: self.cost(longest, n), amount))
        return _most(longest, lambda length: self.cost(length, searches), amount), searches

    def counted(self, count: int) -> "Quote":
        """With the provider's own count of the input. It calls that an estimate: leave a margin."""
        most = min(self.request.input_tokens, count + count // 20 + tokens.PREAMBLE)
        return replace(self, request=replace(self.request, input_tokens=most))

    def _bounds(self) -> tuple[int, int]:
        """The longest reply that a cap allows, and the most web searches that can be priced."""
        if self.request.searches and not self.open_ended:
            return min(self.request.max_tokens, SEARCH_OUTPUT), self.request.searches
        return self.request.max_tokens, 0

    def output_after(self, seconds: float) -> int:
        """The most that the model has written this long after the request was sent."""
        if not self.request.stream:  # the provider may not notice that no one is listening
            return self.request.max_tokens
        return min(self.request.max_tokens, math.ceil((seconds + 1) * OUTPUT_PER_SECOND))


def _most(limit: int, cost: Callable[[int], int], amount: int) -> int:
    """The largest number up to `limit` whose cost is within `amount`."""
    return limit if cost(limit) <= amount else bisect_right(range(limit), amount, key=cost) - 1
