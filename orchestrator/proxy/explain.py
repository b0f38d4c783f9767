"""Tells a client why it was refused, in the place where that client shows it. Nothing is dialled.

| Client            | Shows                                                      |
|-------------------|------------------------------------------------------------|
| npm, wget, Python | the status line, of a refused CONNECT too                  |
| pip               | the status line of a refused CONNECT, and nothing else     |
| git               | the body of a reply, but not of a refused CONNECT          |
| curl              | the same; with -f or -o, only a certificate's wrong name   |
"""

import contextlib
import functools

from orchestrator.config.hosts import Target
from orchestrator.egress import http
from orchestrator.egress.http import STREAM_ERRORS, Exchange
from orchestrator.guard.network.destinations import NOT_LISTED
from orchestrator.guard.network.injection import UNSEARCHABLE
from orchestrator.guard.network.request import MALFORMED
from orchestrator.guard.verdict import Denied
from orchestrator.proxy.authority import Authority
from orchestrator.proxy.dial import UNTRUSTED
from orchestrator.proxy.keyring import NO_CREDENTIAL
from orchestrator.proxy.link import NetworkFailure
from orchestrator.proxy.tunnel import opening, terminate

# Each costs the host some 10 ms, and the container chooses how many names it is refused.
MAX_CERTIFICATES = 64

# A certificate's name has room for 64 characters. curl puts the host after it.
_NOTICE = "Not in the sandbox's network.allow. Run it with --allow-host"
_STATUSES = {MALFORMED: 400, NO_CREDENTIAL: 502, UNSEARCHABLE: 502, UNTRUSTED: 502}


async def explain(
    refusal: Denied | NetworkFailure,
    exchange: Exchange,
    target: Target | None,
    authority: Authority,
) -> None:
    client = (exchange.header("user-agent") or "").partition("/")[0]
    unlisted = target if isinstance(refusal, Denied) and refusal.verdict.by == NOT_LISTED else None
    made = authority.server_context.cache_info().misses
    in_tunnel = client == "curl" or (client == "git" and made < MAX_CERTIFICATES)
    if unlisted and exchange.method == "CONNECT" and in_tunnel:
        with contextlib.suppress(Denied, *STREAM_ERRORS):
            verbose = [(b"x-sandbox-refusal", _text(refusal).encode())]
            tls, stream = await opening(await exchange.tunnel(verbose), unlisted)
            if tls and client == "curl":
                stream = await terminate(stream, authority.notice_context, _NOTICE)
            elif tls:
                stream = await terminate(stream, authority.server_context, unlisted.host)
            await http.serve(stream, functools.partial(tell, refusal, cut=client == "curl"))
    elif unlisted and client == "pip" and exchange.method not in ("CONNECT", "HEAD"):
        # Sent on to a CONNECT, it shows the reason.
        again = [(b"location", f"https://{unlisted}/".encode()), (b"connection", b"close")]
        await exchange.respond(307, again)
    else:
        await tell(refusal, exchange)


async def tell(refusal: Denied | NetworkFailure, exchange: Exchange, *, cut: bool = False) -> None:
    """Give the reason in the status line and in the body.

    `cut` leaves the reply unfinished: after any whole one curl exits with 0, as if it got through.
    """
    status = _STATUSES.get(refusal.verdict.by, 403) if isinstance(refusal, Denied) else 502
    headers = [(b"content-type", b"text/plain"), (b"connection", b"close")]
    if status == 403:  # Claude Code's WebFetch knows this header
        headers.append((b"x-proxy-error", b"blocked-by-allowlist"))
    text = _text(refusal)
    if cut and exchange.method != "HEAD":
        await exchange.start(status, headers, text)
        await exchange.send(f"{text}\n".encode())
    else:
        await exchange.respond(status, headers, f"{text}\n".encode(), reason=text)


def _text(refusal: Denied | NetworkFailure) -> str:
    text = f"Refused by the sandbox's proxy: {refusal}."
    if isinstance(refusal, Denied) and refusal.verdict.by == NOT_LISTED:
        return f"{text} To allow it, start the sandbox with {refusal.verdict.mend}"
    return text
