"""A server inside, seen from the host."""

import socket
import subprocess
import sys
import urllib.request

import aiohttp
import pytest

from orchestrator import ConfigError, Sandbox, SandboxConfig, SandboxError

pytestmark = pytest.mark.engine

# A page, and a WebSocket that sends back each short text in capitals.
SERVER = r"""
import base64, hashlib, http.server, os, socket, sys

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["sec-websocket-key"]:
            proof = hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
            self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
            self.wfile.write(b"Sec-WebSocket-Accept: " + base64.b64encode(proof) + b"\r\n\r\n")
            while (head := self.rfile.read(6))[:1] == b"\x81":
                masked = self.rfile.read(head[1] & 127)
                text = bytes(b ^ head[2 + n % 4] for n, b in enumerate(masked))
                self.wfile.write(bytes([0x81, len(text)]) + text.upper())
            self.close_connection = True
        else:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npage")

server = http.server.ThreadingHTTPServer(("127.0.0.1", 3000), Handler)
if not os.fork():
    server.serve_forever()
"""


def listening(port):
    """The host's addresses that listen on it, as the kernel writes them."""
    found = []
    for family in ("tcp", "tcp6"):
        with open(f"/proc/net/{family}") as table:
            rows = [row.split() for row in table]
        found += [at for _, at, _, state, *_ in rows if state == "0A" and at[-4:] == f"{port:04X}"]
    return [at.partition(":")[0] for at in found]


async def test_a_page_and_a_websocket_for_the_block_alone(runtime):
    async with Sandbox(SandboxConfig(runtime=runtime)) as box, aiohttp.ClientSession() as browser:
        await box.exec(["python3", "-c", SERVER])
        async with box.publish(3000) as port:
            assert listening(port) == ["0100007F"]
            async with browser.get(f"http://127.0.0.1:{port}/") as page:
                assert await page.text() == "page"
            live = await browser.ws_connect(f"ws://127.0.0.1:{port}/")
            for word in ("hot", "reload"):
                await live.send_str(word)
                assert await live.receive_str() == word.upper()
        assert listening(port) == []
        assert (await live.receive()).type is not aiohttp.WSMsgType.TEXT
        async with box.publish(3000, host_port=port) as again:
            assert (again, listening(port)) == (port, ["0100007F"])


async def test_the_end_of_the_run_closes_a_port_whose_block_is_still_open():
    async with Sandbox() as box:
        block = box.publish(3000)
        port = await block.__aenter__()
    assert listening(port) == []
    await block.__aexit__(None, None, None)
    with pytest.raises(SandboxError, match="has ended"):
        await box.publish(3000).__aenter__()


async def test_a_port_that_cannot_be_published_leaves_the_run_standing():
    async with Sandbox() as box:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            for ports, said in [
                ({"port": 3000, "host_port": taken.getsockname()[1]}, "Cannot publish on port"),
                ({"port": 17701}, "the sandbox itself uses"),
                ({"port": 70000}, "write PORT"),
            ]:
                with pytest.raises(ConfigError, match=said):
                    await box.publish(**ports).__aenter__()
        assert (await box.exec(["true"])).exit_code == 0


def test_the_flag_moves_a_port_that_the_settings_name(tmp_path):
    (tmp_path / "c.toml").write_text('[network]\npublish = ["1:3000"]\n')
    inside = ["sh", "-c", 'python3 -c "$0"; echo up; read _', SERVER]
    flags = ["--config", tmp_path / "c.toml", "--publish", "0:3000"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-m", "orchestrator", "exec", *flags, *inside]
    with subprocess.Popen(command, text=True, **pipes) as process:
        url = process.stderr.readline().removeprefix("Port 3000 of the sandbox is at ").strip(".\n")
        assert process.stdout.readline() == "up\n"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert (direct.open(url).read(), listening(1)) == (b"page", [])
        process.communicate("\n")
    assert listening(int(url.rpartition(":")[2])) == []
