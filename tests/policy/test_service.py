import json
import ssl
from contextlib import aclosing

import anyio
import certifi
import pytest

from orchestrator.config.policy import PolicySettings
from orchestrator.errors import ConfigError
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.verdict import Verdict
from orchestrator.policy.policy import Policy
from orchestrator.policy.service import trust
from orchestrator.principal import Principal
from orchestrator.tasks import background
from tests.cli.in_process import command

ADA = Principal(user="ada", tenant="acme", attributes={"role": "dev"})
CALL = ToolCall("mcp__crm__find", {"name": "x"}, "toolu_1", "s1", "Explore", "default", "crm")
QUESTION = {
    "subject": {"user": "ada", "tenant": "acme", "attributes": {"role": "dev"}},
    "action": "mcp__crm__find",
    "resource": {"name": "x"},
    "context": {
        "session": "s1",
        "toolUseID": "toolu_1",
        "agent": "Explore",
        "mode": "default",
        "mcpServer": "crm",
    },
}
ALLOW = {"decision": "allow"}


@pytest.fixture(autouse=True)
def no_wait_between_attempts(monkeypatch):
    monkeypatch.setattr(anyio, "sleep", lambda seconds: anyio.lowlevel.checkpoint())


async def ask(server, principal=ADA, call=CALL, **settings):
    async with aclosing(
        Policy(PolicySettings(pdp_url=server.url, **settings), principal)
    ) as policy:
        assert policy.may_wait(call)
        return await policy.decide(call)


@pytest.mark.parametrize("decision", ["allow", "ask", "deny"])
async def test_the_service_is_told_the_call_and_decides_it(service, decision):
    server = service({"decision": decision, "reason": "as it must be"})
    assert await ask(server) == Verdict(decision, "as it must be", "service")
    assert [request.body for request in server.seen] == [QUESTION]


@pytest.mark.parametrize(
    ("local", "remote", "expected"),
    [
        ("deny", "allow", ("deny", "rule 1")),
        ("ask", "allow", ("ask", "rule 1")),
        ("ask", "deny", ("deny", "service")),
        ("allow", "deny", ("deny", "service")),
        ("allow", "ask", ("ask", "service")),
    ],
)
async def test_the_stricter_of_rule_and_service_wins(service, local, remote, expected):
    verdict = await ask(service({"decision": remote}), rules=[{"tool": "*", "decision": local}])
    assert (verdict.decision, verdict.by) == expected


@pytest.mark.parametrize(
    "answer",
    [
        *("down", 500, 401, 307, 201, b"", b"<html>", b"true", b'"allow"', b"\xff"),
        b'{"decision": "deny", "decision": "allow"}',
        pytest.param(b'{"decision": "allow"}' + b" " * 70_000, id="oversized"),
        {},
        {"decision": "ALLOW"},
        {"decision": True},
        {"decision": ["allow"]},
        {"decision": "allow", "reason": 7},
        {"result": ALLOW},
    ],
    ids=repr,
)
async def test_any_failure_or_odd_answer_denies(service, answer):
    verdict = await ask(service(answer))
    assert (verdict.decision, verdict.by) == ("deny", "failure")
    assert verdict.reason.startswith("The decision service")
    assert "127.0.0.1" not in verdict.reason


@pytest.mark.parametrize("answer", ["silent", "drip"])
async def test_the_timeout_covers_the_whole_exchange(service, answer):
    verdict = await ask(service(answer), pdp_timeout=0.3)
    assert verdict.decision == "deny"
    assert "policy.pdp_timeout" in verdict.reason


async def test_a_fault_that_lasts_is_tried_three_times_and_named(service):
    server = service(503)
    assert "answered with status 503" in (await ask(server)).reason
    assert len(server.seen) == 3
    assert "could not be reached (ConnectError)" in (await ask(service("down"))).reason


async def test_a_call_that_is_given_up_leaves_the_service_usable(service):
    server = service("drip", ALLOW)
    async with aclosing(Policy(PolicySettings(pdp_url=server.url), ADA)) as policy:
        async with background(lambda: policy.decide(CALL)):
            while not server.seen:
                await anyio.lowlevel.checkpoint()
        assert (await policy.decide(CALL)).allowed


async def test_a_passing_fault_is_retried_and_a_refusal_is_not(service):
    assert (await ask(service(503, 429, ALLOW), pdp_timeout=60)).decision == "allow"
    refusing = service(403, ALLOW)
    assert (await ask(refusing)).decision == "deny"
    assert len(refusing.seen) == 1


@pytest.mark.parametrize(
    ("answer", "decision"),
    [
        ({"result": {"decision": "ask", "reason": "r"}, "decision_id": "d"}, "ask"),
        ({"result": True}, "allow"),
        ({"result": False}, "deny"),
        ({"result": 1}, "deny"),
        ({"result": {}}, "deny"),
        ({}, "deny"),  # an undefined rule
        (ALLOW, "deny"),
    ],
)
async def test_open_policy_agents_envelope(service, answer, decision):
    server = service(answer)
    assert (await ask(server, pdp_format="opa")).decision == decision
    assert server.seen[0].body == {"input": QUESTION}


async def test_the_token_goes_to_the_service_and_never_to_the_agent(service, monkeypatch):
    server = service({"decision": "deny", "reason": "bad token t0ken-value"})
    auth = {"env": "PDP_TOKEN", "header": "X-Key", "template": "Key {}"}
    monkeypatch.delenv("PDP_TOKEN", raising=False)
    with pytest.raises(ConfigError, match="PDP_TOKEN"):
        await ask(server, pdp_auth=auth)
    monkeypatch.setenv("PDP_TOKEN", "t0ken-value\n")
    assert (await ask(server, pdp_auth=auth)).reason == "bad token [redacted]"
    assert server.seen[0].headers["x-key"] == "Key t0ken-value"


async def test_a_proxy_in_the_environment_cannot_answer(service, monkeypatch):
    impostor = service(ALLOW)
    monkeypatch.setenv("http_proxy", impostor.url.removesuffix("/decide"))
    monkeypatch.setenv("no_proxy", "")
    assert (await ask(service({"decision": "deny"}))).decision == "deny"
    assert impostor.seen == []


async def test_the_example_service(example_service):
    auth, push = {"env": "PDP_TOKEN"}, ToolCall("Bash", {"command": "git push"})
    assert (await ask(example_service, pdp_auth=auth)).decision == "allow"
    assert (await ask(example_service, call=push, pdp_auth=auth)).decision == "ask"
    assert (await ask(example_service, Principal(user="eve"), pdp_auth=auth)).decision == "deny"
    assert "401" in (await ask(example_service)).reason


def test_policy_check_names_the_deciding_rule(tmp_path, service):
    config = tmp_path / "config.toml"
    config.write_text(f"""
        [policy]
        pdp_url = "{service({"decision": "allow", "reason": "fine by me"}).url}"
        rules = [
          {{ tool = "Bash", match = {{ command = "git *" }}, decision = "allow" }},
          {{ tool = "*", principal.attributes.role = "intern", decision = "deny", reason = "No." }},
        ]
    """)
    check = ["policy", "check", "--config", config, "Bash"]
    denied = command(*check, "command=git push", "--attribute", "role=intern")
    assert denied.returncode == 1
    first, second, third = denied.stdout.splitlines()
    assert first == "deny (rule 2): No."
    assert second.startswith("  rule 2 decides:")
    assert third.startswith("  rule 1 also matches:")

    allowed = command(*check, "--input", '{"command": "git push"}', "--json")
    assert allowed.returncode == 0
    answer = json.loads(allowed.stdout)
    assert (answer["by"], [match["by"] for match in answer["matched"]]) == ("service", ["rule 1"])

    misused = command(*check, "git push")
    assert (misused.returncode, "NAME=VALUE" in misused.stderr) == (2, True)


@pytest.mark.parametrize("bundle", ["", certifi.where()], ids=["the system's", "a company's"])
def test_its_certificate_is_judged_alike_on_every_python(monkeypatch, bundle):
    monkeypatch.setenv("SSL_CERT_FILE", bundle)
    context = trust.__wrapped__()
    differing = ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    assert context.verify_flags & differing == ssl.VERIFY_X509_PARTIAL_CHAIN
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
