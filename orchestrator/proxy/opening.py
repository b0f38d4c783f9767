"""The first bytes in a tunnel: finds whether they are TLS, and answers a hello when asked to."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from orchestrator.config.hosts import Target
from orchestrator.egress.http import STREAM_ERRORS
from orchestrator.guard.network import hello
from orchestrator.proxy.refusal import Refusal

HELLO_SECONDS = 30  # a client that waits for the server to speak first would wait for ever


async def opening(client: ByteStream, target: Target) -> tuple[bool, ByteStream]:
    """Whether a tunnel opens with TLS, which must then be for `target`; and the stream, unread."""
    unread = BufferedByteStream(client)
    with anyio.move_on_after(HELLO_SECONDS):
        while True:
            unread.feed_data(await client.receive())
            if not unread.buffer.startswith(hello.HANDSHAKE):
                return False, unread
            with contextlib.suppress(hello.Incomplete):
                if refusal := hello.check_hello(target, unread.buffer):
                    with contextlib.suppress(*STREAM_ERRORS):
                        await client.send(hello.ACCESS_DENIED)
                    raise refusal
                return True, unread
    raise Refusal("a tunnel carries only TLS or HTTP, and the client began neither")


async def terminate(
    client: ByteStream, make_context: Callable[[str], ssl.SSLContext], name: str
) -> ByteStream:
    """End the client's TLS here, under the certificate that the sandbox's CA makes for `name`."""
    context = await asyncio.to_thread(make_context, name)
    try:
        return await TLSStream.wrap(
            client, server_side=True, ssl_context=context, standard_compatible=False
        )
    except ssl.SSLError:
        raise Refusal(
            "the client did not accept the proxy's TLS; it must trust the CA in $SSL_CERT_FILE"
        ) from None
