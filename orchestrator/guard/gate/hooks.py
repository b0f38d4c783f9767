"""The program's hooks: which of them a call must pass, and what their answers mean."""

import re
from dataclasses import dataclass
from typing import Literal

from orchestrator.guard.gate.protocol import Json
from orchestrator.guard.verdict import Decision, Denied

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

    def output(self, **specific: object) -> Json:
        return {"hookSpecificOutput": {"hookEventName": self.event, **specific}}


# So every agent has a hook, and gives its result even while a background subagent works on.
POLICY_HOOK = Hook("orchestrator_policy", "PreToolUse")
# Claude Code lets no hook rewrite a built-in tool's error, so that is not redacted.
REDACTION_HOOK = Hook("orchestrator_redaction", "PostToolUse")
BRIEFING_HOOK = Hook("orchestrator_briefing", "UserPromptSubmit")


@dataclass(frozen=True)
class Opinion:
    """What one check said about a call. Unlike a verdict, it may be none, and may rewrite it."""

    decision: Decision | Literal["defer"] | None = None
    reason: str = ""
    rewrite: Json | None = None

    def as_output(self, original: Json) -> Json:
        """A PreToolUse hook's output, with this in place of whatever decision it held."""
        specific = {
            **original.get("hookSpecificOutput", {}),
            "hookEventName": "PreToolUse",
            "permissionDecision": self.decision,
            "permissionDecisionReason": self.reason,
        }
        return {**original, "hookSpecificOutput": specific}


def registered(config: Json) -> dict[str, Hook]:
    """The hooks in an `initialize` request, by callback id."""
    return {
        callback: Hook(callback, event, entry.get("matcher"), entry.get("onFailure") == "continue")
        for event, entries in config.items()
        for entry in entries
        for callback in entry["hookCallbackIds"]
    }


def read_pre_tool_use(output: Json) -> Opinion:
    """Raises Denied for nonsense, which is not the same as having no opinion."""
    for key, expected in _TYPES.items():
        if key in output and not isinstance(output[key], expected):
            raise Denied(f"its {key} has the wrong type")
    if output.keys() & {"permissionDecision", "updatedInput", "behavior"}:
        raise Denied("its decision is not inside hookSpecificOutput")
    if output.get("decision", "block") not in ("approve", "block"):
        raise Denied('its decision is neither "approve" nor "block"')
    specific = output.get("hookSpecificOutput", {"hookEventName": "PreToolUse"})
    if specific.get("hookEventName") != "PreToolUse":
        raise Denied('its hookEventName is not "PreToolUse"')
    if specific.get("permissionDecision", "deny") not in ("allow", "deny", "ask", "defer"):
        raise Denied("its permissionDecision is not allow, deny, ask or defer")
    if not isinstance(specific.get("updatedInput", {}), dict):
        raise Denied("its updatedInput is not an object")

    reason = str(specific.get("permissionDecisionReason") or output.get("reason") or "")
    if output.get("decision") == "block":
        return Opinion("deny", reason)
    decision = specific.get("permissionDecision", "allow" if "decision" in output else None)
    return Opinion(decision, reason, specific.get("updatedInput"))


def read_permission(result: Json) -> Opinion:
    """The answer of `can_use_tool`, or the `decision` of a PermissionRequest hook."""
    rewrite = result.get("updatedInput")
    if result.get("behavior") == "allow" and isinstance(rewrite, dict | None):
        return Opinion("allow", rewrite=rewrite or None)  # the binary reads {} as no change
    return Opinion("deny", str(result.get("message", "")))
