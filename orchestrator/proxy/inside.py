"""Leads a request for the sandbox's own loopback back into the sandbox. The host dials nothing.

No one NO_PROXY keeps every client off the proxy for every spelling: urllib knows no ranges and
needs [::1] in brackets, which httpx cannot read. So a process inside makes the connection.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from anyio.abc import ByteStream

from orchestrator.config.hosts import Target, address_of
from orchestrator.egress.http import STREAM_ERRORS
from orchestrator.errors import OrchestratorError
from orchestrator.layout import HOSTNAME
from orchestrator.wire.guest import Guest

# Writes one byte once it has connected, then copies both ways.
_RELAY = """\
import os, socket, sys, threading
server = socket.create_connection((sys.argv[1], sys.argv[2]))
def upload():
    while data := os.read(0, 65536):
        server.sendall(data)
    server.shutdown(socket.SHUT_WR)
threading.Thread(target=upload, daemon=True).start()
os.write(1, b"+")
while data := server.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
"""


def own_host(host: str) -> str | None:
    """What to dial inside for this canonical host, if there it means the sandbox itself."""
    if address := address_of(host):
        return str(address) if address.is_loopback or address.is_unspecified else None
    if host.rpartition(".")[2] == "localhost":
        return "localhost"
    return host if host == HOSTNAME else None


@asynccontextmanager
async def own_server(guest: Guest | None, target: Target) -> AsyncIterator[ByteStream | None]:
    """A connection to `target` if that is the sandbox itself and something listens there."""
    if not (guest and guest.alive and (host := own_host(target.host))):
        yield None
        return
    relay = await guest.spawn([guest.python, "-I", "-S", "-c", _RELAY, host, str(target.port)])
    try:
        async with relay:
            greeting = b""
            with suppress(*STREAM_ERRORS):
                greeting = await relay.stdio.receive(1)
            yield relay.stdio if greeting else None
    finally:
        # Unless cut off, the connection outlasts its process, so `limits.streams` bounds both.
        with suppress(OrchestratorError):
            await relay.wait()
