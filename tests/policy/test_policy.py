"""One run's policy: its settings, its principal, its thread and its warnings."""

import asyncio
import threading

import pytest
from pydantic import ValidationError

from orchestrator import ConfigError, Principal
from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import warn
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.rules import Rulebook
from orchestrator.policy.policy import Policy

ADA = Principal(user="ada")
TOOLS = {"mcp__billing__refund": ["order_id"], "mcp__billing__report": []}


@pytest.mark.parametrize(
    ("tool", "match", "meant"),
    [
        ("mcp__billing__refunds", {}, "mcp__billing__refund"),
        ("mcp__biling__refund", {}, "mcp__billing__refund"),
        ("mcp__billing.refund", {}, "mcp__billing__refund"),
        ("mcp__billing__*", {"order": "1"}, "order_id"),
        ("mcp__billing(id:1)", {}, "order_id"),
        ("mcp__Billing", {"orderId": "1"}, None),
        ("mcp__billing__report", {"anything": "1"}, None),
        (["mcp__billing2__drop", "mcp__crm__refund", "mcp__*__drop", "Bash"], {}, None),
    ],
)
def test_a_missed_host_tool_is_reported_with_the_nearest_name(caplog, tool, match, meant):
    warn.cache_clear()
    settings = PolicySettings(rules=[{"tool": tool, "match": match, "decision": "deny"}])
    Policy(settings, ADA).note_tools(TOOLS)
    assert f"Did you mean {meant!r}?" in caplog.text if meant else not caplog.text


async def test_heavy_matching_leaves_the_event_loop(monkeypatch):
    threads, real = [], Rulebook.decide
    monkeypatch.setattr(
        Rulebook, "decide", lambda *args: threads.append(threading.current_thread()) or real(*args)
    )
    rules = [{"tool": "*", "match": {"x": f"*{n}!"}, "decision": "deny"} for n in range(1000)]
    policy = Policy(PolicySettings(rules=rules), ADA)
    calls = [ToolCall("Bash", {"x": padding + "999!"}) for padding in ("", " " * 100_000)]
    assert [*map(policy.may_wait, calls)] == [False, True]
    verdicts = await asyncio.gather(*map(policy.decide, calls))
    assert [verdict.by for verdict in verdicts] == ["rule 10", "rule 10"]
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


async def test_a_call_that_cannot_be_judged_is_denied():
    policy, call = Policy(PolicySettings(), ADA), ToolCall(None, None)
    assert not policy.may_wait(call)
    verdict = await policy.decide(call)
    assert (verdict.decision, verdict.by) == ("deny", "failure")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"rules": [{"tool": "Bash"}]}, "decision"),
        ({"rules": [{"tool": [], "decision": "deny"}]}, "at least 1"),
        ({"rules": [{"tool": "Bash", "matches": {}, "decision": "allow"}]}, "did you mean 'match'"),
        ({"pdp_url": "policy.example.com"}, "not a URL"),
        ({"pdp_url": "https://me:hunter2@policy.example.com"}, "pdp_auth"),
        ({"pdp_format": "opa"}, "until pdp_url is set"),
        ({"redact": {"patterns": ["(?<=hunter2)x"]}}, "pattern 1 is not valid RE2"),
        ({"redact": {"patterns": ["a*"]}}, "matches empty text"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(ValidationError, match=complaint) as refusal:
        PolicySettings(**settings)
    assert "hunter2" not in str(refusal.value)


def test_a_principal_is_the_login_unless_named(monkeypatch):
    monkeypatch.setenv("LOGNAME", "grace")
    assert Principal.local(tenant="acme") == Principal(user="grace", tenant="acme")
    with pytest.raises(ConfigError, match="control character"):
        Principal.local(user="ada\x1b[2J")
