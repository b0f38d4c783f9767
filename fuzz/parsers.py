"""Targets for the parsers that need no state. Each raises only if it has found a fault.

Besides "it does not crash", each checks what was accepted against a second, independent reading.
"""

import contextlib
import io
import json
import posixpath
import socket
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from orchestrator.config.gateway import GatewaySettings
from orchestrator.config.hosts import address_of, canonical_host
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.listing import SLACK, AnswerChecks
from orchestrator.guard.model.screen import screen
from orchestrator.guard.network import hello, paths, request
from orchestrator.guard.strict_json import parse_object
from orchestrator.guard.verdict import Denied
from orchestrator.wire import frames as framing
from orchestrator.workspace.outbound.scanner import Asked, Scanner

_GATEWAY, _WORKSPACE = GatewaySettings(), WorkspaceSettings(max_files=10, max_size=1000)


def frames(data):
    def decode(size):
        decoder = framing.Decoder(64)
        pieces = (data[start : start + size] for start in range(0, len(data), size))
        with contextlib.suppress(framing.FrameError):
            return [frame for piece in pieces for frame in decoder.feed(piece)]

    whole = decode(len(data) + 1)
    assert whole == decode(1) == decode(7)
    assert data.startswith(b"".join(framing.encode(*frame) for frame in whole or ()))


def strict_json(data):
    try:
        value = parse_object(data)
    except ValueError:
        return
    assert value == json.loads(data) == parse_object(json.dumps(value, allow_nan=False).encode())


def gateway(data):
    try:
        screened = screen(data, _GATEWAY)
    except Denied as denied:
        assert denied.verdict.reason.isprintable()
        return
    body = json.loads(screened.data)
    assert screened.left_out or screened.data == data
    assert not screen(screened.data, _GATEWAY).left_out
    assert screened.input_tokens > 0
    assert not screened.features
    assert not any(map(body.get, ("mcp_servers", "container")))
    assert all(tool.get("type") in (None, "custom") for tool in body.get("tools") or ())
    for holder in [{"content": body.get("system")}, *(body.get("messages") or ())]:
        assert set(_source_types(holder)) <= {None, "base64", "content", "text"}


def _source_types(holder):
    """Of the blocks that the Messages API would find in this message, block or source."""
    content = holder.get("content")
    for block in content if isinstance(content, list) else ():
        yield from _source_types(block)
        if isinstance(source := block.get("source"), dict):
            yield source.get("type")
            yield from _source_types(source)


def proxy_url(data):
    url = data.decode("latin-1")
    if not all("!" <= character <= "~" for character in url):
        return  # the HTTP parser has refused it already
    try:
        origin, resource = request.read_url(url, None)
    except Denied:
        return
    host, theirs = origin.target.host, urlsplit(url)
    assert canonical_host(host) == host
    assert origin.target.port == (theirs.port or (443 if origin.tls else 80))
    assert resource.startswith("/")
    if address_of(host) is None:
        assert host == theirs.hostname.removesuffix(".")
        with contextlib.suppress(OSError):
            raise AssertionError(f"C reads the name {host} as {socket.inet_aton(host)}")


def proxy_path(data):
    resource = data.decode("latin-1")
    if paths.matches("/acme/*", resource):
        path = resource.partition("?")[0]
        for reading in (path, unquote(path), unquote(unquote(path))):
            segments = [part.partition(";")[0] for part in reading.replace("\\", "/").split("/")]
            assert segments[:2] == ["", "acme"]
            assert not {".", ".."} & set(segments)


def tls_hello(data):
    with contextlib.suppress(hello.Incomplete, ValueError):
        name = hello.server_name(data)
        assert name == hello.server_name(data + b"\x16\x03\x03\x00\x01\x00")


def workspace(data):
    """A listing of the top folder, then the content of each file in it."""
    replies = io.BytesIO(data)

    def take(size):
        assert size <= 2**16
        if len(taken := replies.read(size)) < size:
            raise EOFError
        return taken

    talk = SimpleNamespace(take=take, say=len, allow=float, reserve=int)
    scanner = Scanner(talk, AnswerChecks(_WORKSPACE))
    shelf = SimpleNamespace(put_pack=lambda *_: "")
    with contextlib.suppress(Denied, EOFError):
        if listing := scanner.list({"": Asked({}, only=False)})[""]:
            names = [*listing.folders, *listing.files]
            assert len(set(names)) == len(names)
            for name in [*names, *listing.gone]:
                assert posixpath.split(posixpath.normpath(f"/top/{name}")) == ("/top", name)
            found, _ = scanner.fetch(dict.fromkeys(listing.files), shelf)
            total = sum(entry.size for entry, _ in found.values())
            assert total <= SLACK * _WORKSPACE.max_size
