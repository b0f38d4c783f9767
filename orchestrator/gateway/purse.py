"""One run's dealings with the ledger: every reservation that it makes is renewed, and then settled.

They take turns on a thread, so they never block the loop, and no cancellation loses one.
"""

import logging
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import anyio

from orchestrator.config.budget import Budget
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.guard.model.caps import dollars
from orchestrator.guard.model.meter import Meter
from orchestrator.guard.model.quote import Quote
from orchestrator.guard.verdict import Verdict
from orchestrator.records.caps import CapReached, SpendAccount, accounts_for, cap_on
from orchestrator.records.ledger import Ledger, Reservation
from orchestrator.records.run import Run
from orchestrator.tasks import shielded, task_group

log = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
# A request runs for no longer than this after its last renewal, so that is what a crash is charged.
_COVERED_SECONDS = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_GATHER_SECONDS = 0.5


class Clearance(NamedTuple):
    """Leave to send one request. It has no reservation if no cap applies."""

    quote: Quote
    accounts: list[SpendAccount]
    reservation: Reservation | None


class Purse:
    def __init__(self, budget: Budget, run: Run) -> None:
        self._budget, self._run, self._ledger = budget, run, Ledger(run.database)
        self._turn = anyio.CapacityLimiter(1)
        self._said_waiting = False
        self._uncharged: Counter[tuple[SpendAccount, ...]] = Counter()
        self._charged_at, self._closing = -math.inf, anyio.Event()
        self.spent = 0

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """The block ends when all that was settled in it is in the ledger."""
        async with task_group() as self._writes:
            try:
                yield
            finally:
                self._closing.set()

    async def reserve(
        self,
        quote: Quote,
        tighten: Callable[[Quote], Awaitable[Quote]],
        pause: Callable[[float], Awaitable[None]],
    ) -> Clearance:
        """Wait until the request fits every cap, or raise CapReached if it never can.

        `tighten` gives a closer quote but takes longer, so it is used only when the first fails.
        """
        tightened, seconds = False, _FIRST_PAUSE
        while True:
            now = datetime.now(UTC)
            accounts = accounts_for(self._budget, self._run.id, self._run.principal, now)
            caps = [cap for account in accounts if (cap := cap_on(account, self._budget))]
            if not caps:
                return Clearance(quote, accounts, None)
            need = quote.need()
            need = need if tightened else need._replace(least=need.enough)
            owed = quote.cost(quote.output_after(_COVERED_SECONDS), quote.request.searches)
            outcome = await anyio.to_thread.run_sync(  # once begun, it returns even if cancelled
                self._ledger.reserve, accounts, caps, need, owed, limiter=self._turn
            )
            if isinstance(outcome, Reservation):
                return Clearance(quote, accounts, outcome)
            if not tightened:
                quote, tightened = await tighten(quote), True
            elif outcome.by == "spent":
                raise _cap_reached(outcome, quote)
            else:
                if not self._said_waiting:
                    self._said_waiting = True
                    log.info(
                        "Waiting for other requests to leave room under budget.%s.", outcome.mend
                    )
                await pause(random.uniform(seconds / 2, seconds))
                seconds = min(2 * seconds, _LONGEST_PAUSE)

    async def keep(self, reservation: Reservation, meter: Meter) -> None:
        """Run it beside the request, which it cuts short by raising when a renewal fails."""
        renewed = True
        with suppress(SandboxError, TimeoutError):
            while renewed:
                await anyio.sleep(RENEW_SECONDS)
                owed = min(reservation.amount, meter.bill(time.monotonic() + _COVERED_SECONDS).cost)
                renew = partial(self._ledger.renew, reservation, owed)
                with anyio.fail_after(_COVERED_SECONDS - RENEW_SECONDS):
                    renewed = await anyio.to_thread.run_sync(
                        renew, abandon_on_cancel=True, limiter=self._turn
                    )
        raise SandboxError(
            "A model request was cut off because its reservation could not be renewed. "
            "Check the database, and that the hosts' clocks agree."
        )

    def settle(self, clearance: Clearance, cost: int) -> None:
        """Charge a request that is over. It does not wait, so it is safe while being cancelled."""
        self.spent += cost
        if reservation := clearance.reservation:
            self._writes.start_soon(self._write, partial(self._ledger.settle, reservation, cost))
            if cost > reservation.amount:
                log.warning(
                    "A model request cost %s with only %s reserved, so a cap may be passed.",
                    *map(dollars, (cost, reservation.amount)),
                )
        elif cost:
            if not self._uncharged:
                self._writes.start_soon(self._charge)
            self._uncharged[tuple(clearance.accounts)] += cost

    async def _charge(self) -> None:
        """What no cap applied to. Requests that end close together share a transaction.

        Until then other runs' caps do not count them, and a crash loses them.
        """
        try:
            with anyio.CancelScope(deadline=self._charged_at + _GATHER_SECONDS):
                await self._closing.wait()
        finally:
            due, self._uncharged = self._uncharged, Counter()
            self._charged_at = anyio.current_time()
            for accounts, cost in due.items():
                await self._write(partial(self._ledger.charge, accounts, cost))

    async def _write(self, write: Callable[[], None]) -> None:
        try:
            with shielded():
                await anyio.to_thread.run_sync(write, limiter=self._turn)
        except OrchestratorError as error:
            log.warning("A model request is not settled in the spend ledger. %s", error)


def _cap_reached(denial: Verdict, quote: Quote) -> CapReached:
    what, why = "model request", f"up to {quote.request.input_tokens:,} tokens missing the cache"
    if quote.request.searches and not quote.open_ended:
        what, why = "web search", "the provider reading its results again and again"
    return CapReached(
        f"Budget reached: {denial.reason}, and the next {what} needs {dollars(quote.need().least)} "
        f"of room, to cover {why}. Raise budget.{denial.mend} to go on.",
        setting=denial.mend,
    )
