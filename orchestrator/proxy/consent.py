"""Asks whoever attends the run about a host that is not listed, and remembers the answers.

The request waits meanwhile, and its name is not looked up. All else about it is checked as ever.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from orchestrator.config.hosts import Target
from orchestrator.guard.verdict import Verdict
from orchestrator.records.audit import AuditTrail

log = logging.getLogger(__name__)

ANSWER_SECONDS = 120
NO_STANDS_SECONDS = 60  # a client's own retries must not ask again
MAX_QUESTIONS = 1000  # the container chooses how many names there are

_ALLOWED = {
    "once": Verdict("allow", "the user was asked and allowed it once", "asked"),
    "run": Verdict("allow", "the user was asked and allowed it for the run", "asked"),
}


@dataclass(frozen=True)
class _Answer:
    word: str
    stands_until: float


class Consent:
    def __init__(self, ask: Callable[[str, int], Awaitable[object]], trail: AuditTrail) -> None:
        self._ask, self._trail = ask, trail
        self._answers: dict[Target, _Answer] = {}
        self._asking = anyio.Lock()
        self._questions = 0

    async def given(self, target: Target, refusal: Verdict) -> Verdict:
        """One question at a time. "Once" is for the connection that asked, and for no other."""
        if not self._stands(target):
            async with self._asking:
                if not self._stands(target):
                    if self._questions == MAX_QUESTIONS:
                        return refusal
                    self._questions += 1
                    self._answers[target] = await self._put(target)
        return _ALLOWED.get(self._answers[target].word, refusal)

    def _stands(self, target: Target) -> bool:
        return target in self._answers and anyio.current_time() < self._answers[target].stands_until

    async def _put(self, target: Target) -> _Answer:
        answer = "unanswered"
        try:
            with anyio.move_on_after(ANSWER_SECONDS):
                given = await self._ask(target.host, target.port)
                if given not in ("once", "run", "no"):
                    raise ValueError(f'it must return "once", "run" or "no", not {given!r}')
                answer = str(given)
        except Exception as error:
            log.warning("on_blocked failed, so %s stays blocked: %r", target, error)
            answer = "failed"
        self._trail.record("network.answer", host=target.host, port=target.port, answer=answer)
        lasts = {"once": 0, "run": math.inf}.get(answer, NO_STANDS_SECONDS)
        return _Answer(answer, anyio.current_time() + lasts)
