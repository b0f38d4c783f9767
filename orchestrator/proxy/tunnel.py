"""What passes through a tunnel: its first bytes, which must pass the guard, and then the rest.

Nothing after a TLS hello is checked, nor after a WebSocket's handshake.
"""

import math
import ssl
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSAttribute, TLSStream

from orchestrator.config.hosts import Target
from orchestrator.egress.http import STREAM_ERRORS
from orchestrator.guard.network import hello
from orchestrator.guard.verdict import Denied
from orchestrator.tasks import in_thread, task_group

CHUNK = 256 * 1024  # the most that asyncio reads from a socket at once
HELLO_SECONDS = 30  # a client that waits for the server to speak first would wait for ever
# Once one side has finished, a silent peer may keep one of the sandbox's streams this long.
HALF_OPEN_SECONDS = 60

_ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a TLS record with that fatal alert


async def opening(client: ByteStream, target: Target) -> tuple[bool, ByteStream]:
    """Whether a tunnel opens with TLS, which must then be for `target`; and the stream, unread."""
    unread = BufferedByteStream(client)
    with anyio.move_on_after(HELLO_SECONDS):
        while True:
            unread.feed_data(await client.receive())
            if not unread.buffer.startswith(hello.HANDSHAKE):
                return False, unread
            with suppress(hello.Incomplete):
                if (verdict := hello.check_hello(target, unread.buffer)).allowed:
                    return True, unread
                with suppress(*STREAM_ERRORS):
                    await client.send(_ACCESS_DENIED)
                raise Denied(verdict.reason)
    raise Denied("a tunnel carries only TLS or HTTP, and the client began neither")


async def terminate(
    client: ByteStream, make_context: Callable[[str], ssl.SSLContext], name: str
) -> ByteStream:
    """End the client's TLS here, under the certificate that the sandbox's CA makes for `name`."""
    context = await in_thread(make_context, name)
    try:
        return await TLSStream.wrap(
            client, server_side=True, ssl_context=context, standard_compatible=False
        )
    except ssl.SSLError:
        raise Denied(
            "the client did not accept the proxy's TLS; it must trust the CA in $SSL_CERT_FILE"
        ) from None


async def splice(client: ByteStream, server: ByteStream) -> None:
    """Copy both ways, each as fast as it is taken, until both have ended or either has broken."""
    patience = math.inf

    async def pump(source: ByteStream, sink: ByteStream) -> None:
        nonlocal patience
        with suppress(*STREAM_ERRORS):
            with suppress(anyio.EndOfStream):
                while True:
                    await sink.send(await source.receive(CHUNK))
                    if patience < math.inf:
                        scope.deadline = anyio.current_time() + patience
            # TLS, as to a company's proxy, has no half-close.
            if not sink.extra(TLSAttribute.ssl_object, None):
                patience = HALF_OPEN_SECONDS
                scope.deadline = anyio.current_time() + patience
                await sink.send_eof()
                return
        scope.cancel()

    async with task_group() as tasks:
        scope = tasks.cancel_scope
        tasks.start_soon(pump, client, server)
        tasks.start_soon(pump, server, client)
