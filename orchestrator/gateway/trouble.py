"""Says what goes wrong at the provider, as it happens and again in the agent's final error.

The agent retries in silence, and knows the provider only as a port on its own loopback. All that
is said here is what the host itself saw.
"""

import asyncio
import logging
import socket
import ssl
import time

import httpx2

from orchestrator.gateway.upstream import Upstream
from orchestrator.guard.model.meter import Meter
from orchestrator.layout import GATEWAY_PORT
from orchestrator.text import one_line

log = logging.getLogger(__name__)

QUIET_SECONDS = 15.0  # until we say that we are waiting; the first time-out comes at 30
REPEAT_SECONDS = 45.0
# More than the agent's retries come to. A container can provoke failures, so then they thin out.
LINES_AT_ONCE = 40

# Failures that come before any of the request has left the host.
NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
# These are about the request. The agent adapts it, or else explains them better than we can.
_BAD_REQUEST = (400, 404, 413, 422)

_LOOPBACK = f"127.0.0.1:{GATEWAY_PORT}"
_TRY_LATER = "Try again later; `orchestrator resume` carries on a run."
_CHECK_ADDRESS = "Check that address, and the host's HTTPS_PROXY and SSL_CERT_FILE."


class Trouble:
    """How one run's requests have fared since the last that went well."""

    def __init__(self, upstream: Upstream, run_id: str) -> None:
        self._upstream = upstream
        self._run_id = run_id
        self._failures = self._lines = 0
        self._said_at = 0.0
        self._last: tuple[str, str] | None = None  # what the provider did, and the mend

    @property
    def lately(self) -> str:
        """A sentence for a run that ran out of time, if the provider was holding it up."""
        return (
            f" Before that, {self._provider(self._last[0])}." if self._last and self._lines else ""
        )

    def reword(self, error: str) -> str:
        """The agent's report of a failed request, with the real provider in it."""
        if not self._last:
            address = self._upstream.address
            return error.replace(f"http://{_LOOPBACK}", address).replace(_LOOPBACK, address)
        what, mend = self._last
        count = f" {self._failures} attempts failed in a row." if self._failures > 1 else ""
        return f"API Error: {self._provider(what)}.{count} {mend}"

    def quoted(self, text: str) -> str:
        """The provider's own words, short and with no secret."""
        masked = self._upstream.mask().whole(text.encode(errors="replace"))
        return one_line(masked.decode(errors="replace").rstrip("."), 200)

    def note(self, what: str, mend: str = _TRY_LATER) -> None:
        self._last = what, mend

    def waiting(self, what: str) -> None:
        self.note(what)
        self._say(f"Still waiting: {self._provider(what)}.")

    def failed(self, what: str, mend: str = _TRY_LATER) -> None:
        self.note(what, mend)
        self._failures += 1
        advice = f" {mend}" if self._failures == 1 and mend != _TRY_LATER else ""
        self._say(f"Attempt {self._failures} failed: {self._provider(what)}.{advice}")

    def forget(self) -> None:
        """Whatever goes wrong next is not the provider's doing."""
        self._last = None

    def recovered(self) -> None:
        if self._lines:
            log.info("Run %s: The provider answers again.", self._run_id)
        self._last, self._failures, self._lines = None, 0, 0

    def _provider(self, what: str) -> str:
        return f"the provider at {self._upstream.address} {what}"

    def _say(self, line: str) -> None:
        self._lines += 1
        if self._lines <= LINES_AT_ONCE or time.monotonic() - self._said_at > QUIET_SECONDS:
            self._said_at = time.monotonic()
            log.warning("Run %s: %s", self._run_id, line)


class Attempt:
    """Follows one request, and tells `trouble` at most once how it ended."""

    def __init__(self, trouble: Trouble, upstream: Upstream) -> None:
        self.failure: str | None = None
        """What the provider did wrong."""
        self._trouble, self._upstream = trouble, upstream
        self._over = False
        self._since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def listen(self) -> None:
        """From now until `heard`, it is the provider that we wait for."""
        self._since = time.monotonic()
        self._remind_in(QUIET_SECONDS)

    def heard(self, status: int, meter: Meter, *, ended: bool = False) -> None:
        """Call it before the agent hears the same, since the agent may give up at once."""
        self._stop_timer()
        if self._over or not (ended or meter.error or meter.whole):
            return
        said = f" ({self._trouble.quoted(meter.error)})" if meter.error else ""
        if status in _BAD_REQUEST:
            self._trouble.forget()
        elif status in (401, 403):
            self._fail(f"answered {status}{said}", f"Check {self._upstream.credential_name}.")
        elif status >= 400:
            self._fail(f"answered {status}{said}")
        elif meter.error:
            self._fail(f"sent an error in its reply{said}")
        elif meter.whole:
            self._trouble.recovered()
        else:
            self._fail(f"answered {status}, but not with a whole message")
        self.close()

    def abandoned(self) -> None:
        """The agent has hung up: it has run out of patience, or was interrupted."""
        if self._timer and time.monotonic() - self._since >= QUIET_SECONDS:
            self._fail(self._silence())
        elif self._timer:
            self._trouble.note(self._silence())
        self.close()

    def broke(self, error: httpx2.HTTPError) -> None:
        cause = _first_cause(error)
        detail = self._trouble.quoted(str(cause) or type(cause).__name__)
        if isinstance(cause, ConnectionRefusedError):
            self._fail("was not reached: the connection was refused", _CHECK_ADDRESS)
        elif isinstance(cause, socket.gaierror):
            self._fail(f"was not reached: the name was not found ({detail})", _CHECK_ADDRESS)
        elif isinstance(error, httpx2.TimeoutException):
            self._fail(self._silence(), _CHECK_ADDRESS)
        elif isinstance(error, NOT_SENT):
            layer = "TLS" if isinstance(cause, ssl.SSLError) else "the connection"
            self._fail(f"was not reached: {layer} failed ({detail})", _CHECK_ADDRESS)
        else:
            self._fail(f"broke off its reply ({detail})")

    def close(self) -> None:
        self._over = True
        self._stop_timer()

    def _fail(self, what: str, mend: str = _TRY_LATER) -> None:
        if not self._over:
            self._over, self.failure = True, what
            self._trouble.failed(what, mend)

    def _silence(self) -> str:
        return f"sent nothing for {time.monotonic() - self._since:.0f} s"

    def _remind_in(self, seconds: float) -> None:
        if not self._over:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._remind)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _remind(self) -> None:
        self._trouble.waiting(self._silence())
        self._remind_in(REPEAT_SECONDS)


def _first_cause(error: BaseException) -> BaseException:
    """The system's own error, which the HTTP library wraps in vaguer ones."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno:
            return cause
        group = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else None
        cause = group or cause.__cause__ or cause.__context__
    return error
