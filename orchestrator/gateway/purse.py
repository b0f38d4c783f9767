"""One run's dealings with the ledger: every hold that it takes is renewed, and then settled.

They go through one thread of the run's own, so they happen in order, never block the loop, and
are not lost when the task that asked for them is cancelled.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import anyio

from orchestrator.config.budget import Budget
from orchestrator.errors import LimitError, SandboxError, Status
from orchestrator.guard.model.quote import Quote
from orchestrator.records.caps import Account, Exhausted, Wait, accounts_for, cap_on, dollars
from orchestrator.records.ledger import Hold, Ledger
from orchestrator.records.run import Run

log = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
# A request runs for no longer than this after its last renewal, so that is what a crash is charged.
_COVERED_SECONDS = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


@dataclass(frozen=True)
class Grant:
    """Leave to send one request. It has no hold if no cap applies."""

    quote: Quote
    accounts: Sequence[Account]
    hold: Hold | None


class Purse:
    def __init__(self, budget: Budget, run: Run) -> None:
        self._budget = budget
        self._run = run
        self._ledger = Ledger(run.database)
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._said_waiting = False
        self.spent = 0

    async def reserve(
        self,
        quote: Quote,
        tighten: Callable[[], Awaitable[Quote]],
        pause: Callable[[float], Awaitable[None]],
    ) -> Grant:
        """Wait until the request fits every cap, or raise LimitError if it never can.

        `tighten` gives a closer quote but takes longer, so it is used only when the first fails.
        """
        tightened, seconds = False, _FIRST_PAUSE
        while True:
            now = datetime.now(UTC)
            accounts = accounts_for(self._budget, self._run.id, self._run.principal, now)
            caps = [cap for account in accounts if (cap := cap_on(account, self._budget))]
            if not caps:
                return Grant(quote, accounts, None)
            need = quote.need()
            if not tightened:
                need = replace(need, least=need.enough)
            owed = quote.cost(quote.output_after(_COVERED_SECONDS))
            outcome = await self._outcome(
                self._thread.submit(self._ledger.reserve, accounts, caps, need, owed)
            )
            if isinstance(outcome, Hold):
                return Grant(quote, accounts, outcome)
            if not tightened:
                quote, tightened = await tighten(), True
            elif isinstance(outcome, Exhausted):
                raise LimitError(_explain(outcome, quote), Status.BUDGET_REACHED)
            else:
                self._say_waiting(outcome)
                await pause(random.uniform(seconds / 2, seconds))
                seconds = min(2 * seconds, _LONGEST_PAUSE)

    @contextmanager
    def keeping(self, grant: Grant, cost_in: Callable[[float], int]) -> Iterator[None]:
        """Renew the grant's hold while the block runs, and cut the block short if that fails.

        `cost_in(seconds)` is the most that the request will have cost that much later.
        """
        if not grant.hold:
            yield
            return
        with anyio.CancelScope() as scope:
            keeper = asyncio.create_task(self._keep(grant.hold, cost_in, scope))
            try:
                yield
            finally:
                keeper.cancel()
        if scope.cancelled_caught:
            raise SandboxError(
                "A model request was cut off because its reservation could not be renewed. "
                "Check the database, and that the hosts' clocks agree."
            )

    def settle(self, grant: Grant, cost: int) -> None:
        """Charge a request that is over. It does not wait, so it is safe while being cancelled."""
        self.spent += cost
        if grant.hold:
            self._later(self._ledger.settle, grant.hold, cost)
        elif cost:
            self._later(self._ledger.charge, grant.accounts, cost)

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._thread.submit(int))  # it runs after all that came before
        self._thread.shutdown(wait=False)

    async def _keep(
        self, hold: Hold, cost_in: Callable[[float], int], request: anyio.CancelScope
    ) -> None:
        renewed = True
        with suppress(SandboxError, TimeoutError):
            while renewed:
                await asyncio.sleep(RENEW_SECONDS)
                owed = min(hold.amount, cost_in(_COVERED_SECONDS))
                renewal = self._thread.submit(self._ledger.renew, hold, owed)
                async with asyncio.timeout(_COVERED_SECONDS - RENEW_SECONDS):
                    renewed = await asyncio.wrap_future(renewal)
        request.cancel()

    async def _outcome(self, attempt: Future[Hold | Wait | Exhausted]) -> Hold | Wait | Exhausted:
        try:
            return await asyncio.wrap_future(attempt)
        except asyncio.CancelledError:
            self._later(self._give_back, attempt)
            raise

    def _give_back(self, attempt: Future[Hold | Wait | Exhausted]) -> None:
        if not attempt.cancelled() and isinstance(hold := attempt.result(), Hold):
            self._ledger.settle(hold, 0)

    def _later(self, write: Callable[..., None], *arguments: object) -> None:
        def attempt() -> None:
            try:
                write(*arguments)
            except SandboxError as error:
                log.warning("A model request is not settled in the spend ledger. %s", error)

        self._thread.submit(attempt)

    def _say_waiting(self, wait: Wait) -> None:
        if not self._said_waiting:
            self._said_waiting = True
            log.info("Waiting for other requests to leave room under %s.", wait.cap.setting)


def _explain(exhausted: Exhausted, quote: Quote) -> str:
    cap, request = exhausted.cap, quote.request
    what, why = "model request", f"up to {request.input_tokens:,} tokens missing the cache"
    if request.searches and not quote.open_ended:
        what, why = "web search", "the provider reading its results again and again"
    return (
        f"Budget reached: {dollars(exhausted.spent)} of {dollars(cap.amount)} is spent, and the "
        f"next {what} needs {dollars(quote.need().least)} of room, to cover {why}. "
        f"Raise {cap.setting} to go on."
    )
