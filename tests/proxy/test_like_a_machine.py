"""Inside a real sandbox its own servers answer, and a tool that is refused says why."""

import re
import subprocess
import sys

import pytest

from orchestrator import Sandbox, SandboxConfig
from tests.support.agents import ask, bash

pytestmark = pytest.mark.engine

HOST = "pkg.example.com"
# Starts a server, and prints what each client gets from it at each of the hosts in its arguments.
OWN_SERVER = """
import http.server, subprocess, sys, threading, urllib.request
from pip._vendor import requests

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body + b" " + self.headers["host"].encode())

server = http.server.ThreadingHTTPServer(("", 8000), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in sys.argv[1:]:
    url, named = f"http://{host}:8000/", {"Host": "app.test"}
    curl = ["curl", "-sS", "-d", "hi", "-H", "Host: app.test", url]
    print(urllib.request.urlopen(urllib.request.Request(url, b"hi", named)).read().decode())
    print(requests.post(url, "hi", headers=named).text)
    print(subprocess.check_output(curl, text=True))
    tunnelled = [*curl, "--proxy", "127.0.0.1:17702", "--noproxy", "", "--proxytunnel"]
    print(subprocess.check_output(tunnelled, text=True))
"""
OWN_HOSTS = ["localhost", "127.0.0.1", "127.0.0.2", "0.0.0.0", "sandbox"]


@pytest.mark.parametrize(
    "network",
    [{}, {"mode": "proxy"}, {"mode": "proxy", "allow": ["localhost:9", "127.0.0.1:9"]}],
    ids=["off", "on", "with a port of the host's"],
)
async def test_its_own_server_answers_by_every_name(runtime, network):
    events = []
    config = SandboxConfig(runtime=runtime, network=network)
    async with Sandbox(config, on_event=events.append) as box:
        done = await box.exec(["python3", "-c", OWN_SERVER, *OWN_HOSTS])
    assert done.stdout.splitlines() == ["hi app.test"] * 4 * len(OWN_HOSTS), done.stderr
    assert "network.request" not in [event["kind"] for event in events]


async def test_its_own_loopback_is_not_the_hosts(server):
    address = f"127.0.0.1:{server.server_port}"
    for allow, status in [([], "403"), ([address], "200")]:
        assert not server.seen
        async with Sandbox(SandboxConfig(network={"mode": "proxy", "allow": allow})) as box:
            curl = ["curl", "--noproxy", "", "-o", "/dev/null", "-w", "%{http_code}", address]
            assert (await box.exec(curl)).stdout == status


async def test_each_tool_says_why_it_was_refused(no_dns, caplog):
    pip = "pip install --target /tmp/t greeting --retries 1"
    lines = [
        f"curl -fsSL https://{HOST}/",
        f"curl -sk https://{HOST}/",
        f"curl -sS http://{HOST}/ --fail-with-body",
        f"git clone https://{HOST}/app",
        f"git clone http://{HOST}/app",
        f"{pip} -i https://{HOST}/simple",
        f"{pip} -i http://{HOST}/simple --trusted-host {HOST}",
    ]
    async with Sandbox(SandboxConfig(network={"mode": "proxy"})) as box:
        for line in lines:
            done = await box.exec(["sh", "-c", f"exec 2>&1; {line}"])
            assert done.exit_code, line
            assert "network.allow" in done.stdout, line
            assert done.stdout.count("--allow-host") == 1, line
            assert f"To allow it: --allow-host {HOST}" in caplog.messages[0]
        await box.exec(["curl", "--noproxy", "", "127.0.0.1:9", "localhost:9"])  # its own, closed
    assert len(caplog.messages) == 5  # one for each port, and the reminder
    assert caplog.messages[-1].endswith(f"To allow their hosts: --allow-host {HOST}")


async def test_with_the_network_off_pip_says_why_and_does_not_go_on(no_dns, caplog, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:9")  # the host's own plays no part
    async with Sandbox(SandboxConfig(network={"mode": "none", "allow": [HOST]})) as box:
        for index in (f"https://{HOST}/simple", f"http://{HOST}/simple --trusted-host {HOST}"):
            done = await box.exec(f"pip install --target /tmp/t greeting -i {index}".split())
            assert "network is off" in done.stderr
            assert done.stderr.count(f"--allow-host {HOST}") == 1
            assert f"To allow it: --allow-host {HOST}" in caplog.messages[0]


async def test_with_the_network_off_the_host_explains_any_other_tool(runtime, script, caplog):
    script(bash("git clone https://git.example.com/app"), "Done")
    async with Sandbox(SandboxConfig(runtime=runtime)) as box:
        await ask(box)
        for _ in range(2):
            assert (await box.exec(["curl", f"https://{HOST}/"])).exit_code == 6
        await box.exec(["python3", "-c", f"import socket; socket.gethostbyname('{HOST}')"])
    flags = [message.rpartition("--allow-host ")[2] for message in caplog.messages]
    assert flags == ["git.example.com", HOST, "HOST"]


def test_so_does_the_command(cli):
    done = cli("exec", "--", "curl", "-sS", f"https://{HOST}/")
    assert (done.returncode, f"--allow-host {HOST}" in done.stderr) == (6, True)


async def test_with_the_network_off_a_test_suite_finds_no_proxy_or_ca_of_ours():
    async with Sandbox() as box:
        variables = (await box.exec(["env"])).stdout
    assert re.findall(r"(?im)^\w*(?:proxy|ssl|cert)\w*", variables) == ["PIP_PROXY"]


def test_a_start_with_the_network_off_does_not_import_the_proxy():
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "exec", "true"]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    assert "orchestrator.egress.offline" in done.stderr
    assert "orchestrator.proxy" not in done.stderr
