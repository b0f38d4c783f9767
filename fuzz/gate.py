"""A target for the gate: any list of requests from the container, to a program with one hook.

The hook and `can_use_tool` pass only `{"id": "open"}`. So whatever the requests are, the host's
tool must run with no other arguments, and at most once for each time that the hook was asked.
"""

import anyio

from orchestrator.config.limits import Limits
from orchestrator.config.policy import PolicySettings
from orchestrator.guard import long_json
from orchestrator.guard.gate import actions
from orchestrator.guard.gate.machine import Gate
from orchestrator.guard.gate.permissions import Permissions
from orchestrator.guard.gate.protocol import response
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.strict_json import parse_object
from orchestrator.policy.policy import Policy
from orchestrator.principal import Principal
from orchestrator.tasks import paced

ALLOWED = {"id": "open"}
HOOKS = {"PreToolUse": [{"hookCallbackIds": ["hook_0"]}]}

_SETTINGS = PolicySettings(
    rules=[
        {"tool": "Bash", "match": {"command": "git push*"}, "decision": "ask"},
        {"tool": "Read", "match": {"file_path": "/workspace/secret/*"}, "decision": "deny"},
    ]
)
_POLICY, _REDACTOR = Policy(_SETTINGS, Principal(user="fuzz")), Redactor(_SETTINGS)


def gate(data):
    """Returns how often the tool ran, so that a test can see that the seeds reach it."""
    try:
        requests = parse_object(data).get("requests")
    except ValueError:
        return 0
    if not isinstance(requests, list):
        return 0
    return anyio.run(_play, requests)


async def _play(requests):
    guard = Gate(Permissions(can_ask=True), _REDACTOR, Limits())
    guard.from_program(_envelope({"subtype": "initialize", "hooks": HOOKS}))
    passed = ran = 0

    def program(request):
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
        due = guard.from_agent(_envelope(request), 1)
        while due:
            match action := due.pop():
                case actions.ToProgram(asked):
                    answer = program(asked["request"])
                    due += guard.from_program(response(asked["request_id"], answer))
                case actions.AskPolicy(call):
                    due += guard.done(action, await _POLICY.decide(call))
                case actions.Digest(input):
                    due += guard.done(action, await paced(long_json.digest(input)))
                case actions.GateStep():
                    due += guard.done(action)
                case _:
                    raise AssertionError(action)
    return ran


def _envelope(request):
    return {"type": "control_request", "request_id": "1", "request": request}
