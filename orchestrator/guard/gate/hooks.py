"""The program's hooks: which of them a call must pass, and what their answers mean. No I/O."""

import re
from dataclasses import dataclass
from typing import Literal

from orchestrator.agent.messages import Json, table

Decision = Literal["allow", "deny", "ask", "defer"] | None

_LIST_OF_NAMES = re.compile(r"[A-Za-z0-9_|, -]+")
_TYPES = {
    "continue": bool,
    "suppressOutput": bool,
    "stopReason": str,
    "systemMessage": str,
    "reason": str,
    "hookSpecificOutput": dict,
}


@dataclass(frozen=True)
class Hook:
    id: str
    event: str
    matcher: str | None = None
    may_fail: bool = False
    """Its author chose `on_failure="continue"`."""

    def matches(self, tool: str, *, if_unsure: bool = True) -> bool:
        """As the binary matches: every tool, a list of exact names, or a regular expression."""
        if not self.matcher or self.matcher == "*":
            return True
        if _LIST_OF_NAMES.fullmatch(self.matcher):
            return tool in (name.strip() for name in re.split(r"[|,]", self.matcher))
        try:
            return re.search(self.matcher, tool) is not None
        except re.error:
            return if_unsure  # JavaScript may read it, so the hook cannot be ruled out


@dataclass(frozen=True)
class Answer:
    """What a check said about a call."""

    decision: Decision = None
    reason: str = ""
    rewrite: Json | None = None


def registered(config: Json) -> dict[str, Hook]:
    """The hooks in an `initialize` request, by callback id."""
    return {
        callback: Hook(callback, event, entry.get("matcher"), entry.get("onFailure") == "continue")
        for event, entries in config.items()
        for entry in entries
        for callback in entry["hookCallbackIds"]
    }


def read_pre_tool_use(output: object) -> Answer:
    """Raises ValueError for nonsense, which is not the same as having no opinion."""
    if not isinstance(output, dict):
        raise ValueError("its answer is not an object")
    for key, expected in _TYPES.items():
        if key in output and not isinstance(output[key], expected):
            raise ValueError(f"its {key} has the wrong type")
    if output.keys() & {"permissionDecision", "updatedInput", "behavior"}:
        raise ValueError("its decision is not inside hookSpecificOutput")
    if output.get("decision", "block") not in ("approve", "block"):
        raise ValueError('its decision is neither "approve" nor "block"')
    specific = output.get("hookSpecificOutput", {"hookEventName": "PreToolUse"})
    if specific.get("hookEventName") != "PreToolUse":
        raise ValueError('its hookEventName is not "PreToolUse"')
    if specific.get("permissionDecision", "deny") not in ("allow", "deny", "ask", "defer"):
        raise ValueError("its permissionDecision is not allow, deny, ask or defer")
    if not isinstance(specific.get("updatedInput", {}), dict):
        raise ValueError("its updatedInput is not an object")

    reason = str(specific.get("permissionDecisionReason") or output.get("reason") or "")
    if output.get("decision") == "block":
        return Answer("deny", reason)
    decision = specific.get("permissionDecision", "allow" if "decision" in output else None)
    return Answer(decision, reason, specific.get("updatedInput"))


def read_permission(result: object) -> Answer:
    """The answer of `can_use_tool`, or the `decision` of a PermissionRequest hook."""
    result = table(result)
    rewrite = result.get("updatedInput")
    if result.get("behavior") == "allow" and isinstance(rewrite, dict | None):
        return Answer("allow", rewrite=rewrite or None)  # the binary reads {} as no change
    return Answer("deny", str(result.get("message", "")))


def pre_tool_use_output(answer: Answer, original: Json | None = None) -> Json:
    """Put `answer` in place of whatever decision the `original` output holds."""
    specific = {
        **table(table(original).get("hookSpecificOutput")),
        "hookEventName": "PreToolUse",
        "permissionDecision": answer.decision,
        "permissionDecisionReason": answer.reason,
    }
    return {**table(original), "hookSpecificOutput": specific}
