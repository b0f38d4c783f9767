"""A host that is not listed can be allowed by whoever attends the run, and only that host."""

import anyio
import pytest
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator import Sandbox, SandboxConfig, query
from orchestrator.proxy import consent
from orchestrator.tasks import task_group
from tests.proxy.rig import drain, request
from tests.support.agents import bash, result_of

URL = "http://docs.example.com/"


def answering(*answers):
    async def ask(host, port):
        ask.asked.append((host, port))
        return answers[len(ask.asked) - 1]

    ask.asked = []
    return ask


async def test_once_is_for_one_connection_and_a_no_outlasts_retries(proxy):
    async with proxy(ask := answering("once", "no")) as rig:
        assert [(await rig.http(URL)).status for _ in range(4)] == [200, 403, 403, 403]
    assert (len(ask.asked), len(rig.server.seen), rig.looked_up) == (2, 1, ["docs.example.com"])
    assert rig.questions == [
        {"host": "docs.example.com", "port": 80, "answer": answer} for answer in ("once", "no")
    ]
    assert rig.events[0]["reason"] == "the user was asked and allowed it once"


async def test_a_no_can_be_thought_better_of(proxy, monkeypatch):
    monkeypatch.setattr(consent, "NO_STANDS_SECONDS", 0)
    async with proxy(answering("no", "run")) as rig:
        assert [(await rig.http(URL)).status for _ in range(3)] == [403, 200, 200]


async def test_for_the_run_is_for_that_name_and_port(proxy):
    async with proxy(ask := answering("run", "no", "no")) as rig:
        for _ in range(2):
            assert (await rig.https("docs.example.com:443")).status == 200
        assert (await rig.http("http://docs.example.com:8080/")).status == 403
        assert (await rig.https("a.docs.example.com:443")).status == 403
    assert [port for _, port in ask.asked] == [443, 8080, 443]


async def test_plain_http_in_a_tunnel_is_not_asked_about_twice(proxy):
    async with proxy(answering("once")) as rig, rig.tunnel("docs.example.com:80") as (_, stream):
        await stream.send(request("/", host="docs.example.com"))
        assert (await drain(stream)).endswith(b"hello")


@pytest.mark.parametrize(("answers", "passed"), [(["once", "no"], 1), (["run"], 3)])
async def test_requests_wait_unresolved_and_once_lets_one_through(proxy, answers, passed):
    asked, answered = anyio.Event(), anyio.Event()

    async def ask(host, port):
        asked.set()
        await answered.wait()
        return answers[len(rig.questions)]

    async with proxy(ask) as rig, task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(rig.http, URL)
        await asked.wait()
        while rig.proxy._consent._asking.statistics().tasks_waiting < 2:
            await anyio.sleep(0.01)
        assert rig.untouched
        answered.set()
    assert (len(rig.questions), len(rig.server.seen)) == (len(answers), passed)


@pytest.mark.parametrize(
    "url",
    [
        "http://169.254.169.254/",
        "http://93.184.215.14/",
        "http://[::1]:8000/",
        "http://localhost:8000/",
        "http://api.anthropic.com/",
        "http://git.example.com/private",
        "http://git.example.com:8080/open",
    ],
)
async def test_nobody_is_asked_for_a_way_round_a_guard(proxy, url):
    rules = [{"host": "git.example.com", "paths": ["/open"]}]
    async with proxy(ask := answering("run"), rules=rules) as rig:
        assert (await rig.http(url)).status == 403
    assert (ask.asked, rig.untouched) == ([], True)


async def test_a_yes_does_not_open_a_private_address(proxy):
    async with proxy(answering("run")) as rig:
        rig.answers = ["10.0.0.5"]
        assert (await rig.http(URL)).status == 403
    assert (rig.looked_up, rig.dialled) == (["docs.example.com"], [])


async def test_any_other_outcome_is_a_no(proxy, monkeypatch, caplog):
    async def ask(host, port):
        if host == "slow.example.com":
            await anyio.sleep_forever()
        return {"true.example.com": True}[host]

    monkeypatch.setattr(consent, "ANSWER_SECONDS", 0.05)
    async with proxy(ask) as rig:
        for name in ("slow", "true", "raises"):
            assert (await rig.http(f"http://{name}.example.com/")).status == 403
    assert [each["answer"] for each in rig.questions] == ["unanswered", "failed", "failed"]
    assert rig.untouched
    assert 'it must return "once", "run" or "no", not True' in caplog.text


async def test_questions_are_bounded(proxy, monkeypatch):
    monkeypatch.setattr(consent, "MAX_QUESTIONS", 2)
    async with proxy(answering(*["once"] * 3)) as rig:
        assert [(await rig.http(URL)).status for _ in range(3)] == [200, 200, 403]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("network", "reached"), [({}, True), ({"mode": "none"}, False), ({"ask": False}, False)]
)
async def test_a_programs_callback(server, no_dns, network, reached):
    asked, fetch = [], f"curl -sS http://docs.example.com:{server.server_port}/"
    config = SandboxConfig(network={"addresses": {"docs.example.com": "127.0.0.1"}, **network})
    async with Sandbox(config, on_blocked=lambda *place: asked.append(place) or "once") as box:
        done = await box.exec(["sh", "-c", fetch])
    assert asked == [("docs.example.com", server.server_port)] * reached
    assert (done.stdout == "hello", len(server.seen)) == (reached, reached)


@pytest.mark.engine
async def test_a_network_that_was_turned_off_stays_off_in_a_resumed_run():
    async with Sandbox(SandboxConfig(network={"mode": "none"})):
        pass
    async with Sandbox(resume="last", on_blocked=lambda *_: "no") as box:
        assert "HTTPS_PROXY" not in (await box.exec(["env"])).stdout


@pytest.mark.engine
async def test_an_async_callback_runs_on_the_programs_loop(server, no_dns, script):
    async def on_blocked(host, port):
        assert anyio.lowlevel.current_token() == ours
        return "run"

    ours = anyio.lowlevel.current_token()
    model = script(bash(f"curl -sS http://docs.example.com:{server.server_port}/"), "Done")
    config = SandboxConfig(network={"addresses": {"docs.example.com": "127.0.0.1"}})
    options = ClaudeAgentOptions(allowed_tools=["Bash"])
    await result_of(query(prompt="Go", options=options, config=config, on_blocked=on_blocked))
    assert model.requests[-1].tool_results == ["hello"]
