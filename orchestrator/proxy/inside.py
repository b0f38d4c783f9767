"""Leads a request for the sandbox's own loopback back into the sandbox. The host dials nothing.

No one NO_PROXY keeps every client off the proxy for every spelling: urllib knows no ranges and
needs [::1] in brackets, which httpx cannot read. So the guest makes the connection.
"""

from contextlib import AbstractAsyncContextManager, nullcontext

from anyio.abc import ByteStream

from orchestrator.config.hosts import Target, address_of
from orchestrator.layout import HOSTNAME
from orchestrator.wire.guest import LOOPBACK, Guest


def own_addresses(host: str) -> tuple[str, ...]:
    """What to dial inside for this canonical host, if there it means the sandbox itself."""
    if address := address_of(host):
        return (str(address),) if address.is_loopback or address.is_unspecified else ()
    return LOOPBACK if host == HOSTNAME or host.rpartition(".")[2] == "localhost" else ()


def own_server(
    guest: Guest | None, target: Target
) -> AbstractAsyncContextManager[ByteStream | None]:
    """A connection to `target` if that is the sandbox itself and something listens there."""
    return guest.connect(target.port, own_addresses(target.host)) if guest else nullcontext()
