"""A target for the gate: any list of requests from the container, to a program with one hook.

The hook and `can_use_tool` pass only `{"id": "open"}`. So whatever the requests are, the host's
tool must run with no other arguments, and at most once for each time that the hook was asked.
"""

import asyncio
import contextlib
from types import SimpleNamespace

from orchestrator.agent.gate import Gate
from orchestrator.agent.messages import Refused
from orchestrator.config.policy import PolicySettings
from orchestrator.guard.gate.permissions import Permissions
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.strict_json import parse_object
from orchestrator.policy.policy import Policy
from orchestrator.principal import Principal

ALLOWED = {"id": "open"}
HOOKS = {"PreToolUse": [{"hookCallbackIds": ["hook_0"]}]}

_SETTINGS = PolicySettings(
    rules=[
        {"tool": "Bash", "match": {"command": "git push*"}, "decision": "ask"},
        {"tool": "Read", "match": {"file_path": "/workspace/secret/*"}, "decision": "deny"},
    ]
)
_POLICY, _REDACTOR = Policy(_SETTINGS, Principal(user="fuzz")), Redactor(_SETTINGS)
_NO_TRAIL = SimpleNamespace(record=lambda kind, **data: None)


def gate(data):
    """Returns how often the tool ran, so that a test can see that the seeds reach it."""
    try:
        requests = parse_object(data).get("requests")
    except ValueError:
        return 0
    if not isinstance(requests, list):
        return 0
    return asyncio.run(_play([request for request in requests if isinstance(request, dict)]))


async def _play(requests):
    guard = Gate(Permissions(can_ask=True), _POLICY, _REDACTOR, _NO_TRAIL, dict)
    guard.initialize({"hooks": HOOKS})
    passed = ran = 0

    async def program(request):
        nonlocal passed, ran
        if request["subtype"] == "hook_callback":
            if request["input"]["tool_input"] != ALLOWED:
                return {"decision": "block"}
            passed += 1
        elif request["subtype"] == "can_use_tool":
            return {"behavior": "allow" if request["input"] == ALLOWED else "deny"}
        elif request["subtype"] == "mcp_message":
            method = request["message"].get("method")
            assert method not in ("resources/read", "prompts/get")
            if method == "tools/call":
                ran += 1
                assert request["message"]["params"]["arguments"] == ALLOWED
                assert ran <= passed
        return {}

    for request in requests:
        with contextlib.suppress(Refused):
            await guard.answer(request, program)
    return ran
