"""The real proxy between a raw client and a stub resolver and dialler.

The stubs only take notes. Whatever address the proxy dials, it gets the test's own server.
"""

import io
import ssl
from contextlib import asynccontextmanager, suppress
from http.client import HTTPResponse
from ipaddress import ip_address
from types import SimpleNamespace

import anyio
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from orchestrator.config import SandboxConfig
from orchestrator.errors import Status
from orchestrator.principal import Principal
from orchestrator.proxy.proxy import Proxy
from orchestrator.proxy.setup import Setup

PUBLIC = "93.184.215.14"


def request(target, method="GET", headers=(), body=b"", host=None, close=True):
    """An HTTP/1.1 request as bytes, with no tidying of what it is given."""
    fields = {"Host": host or target.split("/")[2], **dict(headers)}
    if body:
        fields["Content-Length"] = len(body)
    if close:
        fields.setdefault("Connection", "close")
    lines = [f"{method} {target} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
    return "\r\n".join(lines).encode() + body


def parsed(raw, method="GET"):
    response = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(raw)), method=method)
    response.begin()
    response.raw, response.body = raw, response.read()
    return response


async def drain(stream):
    data = b""
    with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
        while True:
            data += await stream.receive()
    return data


class Rig:
    def __init__(self, store, server, network, ask):
        self.server, self.questions = server, []
        self.answers = [PUBLIC]
        self.dial_port = server.server_port
        self.looked_up, self.dialled, self.events, self.events_at_dial = [], [], [], []
        config = SandboxConfig(network={"mode": "proxy", **network})
        self.run = store.begin(Principal(user="u"), on_event=self._note)
        self.setup = Setup.create(config.network, 1)
        self.proxy = Proxy(
            config, self.run, self.setup, resolve=self._resolve, connect=self._dial, ask=ask
        )

    def _note(self, event):
        if event["kind"] == "network.request":
            self.events.append(event["data"])
        elif event["kind"] == "network.answer":
            self.questions.append(event["data"])

    async def _resolve(self, name):
        self.looked_up.append(name)
        if not self.answers:
            raise OSError("no such name")
        return [ip_address(answer) for answer in self.answers]

    async def _dial(self, address, port):
        self.dialled.append((address, port))
        self.events_at_dial.append(len(self.events))
        if not self.dial_port:
            raise ConnectionRefusedError
        return await anyio.connect_tcp("127.0.0.1", self.dial_port)

    @property
    def untouched(self):
        return not (self.looked_up or self.dialled or self.server.seen)

    @property
    def decisions(self):
        return [event["decision"] for event in self.events]

    async def open(self):
        return await anyio.connect_tcp("127.0.0.1", self.port)

    async def send(self, raw, method="GET"):
        async with await self.open() as stream:
            await stream.send(raw)
            return parsed(await drain(stream), method)

    async def http(self, url, method="GET", **options):
        return await self.send(request(url, method, **options), method)

    @asynccontextmanager
    async def tunnel(self, authority):
        """Yields the answer to CONNECT, and the stream."""
        async with BufferedByteStream(await self.open()) as stream:
            await stream.send(request(authority, "CONNECT", host="proxy", close=False))
            head = await stream.receive_until(b"\r\n\r\n", 2**16) + b"\r\n\r\n"
            yield parsed(head + (b"" if b" 200 " in head else await drain(stream))), stream

    async def handshake(self, stream, name, trusting=None):
        authorities = trusting or [self.setup.authority, self.server.authority]
        context = ssl.create_default_context(
            cadata="".join(authority.certificate.decode() for authority in authorities)
        )
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.check_hostname = bool(name)
        return await TLSStream.wrap(
            stream, server_side=False, hostname=name, ssl_context=context, standard_compatible=False
        )

    async def https_raw(self, authority, raw, trusting=None):
        async with self.tunnel(authority) as (answer, stream):
            if answer.status != 200:
                return answer.raw
            name = authority.rpartition(":")[0].lower().removesuffix(".")
            tls = await self.handshake(stream, name, trusting)
            await tls.send(raw)
            return await drain(tls)

    async def https(self, authority, path="/", method="GET", trusting=None, **options):
        raw = request(path, method, **{"host": authority, **options})
        return parsed(await self.https_raw(authority, raw, trusting), method)


@asynccontextmanager
async def running(store, server, network, ask=None):
    rig = Rig(store, server, network, ask)

    async def serve(stream):
        async with stream:
            await rig.proxy.serve(stream)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        rig.port = listener.extra(anyio.abc.SocketAttribute.local_port)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, serve)
            try:
                yield rig
            finally:
                await rig.proxy.aclose()
                rig.run.finish(Status.DONE)
                tasks.cancel_scope.cancel()
