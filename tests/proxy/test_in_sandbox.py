"""Real tools and the real agent in a real sandbox, against servers on the host's loopback."""

import base64
import secrets

import pytest
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator import Sandbox, SandboxConfig
from orchestrator.testing import ToolUse
from tests.proxy import sites
from tests.proxy.server import reply, serving

pytestmark = pytest.mark.engine

TOKEN = f"made-up-{secrets.token_hex(12)}"
BASIC = base64.b64encode(f"robot:{TOKEN}".encode()).decode()
NAMES = [f"{name}.example.com" for name in ("pkg", "git", "api", "docs", "mcp")]
# Everything that a process inside can write to or inherit.
DUMP = "tar -cf - /tmp /home /workspace /dev/shm; cat /proc/*/environ /proc/*/cmdline"


@pytest.fixture(autouse=True)
def token(no_dns, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", TOKEN)


def sandbox(runtime, events=None, **network):
    network = {"mode": "proxy", "addresses": dict.fromkeys(NAMES, "127.0.0.1"), **network}
    config = SandboxConfig(runtime=runtime, network=network)
    return Sandbox(config, on_event=None if events is None else events.append)


async def shell(box, line):
    done = await box.exec(["sh", "-c", f"exec 2>&1; {line}"])
    return done.exit_code, done.stdout


async def converse(box, **options):
    async with box.client(ClaudeAgentOptions(**options)) as client:
        await client.query("Go")
        return [message async for message in client.receive_response()][-1]


async def test_pip_and_curl(runtime, server):
    server.answer, port = sites.package_index, server.server_port
    install = "pip install --retries 0 --disable-pip-version-check greeting -i https://{}/simple"
    async with sandbox(runtime, allow=[f"pkg.example.com:{port}"]) as box:
        code, output = await shell(box, f"curl -sSv https://docs.example.com:{port}/")
        assert code != 0
        assert f"docs.example.com:{port} is not in network.allow" in output
        assert not server.seen

        code, output = await shell(box, install.format(f"pkg.example.com:{port}"))
        assert code == 0, output
        assert await shell(box, "python3 -m greeting") == (0, "installed\n")
        for scheme in ("http", "https"):
            url = f"{scheme}://pkg.example.com:{port}/simple/greeting/"
            assert sites.WHEEL in (await shell(box, f"curl -sSf {url}"))[1]


async def test_git_clones_with_a_token_that_it_never_sees_and_cannot_push(
    runtime, server, tmp_path
):
    for name in ("app", "scratch"):
        sites.git(tmp_path, "init", "-q", "-b", "main", f"acme/{name}")
        sites.git(tmp_path / "acme" / name, "commit", "-q", "--allow-empty", "-m", "first")
    git_server = sites.git_server(tmp_path, f"Basic {BASIC}")
    server.answer = lambda seen: (
        reply(f"{seen.headers}{TOKEN}".encode()) if "echo" in seen.target else git_server(seen)
    )
    host = f"git.example.com:{server.server_port}"
    rule = {"host": host, "credential": {"env": "TEST_TOKEN", "username": "robot"}}
    rules = [
        {**rule, "methods": ["GET"], "paths": ["/acme/*"]},
        {**rule, "methods": ["POST"], "paths": ["/acme/app/git-upload-pack", "/acme/scratch/*"]},
    ]
    events = []
    async with sandbox(runtime, events, rules=rules) as box:
        code, output = await shell(box, f"git clone https://{host}/acme/app")
        assert code == 0, output
        push = "git -C app push https://{}/acme/{} +HEAD:refs/heads/pushed"
        assert (await shell(box, push.format(host, "app")))[0] != 0
        assert (await shell(box, push.format(host, "scratch")))[0] == 0
        await shell(box, f"curl -sS --compressed -r 0-9 -o echo https://{host}/acme/echo")
        _, everything = await shell(box, DUMP)

    assert "pushed" not in sites.git(tmp_path / "acme/app", "branch")
    assert "pushed" in sites.git(tmp_path / "acme/scratch", "branch")
    denied = [event["data"]["path"] for event in events if event["data"].get("decision") == "deny"]
    assert denied == ["/acme/app/git-receive-pack"]
    assert "authorization: ******" in everything  # so the dump does hold the echo
    for secret in (TOKEN, BASIC, "PRIVATE KEY"):
        assert secret not in everything + str(events)


async def test_the_agent_fetches_pages_and_calls_mcp_servers(runtime, server, script):
    port = server.server_port
    page = reply(b"<h1>Lighthouse manual</h1>", headers={"Content-Type": "text/html"})
    server.answer = lambda seen: sites.mcp_server(seen) if seen.target == "/mcp" else page
    fetches = [
        ToolUse("WebFetch", {"url": f"https://{name}.example.com:{port}/{name}", "prompt": "Say"})
        for name in ("docs", "api", "pkg")
    ]
    model = script(
        *fetches,
        ToolUse("mcp__remote__whoami"),
        ToolUse("mcp__local__whoami"),
        "Done",
        branches={"Lighthouse manual": ["It is about a lighthouse"]},
    )
    rules = [
        {"host": f"api.example.com:{port}", "methods": ["GET"]},
        {"host": f"mcp.example.com:{port}", "credential": {"env": "TEST_TOKEN"}},
    ]
    with serving(sites.mcp_server) as local:
        address = f"127.0.0.1:{local.server_port}"  # and the gateway must stay direct beside it
        async with sandbox(
            runtime, allow=[f"docs.example.com:{port}", address], rules=rules
        ) as box:
            result = await converse(
                box,
                allowed_tools=["WebFetch", "mcp__remote", "mcp__local"],
                mcp_servers={
                    "remote": {"type": "http", "url": f"https://mcp.example.com:{port}/mcp"},
                    "local": {"type": "http", "url": f"http://{address}/mcp"},
                },
            )

    assert result.result == "Done"
    tunnelled, inspected, refused, remote, on_host = model.requests[-1].tool_results
    assert "It is about a lighthouse" in tunnelled
    assert "It is about a lighthouse" in inspected
    assert "blocked" in refused.lower(), refused
    assert "/pkg" not in [seen.target for seen in server.seen]
    assert f"you are <{'*' * len(f'Bearer {TOKEN}')}>" in remote
    assert f"Bearer {TOKEN}" in [seen.headers["authorization"] for seen in server.seen]
    assert "you are <None>" in on_host
