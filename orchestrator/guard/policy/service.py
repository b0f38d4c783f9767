"""What a decision service's answer counts for. Anything but a clear one is a denial.

Reasons reach the agent, so they never hold the service's address or its secret.
"""

from orchestrator.guard.policy.redaction import MARK
from orchestrator.guard.strict_json import parse_object
from orchestrator.guard.verdict import STRICTEST_FIRST, Verdict

MAX_ANSWER_BYTES = 64 * 2**10
MAX_REASON = 2000  # characters; a reason is for a person or the model to read


def stricter(by_rules: Verdict, by_service: Verdict) -> Verdict:
    """Where they agree, the service gives the reason."""
    return min(by_service, by_rules, key=lambda verdict: STRICTEST_FIRST.index(verdict.decision))


def read_answer(status: int, body: bytes, *, opa: bool, secret: str | None) -> Verdict:
    if status != 200:
        return no_answer(f"answered with status {status}")
    if len(body) > MAX_ANSWER_BYTES:
        return no_answer("answered with more than 64 KiB")
    try:
        answer = parse_object(body)
    except ValueError:
        return no_answer("did not answer with one JSON object")
    if opa:
        if "result" not in answer:  # how OPA says, with status 200, that no rule defines it
            return no_answer("has no result for this input (is the rule undefined?)")
        result = answer["result"]
        is_boolean = isinstance(result, bool)  # the usual `allow` rule
        answer = {"decision": "allow" if result else "deny"} if is_boolean else result
    if not isinstance(answer, dict) or answer.get("decision") not in STRICTEST_FIRST:
        return no_answer('gave no decision of "allow", "deny" or "ask"')
    decision, reason = answer["decision"], answer.get("reason")
    if not isinstance(reason, str | None):
        return no_answer("gave a reason that is not text")
    reason = reason or f"The decision service said {decision}."
    reason = reason.replace(secret, MARK) if secret else reason
    return Verdict(decision, reason[:MAX_REASON], "service")


def no_answer(fault: str) -> Verdict:
    return Verdict("deny", f"The decision service {fault}, so the call is denied.", "failure")
