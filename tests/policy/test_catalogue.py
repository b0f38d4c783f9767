"""A rule that misses a host tool, or its argument, is reported once the tools are known."""

import pytest

from orchestrator import Principal
from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import warn
from orchestrator.policy.policy import Policy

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
def test_a_miss_is_reported_with_the_nearest_name(caplog, tool, match, meant):
    warn.cache_clear()
    settings = PolicySettings(rules=[{"tool": tool, "match": match, "decision": "deny"}])
    Policy(settings, Principal(user="ada")).note_tools(TOOLS)
    assert f"Did you mean {meant!r}?" in caplog.text if meant else not caplog.text
