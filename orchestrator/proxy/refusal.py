"""Why the proxy did not do what it was asked. No refusal quotes a query, a header or a reply."""

from dataclasses import dataclass

NO_MEND = "no setting allows this"


@dataclass
class Refusal(Exception):
    """A decision returns one, and the code that acts on the decision raises it."""

    reason: str
    """For the agent, the audit trail and the user alike."""
    mend: str = NO_MEND
    """The flag or config line that would allow it. It may name what the agent must not see."""
    status: int = 403


class NotListed(Refusal):
    """The host is not allowed, and its mend is `--allow-host`, which the agent may see."""


@dataclass
class Unreachable(Refusal):
    """The request was allowed, but the network or the server failed."""

    status: int = 502


class NoTunnel(Unreachable):
    """The host's own proxy will not CONNECT there, but may take a plain request."""
