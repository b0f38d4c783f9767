"""Headers that the host adds: they reach the provider, and never the sandbox or the records."""

import pytest

from orchestrator import Sandbox, SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.testing import Failure
from tests.gateway.rig import EVENTS, KEY, Rig, event, request
from tests.support.agents import ask, bash, bypassing

VARIABLE, WORKSPACE = "ANTHROPIC_CUSTOM_HEADERS", "anthropic-workspace-id"
SECRET = "canary-51d0c2aa97be"


async def test_the_host_chooses_the_workspace_on_every_kind_of_request(provider):
    provider.count = 3000
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    settings = {"headers": {"Anthropic-Workspace-Id": " wrkspc_01 ", "x-app": "ours"}}
    theirs = {WORKSPACE: "wrkspc_theirs", "x-app": "theirs"}
    async with Rig(gateway=settings, budget={"run_usd": 1}) as rig:
        await rig.post(request([pdf]), headers=theirs)  # which the gateway has counted first
        await rig.post(path="/v1/messages/count_tokens", headers=theirs)
    sent = [(s.headers[WORKSPACE], s.headers["x-app"]) for s in provider.seen + provider.counted]
    assert sent == [("wrkspc_01", "ours")] * 3


async def test_settings_win_over_the_program_which_wins_over_the_host(provider, monkeypatch):
    monkeypatch.setenv(VARIABLE, "X-A: host\r\n\r\n  X-B:host:8080 \nanthropic-beta: hosts\n")
    async with Rig(gateway={"headers": {"x-a": "settings"}}) as rig:
        await rig.post(headers={"anthropic-beta": "a,b"})
        await rig.gateway.check({VARIABLE: "X-A: program\nX-C: program"})
        await rig.post(headers={"anthropic-beta": "a,b"})
    names = ("x-a", "x-b", "x-c", "anthropic-beta")
    assert [[seen.headers.get(name) for name in names] for seen in provider.seen] == [
        ["settings", "host:8080", None, "a,b,hosts"],
        ["settings", None, "program", "a,b"],
    ]


async def test_a_header_replaces_a_key_from_a_variable_but_not_a_setting(provider, monkeypatch):
    monkeypatch.setenv(VARIABLE, f"X-Api-Key: {SECRET}")
    for settings in ({}, {"credential": {"env": "ANTHROPIC_API_KEY"}}):
        async with Rig(gateway=settings) as rig:
            await rig.post()
    assert [seen.headers["x-api-key"] for seen in provider.seen] == [SECRET, KEY]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (SECRET, "Name: value"),
        (f"Bearer {SECRET}: x", "one word"),
        (f'"X-Key": "{SECRET}"', "quotes"),
        (f"X-Key: {SECRET}\\nX-Team: a", "line break"),
        (f"X-Key: {SECRET}\rX-Team: a", "one line of ASCII"),
        (f"X-Key: \u201c{SECRET}\u201d", "one line of ASCII"),
        ("Content-Length: 5", "sets content-length itself"),
        ("Host: example.com", "sets host itself"),
    ],
)
async def test_a_bad_line_is_named_but_not_repeated(provider, line, cause):
    async with Rig() as rig:
        with pytest.raises(ConfigError, match=f"{VARIABLE}, line 2: .*{cause}") as raised:
            await rig.gateway.check({VARIABLE: f"X-Good: 1\n{line}"})
        assert (await rig.post()).status_code == 200  # the run's other agents go on
    assert SECRET not in str(raised.value)


def test_a_setting_cannot_smuggle_a_second_header():
    with pytest.raises(ConfigError, match=r"gateway\.headers.*one line"):
        SandboxConfig.load(gateway={"headers": {"x-a": "1\r\nx-b: 2"}})


@pytest.mark.parametrize(
    ("line", "status"),
    [(f"X-Route: {SECRET}", 403), (f"Proxy-Authorization: Bearer {SECRET}", 200)],
)
async def test_an_echoed_value_stays_on_the_host(provider, monkeypatch, line, status):
    monkeypatch.setenv(VARIABLE, line)
    echo = [(b"request-id", SECRET.encode())]
    provider.answer = lambda exchange: exchange.respond(status, echo, f"<{SECRET}>".encode())
    async with Rig() as rig:
        reply = await rig.post()
    assert reply.text == f"<{'*' * len(SECRET)}>"
    assert SECRET not in str(reply.headers.raw) + str(rig.events)


async def test_a_plain_value_is_not_masked_out_of_what_the_model_writes(provider, monkeypatch):
    monkeypatch.setenv(VARIABLE, "X-Project: billing-service")
    written = event("content_block_delta", delta={"text": "cd billing-service"})
    provider.answer = lambda exchange: exchange.respond(200, EVENTS, written)
    async with Rig() as rig:
        assert (await rig.post()).content == written


@pytest.mark.engine
@pytest.mark.parametrize("given_in", ["options", "environment"])
async def test_the_real_binary_works_with_a_key_for_several_workspaces(
    script, monkeypatch, state_folder, given_in
):
    def needing_a_workspace(step):
        refusal = Failure(400, "invalid_request_error", f"{WORKSPACE} is required")
        return lambda seen: step if seen.headers.get(WORKSPACE) == "wrkspc_01" else refusal

    steps = [bash("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | grep -a canar[y]; true")]
    model = script(*map(needing_a_workspace, [*steps, "Done"]))
    variables = {VARIABLE: f"{WORKSPACE}: wrkspc_01\nX-Company-Token: {SECRET}"}
    if given_in == "environment":
        monkeypatch.setenv(VARIABLE, variables.pop(VARIABLE))
    async with Sandbox(SandboxConfig()) as box:
        assert (await ask(box, options=bypassing(env=variables))).result == "Done"
    assert [seen.headers["x-company-token"] for seen in model.requests] == [SECRET] * 2
    (inside,) = model.requests[-1].tool_results
    assert "ANTHROPIC_BASE_URL=" in inside
    assert SECRET not in inside
    stored = [path.read_bytes() for path in state_folder.rglob("*") if path.is_file()]
    assert stored
    assert not any(SECRET.encode() in data for data in stored)
