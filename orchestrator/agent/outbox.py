"""Messages on their way to the SDK, and the brake that keeps them from piling up.

The SDK reads up to 100 messages ahead of the program, whatever their size, and tells nobody. So
we watch which of the messages that we gave it are still in memory, and pause on their weight.
"""

import weakref
from collections import deque
from typing import Any

import anyio

from orchestrator.guard.gate.protocol import Json
from orchestrator.tasks import Signal

# To wait for the SDK after each of a stream's small events costs as much as all else about them.
_LIGHT, _LIGHT_IN_A_ROW = 2**14, 16
_WATCHED = 101 + _LIGHT_IN_A_ROW
_ALWAYS_KEPT = 3  # the newest message, the newest result, and the one that the program is at


class Watched(dict[str, Any]):
    """Unlike a plain dict, it can have a weak reference."""


class Outbox:
    def __init__(self, max_weight: int) -> None:
        self._max_weight = max_weight
        self._waiting: deque[Json] = deque()
        self._given: deque[weakref.ref[Json]] = deque(maxlen=_WATCHED)
        self._weights: deque[int] = deque(maxlen=_WATCHED)
        self._may_post = _LIGHT_IN_A_ROW  # before `room` waits for the SDK
        self._changed = Signal()
        self.ended = False

    def post(self, message: Json, weight: int = 0) -> None:
        """One with a weight must be `Watched`."""
        if self.ended:
            return
        if weight:
            self._given.append(weakref.ref(message))
            self._weights.append(weight)
        self._may_post = self._may_post - 1 if 0 < weight <= _LIGHT else 0
        self._waiting.append(message)
        self._changed.notify()

    def end(self) -> None:
        """What has been posted can still be taken."""
        self.ended = True
        self._changed.notify()

    async def room(self) -> None:
        """Wait until the SDK has taken all but a few light messages, and keeps little enough."""
        if self._may_post <= 0:
            await self._changed.until(lambda: self.ended or not self._waiting)
            self._may_post = _LIGHT_IN_A_ROW
        while self._too_heavy() and not self.ended:
            await anyio.sleep(0.05)

    async def take(self) -> Json | None:
        """The next message, or None after the last."""
        while not (self._waiting or self.ended):
            await self._changed.wait()
        self._changed.notify()
        return self._waiting.popleft() if self._waiting else None

    def _too_heavy(self) -> bool:
        if sum(self._weights) <= self._max_weight:
            return False
        given = zip(self._given, self._weights, strict=True)
        kept = [weight for message, weight in given if message() is not None]
        return len(kept) > _ALWAYS_KEPT and sum(kept) > self._max_weight
