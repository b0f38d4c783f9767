"""Whatever the provider does wrong is said as it happens, and the final error names it."""

import asyncio
import json
import socket

import anyio
import pytest
from claude_agent_sdk import AssistantMessage

from orchestrator import Sandbox, SandboxConfig
from orchestrator.errors import LimitError
from orchestrator.gateway import trouble
from orchestrator.layout import GATEWAY_PORT
from orchestrator.records.runs import RunStore
from orchestrator.testing import Failure
from tests.gateway.rig import EVENTS, KEY, Rig, closing, event, listening, opening, request, until
from tests.support.agents import ask, bypassing

JSON = [(b"content-type", b"application/json")]
OVERLOADED = {"type": "overloaded_error", "message": "Overloaded"}
BINARY_SAID = f"API Error: 500. Check your inference gateway (127.0.0.1:{GATEWAY_PORT})."


def error_body(message="Boom"):
    return json.dumps(
        {"type": "error", "error": {"type": "api_error", "message": message}}
    ).encode()


def answers(status, body=b"", headers=JSON):
    return lambda exchange: exchange.respond(status, headers, body or error_body())


async def cuts(exchange):
    await exchange.start(200, EVENTS)
    await exchange.send(opening())


async def hangs(exchange):
    await asyncio.Event().wait()


async def hangs_in_mid_stream(exchange):
    await cuts(exchange)
    await hangs(exchange)


async def post(rig):
    """As a client that does not mind a reply being cut."""
    await asyncio.gather(rig.post(), return_exceptions=True)


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == trouble.log.name]


FAULTS = {
    "answered 500 (api_error: Boom)": answers(500),
    "answered 529 (api_error: Boom)": answers(529),
    "answered 429 (api_error: Boom)": answers(429),
    "answered 401 (api_error: Boom)": answers(401),
    "answered 503.": answers(503, b"<html>Down</html>", []),
    "answered 200, but not with a whole message": answers(200, opening(), EVENTS),
    "answered 203, but not with a whole message": answers(203, b"<html>Sign in</html>", []),
    "sent an error in its reply (overloaded_error: Overloaded)": answers(
        200, opening() + event("error", error=OVERLOADED), EVENTS
    ),
    "broke off its reply (peer closed": cuts,
    "broke off its reply (Server disconnected": lambda _: asyncio.sleep(0),
}


@pytest.mark.parametrize("what", FAULTS)
async def test_each_failure_is_said_until_the_provider_recovers(provider, caplog, what):
    provider.answer, said = FAULTS[what], f"the provider at {provider.url} {what}"
    async with Rig() as rig:
        for number in (1, 2, 3):
            await post(rig)
            assert f"Run {rig.run.id}: Attempt {number} failed: {said}" in warnings(caplog)[-1]
        final = rig.gateway.trouble.reword(BINARY_SAID)
        assert final.startswith(f"API Error: {said}")
        assert "3 attempts" in final

        del provider.answer
        await post(rig)
        assert rig.gateway.trouble.reword(BINARY_SAID).endswith(f"gateway ({provider.url}).")
    assert len(warnings(caplog)) == 3
    assert [bool(reply["failure"]) for reply in rig.recorded("model.reply")] == [True] * 3 + [False]


async def test_a_name_that_is_not_found(provider, caplog, monkeypatch):
    def resolve(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setenv("no_proxy", "*")
    async with Rig(gateway={"base_url": "http://models.example.com/secret-path"}) as rig:
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        await post(rig)
    assert "at http://models.example.com was not reached: the name was not found" in caplog.text
    assert "secret-path" not in caplog.text + rig.gateway.trouble.reword("")


async def test_a_refused_connection_and_a_failed_handshake(provider, caplog):
    async def not_tls(stream):
        await stream.receive()
        await stream.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await anyio.sleep_forever()

    async with listening(not_tls) as port:
        settings = {"base_url": f"https://127.0.0.1:{port}"}
        async with Rig(gateway=settings) as rig:
            await post(rig)
    async with Rig(gateway=settings) as rig:
        await post(rig)
    handshake, refused = warnings(caplog)
    assert f"{port} was not reached: TLS failed" in handshake
    assert f"{port} was not reached: the connection was refused. Check that address" in refused


@pytest.mark.parametrize("hang", [hangs, hangs_in_mid_stream])
async def test_a_hang_is_said_while_it_lasts(provider, caplog, monkeypatch, hang):
    monkeypatch.setattr(trouble, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(trouble, "REPEAT_SECONDS", 0.05)
    provider.answer, said = hang, f"the provider at {provider.url} sent nothing for"
    async with Rig() as rig:
        asking = asyncio.create_task(rig.post())
        await until(lambda: provider.seen)
        caplog.clear()
        await until(lambda: caplog.text.count(f"Still waiting: {said}") > 2)
        asking.cancel()
        await until(lambda: f"Attempt 1 failed: {said}" in caplog.text)
        await asyncio.sleep(0.2)
    assert "Attempt 1 failed" in warnings(caplog)[-1]  # nobody is waiting any more


async def test_the_providers_words_hold_no_secret_and_no_escape_code(provider, caplog):
    body = error_body(f"\x1b[2J\nbad key {KEY} " + "x" * 9999).replace(b"sk-", b"\\u0073k-")
    provider.answer = answers(500, body)
    async with Rig() as rig:
        assert (await rig.post()).content == body
    for text in (*warnings(caplog), rig.gateway.trouble.reword("")):
        assert "\\x1b[2J\\nbad key ****" in text
        assert len(text) < 400


@pytest.mark.parametrize(
    "answer",
    [
        answers(400),
        answers(200, json.dumps({"content": []}).encode()),
        answers(200, event("message_start") + event("message_stop"), EVENTS),
        answers(200, opening() + closing(), EVENTS),
    ],
    ids=["a bad request", "no usage", "a stream with no usage", "a whole stream"],
)
async def test_what_is_not_the_providers_fault_is_not_blamed_on_it(provider, caplog, answer):
    async with Rig() as rig:
        provider.answer = answers(500)
        await post(rig)
        provider.answer = answer
        await post(rig)
        await rig.post(path="/v1/messages/count_tokens")
        assert rig.gateway.trouble.reword("Prompt is too long") == "Prompt is too long"
    assert len(warnings(caplog)) == 1


async def test_the_gateways_own_refusal_is_not_blamed_on_the_provider(provider):
    provider.answer = answers(500)
    async with Rig() as rig:
        await post(rig)
        await rig.post(request(max_tokens=-1))
        assert rig.gateway.trouble.reword("Refused") == "Refused"


async def test_a_container_cannot_flood_the_log(provider, caplog, monkeypatch):
    monkeypatch.setattr(trouble, "LINES_AT_ONCE", 3)
    monkeypatch.setattr(trouble, "QUIET_SECONDS", 3600)
    provider.answer = answers(500)
    async with Rig() as rig:
        for _ in range(6):
            await post(rig)
    assert len(warnings(caplog)) == 3


@pytest.mark.engine
@pytest.mark.parametrize(
    ("answer", "what"),
    [(answers(500), "answered 500"), (cuts, "broke off its reply"), (hangs, "sent nothing for")],
)
async def test_a_program_hears_of_the_real_provider(provider, answer, what):
    provider.answer = answer
    impatient = bypassing(env={"CLAUDE_CODE_MAX_RETRIES": "1", "API_TIMEOUT_MS": "1000"})
    async with Sandbox() as box, box.client(impatient) as client:
        await client.query("Go")
        *earlier, result = [message async for message in client.receive_response()]
    (report,) = (message for message in earlier if isinstance(message, AssistantMessage))
    record = RunStore(SandboxConfig().records).find(box.run_id)
    assert result.is_error
    for text in (result.result, report.content[0].text, record.result):
        assert text.startswith(f"API Error: the provider at {provider.url} {what}")
        assert str(GATEWAY_PORT) not in text


@pytest.mark.engine
async def test_a_run_that_times_out_says_that_the_provider_hung(provider, monkeypatch):
    monkeypatch.setattr(trouble, "QUIET_SECONDS", 0.05)
    provider.answer = hangs
    async with Sandbox(SandboxConfig(limits={"timeout": 10})) as box:
        with pytest.raises(LimitError, match=f"the provider at {provider.url} sent nothing"):
            await ask(box)


@pytest.mark.engine
def test_the_command_shows_each_retry_and_names_the_provider(script, cli, tmp_path):
    last = Failure(500, message="For good", times=99, headers={"x-should-retry": "false"})
    model = script(Failure(529, "overloaded_error", "Busy"), last)
    done = cli("run", "Go", "--json", cwd=tmp_path)
    assert f"Attempt 1 failed: the provider at {model.url} answered 529 (overl" in done.stderr
    assert "retry 1 of " in done.stderr
    outcome = json.loads(done.stdout)
    record = RunStore(SandboxConfig().records).find(outcome["run_id"])
    for text in (outcome["error"], record.error, done.stderr.splitlines()[-1]):
        assert f"the provider at {model.url} answered 500 (api_error: For good)" in text
    assert f":{GATEWAY_PORT}" not in done.stdout + done.stderr
