"""One budget for the memory that all of a process's sandboxes make it hold.

Whoever keeps bytes from a sandbox first gets an `Allocation`, and reads no more while it waits.

- A sandbox has a small allowance of its own, so ordinary messages never wait for anyone.
- Beyond that, the largest holder may have half of the budget, and all the others together the
  other half. So there is always one that can finish, and give back what it holds.
- If somebody has waited long all the same, a sandbox is hoarding, and it is stopped.

Parsing comes on top, since Python can take four bytes for each byte of text. So does each run's
record of its saved files, which workspace.max_files bounds.
"""

import gc
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Self

import anyio

from orchestrator.config.base import GIB, MIB
from orchestrator.config.limits import Limits
from orchestrator.errors import LimitError

ALLOWANCE = 8 * MIB
PATIENCE = 20.0  # seconds; Claude Code waits 60 for a hook
_LAST_WORDS_SECONDS = 1  # for the program to deal with a run's last message, or its error
_POLL_SECONDS = 0.02  # room is given back on any thread, where no event may be set


class _Parts(NamedTuple):
    allowance: int = 0
    budget: int = 0


class _Budget:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a message may be collected while this is taken
        self.taken: Counter[MemoryShare] = Counter()
        self.next_stop = 0.0


_budget = _Budget()
os.register_at_fork(after_in_child=lambda: _Budget.__init__(_budget))


class MemoryShare:
    """What one sandbox holds."""

    def __init__(self, limits: Limits) -> None:
        self._on_stop: Callable[[LimitError], None] | None = None
        self._limit = limits.host_memory or max(GIB, 16 * limits.message, 4 * limits.output)
        self._small = self._large = 0
        self._closed = False
        self._stopped: str | None = None

    def stop_with(self, stop: Callable[[LimitError], None]) -> None:
        """How to end its run. Once stopped, it gets an error where it would have waited."""
        self._on_stop = stop

    def close(self) -> None:
        """The sandbox is gone. What the program still keeps of it is the program's own."""
        with _budget.lock:
            self._closed = True
            _budget.taken.pop(self, 0)
        self._on_stop = None  # or a message that the program keeps would keep the whole run
        if self._large > self._limit // 16:
            threading.Timer(_LAST_WORDS_SECONDS, self._collect).start()

    def exchange(self, old: _Parts, size: int) -> _Parts | None:
        """Take `size` bytes in place of `old`, if there is room for them."""
        with _budget.lock:
            # Each leaves as much of the allowance as it takes, for the smaller ones after it.
            small = size <= old.allowance or self._small - old.allowance + 2 * size <= ALLOWANCE
            new = _Parts(size, 0) if small else _Parts(0, size)
            if (more := new.budget - old.budget) and not self._closed:
                if more > 0 and not self._has_room(more):
                    return None
                _budget.taken[self] += more
                if _budget.taken[self] <= 0:  # less, in a forked child
                    del _budget.taken[self]
            self._small += new.allowance - old.allowance
            self._large += more
            return new

    async def wait(self, more: int, waited: float) -> None:
        """Wait a moment for room for `more` bytes, and make room if that has gone on too long."""
        if self._stopped:
            raise LimitError(self._stopped)
        with _budget.lock:
            now, limit = time.monotonic(), self._in_force()
            wanted = _budget.taken[self] + more
            overdue = waited > PATIENCE
            if more > limit // 2 or (overdue and wanted > limit // 2):
                self._stop(f"needed {wanted // MIB:,} MiB", "and one sandbox may have half", limit)
            elif overdue and now > _budget.next_stop:
                others = {a: n for a, n in _budget.taken.copy().items() if not a._stopped}
                most = max(others.values(), default=0)
                # Honest sandboxes hold less for minutes, as while a long reply streams.
                if most > limit // 8:
                    _budget.next_stop = now + PATIENCE / 4  # time for it to wind down
                    hoarder = max(others, key=others.__getitem__)
                    hoarder._stop(f"held {most // MIB:,} MiB", "while others waited", limit)
        await anyio.sleep(_POLL_SECONDS)

    def _collect(self) -> None:
        """The error that ended its run may keep its last messages, in a cycle of references.

        A collection stalls every sandbox, so there is none if they have gone by themselves.
        """
        if self._large > self._limit // 16:
            gc.collect()

    def _has_room(self, more: int) -> bool:
        wanted = _budget.taken[self] + more
        sizes, half = {**_budget.taken, self: wanted}.values(), self._in_force() // 2
        return wanted <= half and sum(sizes) - max(sizes) <= half

    def _in_force(self) -> int:
        """One sandbox's low setting must not stop others."""
        return max(share._limit for share in (self, *_budget.taken.copy()))

    def _stop(self, did: str, why: str, limit: int) -> None:
        self._stopped = (
            f"The sandbox was stopped: it {did} of the {limit // MIB:,} MiB that the host "
            f"keeps for all sandboxes' messages, {why}. Raise limits.host_memory."
        )
        if self._on_stop:
            self._on_stop(LimitError(self._stopped))


class Allocation:
    """Room for one thing, which is given back when the `with` block ends."""

    def __init__(self, share: MemoryShare) -> None:
        self._share = share
        self._parts = _Parts()
        self._waited = 0.0  # in all, or a hoarder could let room out a drop at a time

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shrink(0)

    async def resize(self, size: int) -> None:
        """Raises LimitError if this sandbox is stopped while it waits."""
        while not (parts := self._share.exchange(self._parts, size)):
            since = time.monotonic()
            await self._share.wait(size - self._parts.budget, self._waited)
            self._waited += time.monotonic() - since
        self._parts = parts

    def shrink(self, size: int) -> None:
        if size < sum(self._parts):
            self._waited = self._waited if size else 0.0
            self._parts = self._share.exchange(self._parts, size) or self._parts
