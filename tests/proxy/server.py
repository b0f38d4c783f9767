"""A server on loopback that speaks HTTP and HTTPS on one port, and remembers its requests."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from orchestrator.proxy.authority import Authority


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes
    tls: bool


def reply(body=b"hello", status=200, headers=()):
    lines = [f"HTTP/1.1 {status} Test", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in dict(headers).items()]
    return ["\r\n".join([*lines, "", ""]).encode() + body]


def chunked(pieces, trailers=b""):
    yield b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    for piece in pieces:
        yield b"%x\r\n%s\r\n" % (len(piece), piece)
    yield b"0\r\n%s\r\n" % trailers


class Server(ThreadingHTTPServer):
    """`answer` turns a Seen into the pieces of a raw reply. A piece of None hangs up."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.seen = []
        self.server_names = []
        self.authority = Authority()
        self.certified_as = None  # by default, whatever the client asks for
        self.context = self.authority.server_context("127.0.0.1")
        self.context.sni_callback = self._choose_certificate

    def _choose_certificate(self, connection, name, _):
        self.server_names.append(name)
        if name := self.certified_as or name:
            connection.context = self.authority.server_context(name)

    def finish_request(self, request, address):
        with suppress(OSError):
            if request.recv(1, socket.MSG_PEEK) == b"\x16":
                request = self.context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def _answer(self):
        tls = hasattr(self.request, "cipher")
        seen = Seen(self.command, self.requestline.split()[1], self.headers, self._body(), tls)
        self.server.seen.append(seen)
        for piece in self.server.answer(seen):
            if piece is None:
                self.close_connection = True
                return
            self.wfile.write(piece)

    def _body(self):
        if not self.headers["transfer-encoding"]:
            return self.rfile.read(int(self.headers["content-length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body


@contextmanager
def serving(answer=lambda seen: reply()):
    with Server(answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
