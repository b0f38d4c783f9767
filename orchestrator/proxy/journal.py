"""Writes each decision to the audit trail, and tells the user of each new refusal, up to a bound.

An event holds the path but never the query, which is where URLs carry their secrets.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.hosts import Address, Target
from orchestrator.proxy.refusal import NO_MEND, Refusal, Unreachable
from orchestrator.records.audit import AuditTrail
from orchestrator.text import one_line

log = logging.getLogger(__name__)

MAX_SUMMARY = 20  # lines that a person will read; the trail has them all
MAX_TEXT = 512


@dataclass(frozen=True)
class Blocked:
    """Requests to one target that were refused for one reason. Every field is safe to print."""

    target: str
    count: int
    reason: str
    mend: str
    """The flag or config line that would allow the first of them."""


@dataclass
class Attempt:
    """As much of a request as has been understood so far."""

    method: str
    target: Target | None = None
    path: str | None = None


class Journal:
    def __init__(self, trail: AuditTrail) -> None:
        self._trail = trail
        self._counts: Counter[tuple[str, str]] = Counter()
        self._mends: dict[tuple[str, str], str] = {}
        self._warned: set[str] = set()

    def allowed(self, attempt: Attempt, reason: str, addresses: Sequence[Address]) -> None:
        """Call before connecting: if the event cannot be written, this raises SandboxError."""
        self._record(attempt, "allow", reason, addresses=[str(each) for each in addresses])

    def allowed_by_name(self, attempt: Attempt) -> None:
        """The one case in which the address is not the host's to choose must not pass unsaid."""
        self.allowed(attempt, "the host's own proxy needs the name", [])
        self._warn(
            f"The host's own proxy opens no tunnel to {attempt.target}, so it is given the name "
            "and looks up the address itself. With https:// it would get the checked address."
        )

    def refused(self, attempt: Attempt, refusal: Refusal) -> None:
        self._record(attempt, "deny", refusal.reason)
        if isinstance(refusal, Unreachable):  # it was allowed, so it is not for the summary
            line = f"The proxy could not reach {attempt.target}: {refusal.reason}."
            if refusal.mend != NO_MEND:
                line += f" To mend it: {refusal.mend}."
            self._warn(line)
            return
        key, mend = (str(attempt.target or "(no host)"), refusal.reason), refusal.mend
        if key not in self._counts and len(self._counts) >= MAX_SUMMARY:
            key, mend = ("(others)", "too many to list"), "see `orchestrator audit show`"
        self._counts[key] += 1
        if key not in self._mends:
            self._mends[key] = one_line(mend, MAX_TEXT)
            log.warning("Blocked %s: %s. To allow it: %s", *key, self._mends[key])

    def blocked(self) -> list[Blocked]:
        """In the order in which they were first refused."""
        return [
            Blocked(target, count, reason, self._mends[target, reason])
            for (target, reason), count in self._counts.items()
        ]

    def _warn(self, line: str) -> None:
        if line not in self._warned and len(self._warned) < MAX_SUMMARY:
            self._warned.add(line)
            log.warning("%s", line)

    def _record(self, attempt: Attempt, decision: str, reason: str, **more: list[str]) -> None:
        self._trail.record(
            "network.request",
            source="host",
            host=attempt.target and attempt.target.host,
            port=attempt.target and attempt.target.port,
            method=one_line(attempt.method, 32),
            path=attempt.path and one_line(attempt.path, MAX_TEXT),
            decision=decision,
            reason=reason,
            **more,
        )
