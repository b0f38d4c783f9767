"""Writes each decision to the audit trail, and tells the user of each new refusal, up to a bound.

An event holds the path but never the query, which is where URLs carry their secrets.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.config.hosts import Address, Target
from orchestrator.guard.verdict import Denied
from orchestrator.proxy.link import NetworkFailure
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
class RequestSoFar:
    """As much of a request as has been understood so far."""

    method: str
    target: Target | None = None
    path: str | None = None


class NetworkLog:
    def __init__(self, trail: AuditTrail) -> None:
        self._trail = trail
        self.blocked: dict[tuple[str, str], Blocked] = {}  # in the order of their first refusal
        self._warned: set[str] = set()

    def allowed(self, request: RequestSoFar, reason: str, addresses: Sequence[Address]) -> None:
        """Call before connecting: if the event cannot be written, this raises SandboxError."""
        self._record(request, "allow", reason, addresses=[str(each) for each in addresses])

    def allowed_by_name(self, request: RequestSoFar) -> None:
        """The one case in which the address is not the host's to choose must not pass unsaid."""
        self.allowed(request, "the host's own proxy needs the name", [])
        self._warn(
            f"The host's own proxy opens no tunnel to {request.target}, so it is given the name "
            "and looks up the address itself. With https:// it would get the checked address."
        )

    def refused(self, request: RequestSoFar, refusal: Denied | NetworkFailure) -> None:
        self._record(request, "deny", str(refusal))
        if isinstance(refusal, NetworkFailure):  # it was allowed, so it is not for the summary
            mend = refusal.mend and f" To mend it: {refusal.mend}."
            self._warn(f"The proxy could not reach {request.target}: {refusal}.{mend}")
            return
        key = str(request.target or "(no host)"), str(refusal)
        mend = one_line(refusal.verdict.mend or "no setting allows this", MAX_TEXT)
        if key not in self.blocked and len(self.blocked) >= MAX_SUMMARY:
            key, mend = ("(others)", "too many to list"), "see `orchestrator audit show`"
        if before := self.blocked.get(key):
            self.blocked[key] = replace(before, count=before.count + 1)
        else:
            self.blocked[key] = Blocked(key[0], 1, key[1], mend)
            log.warning("Blocked %s: %s. To allow it: %s", *key, mend)

    def _warn(self, line: str) -> None:
        if line not in self._warned and len(self._warned) < MAX_SUMMARY:
            self._warned.add(line)
            log.warning("%s", line)

    def _record(self, request: RequestSoFar, decision: str, reason: str, **more: list[str]) -> None:
        self._trail.record(
            "network.request",
            source="host",
            host=request.target and request.target.host,
            port=request.target and request.target.port,
            method=one_line(request.method, 32),
            path=request.path and one_line(request.path, MAX_TEXT),
            decision=decision,
            reason=reason,
            **more,
        )
