"""What the host's checks have said about each call, and whether that lets it run. No I/O.

The container chooses which checks to ask, in what order and about what. So a call runs only if
every matching hook answered about one and the same input, none objected, the host gave its
permission, and the arguments are that input or the host's own rewrite of it. And only once.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.agent.messages import Json
from orchestrator.guard.gate.hooks import Answer, Hook
from orchestrator.guard.gate.permissions import HostCall, Permissions
from orchestrator.guard.verdict import Verdict

# Far more than an agent has open at once. A forgotten call is unapproved, never approved.
MAX_CALLS = 4096


@dataclass
class _Call:
    tool: str
    shown: bytes | None = None  # the input that the hooks were shown
    answered: set[str] = field(default_factory=set)
    decisions: set[str | None] = field(default_factory=set)
    rewrites: set[bytes] = field(default_factory=set)
    permitted: set[bytes] = field(default_factory=set)
    closed: str | None = None  # why it can no longer run

    @property
    def hooks_passed(self) -> set[bytes | None]:
        return {*self.rewrites} or {self.shown}


class Approvals:
    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}

    def note_hook(self, call_id: str, tool: str, input: Json, hook: Hook, answer: Answer) -> None:
        call, shown = self._call(call_id, tool), _digest(input)
        if call.shown not in (None, shown):
            call.closed = "its hooks were shown different arguments"
        if call.permitted:
            call.closed = "permission was asked before its hooks had answered"
        if answer.decision in ("deny", "defer"):
            call.closed = "a PreToolUse hook did not let it run"
        call.shown = shown
        call.answered.add(hook.id)
        # The container can put a call to a hook that was written for another tool.
        if answer.decision != "allow" or hook.matches(tool, if_unsure=False):
            call.decisions.add(answer.decision)
        if answer.rewrite is not None and hook.matches(tool):
            call.rewrites.add(_digest(_as_javascript(answer.rewrite)))

    def note_permission(self, call_id: str, tool: str, input: Json, answer: Answer) -> None:
        call = self._call(call_id, tool)
        if answer.decision != "allow":
            call.closed = "permission for it was refused"
        elif _digest(input) not in call.hooks_passed:
            call.closed = "permission was asked for other arguments than its hooks passed"
        else:
            rewrite = input if answer.rewrite is None else _as_javascript(answer.rewrite)
            call.permitted.add(_digest(rewrite))

    def objection(
        self, call_id: str, tool: str, arguments: Json, hooks: Iterable[Hook]
    ) -> str | None:
        """Why the hooks and prompts so far do not cover exactly this call, if they do not."""
        if objection := self.hooks_object(call_id, tool, hooks):
            return objection
        call = self._calls[call_id]
        if _digest(arguments) not in (call.permitted or call.hooks_passed):
            return "its arguments are not the ones that were approved"
        return None

    def hooks_object(self, call_id: str, tool: str, hooks: Iterable[Hook]) -> str | None:
        """Why this call may not go on, whatever its arguments."""
        call = self._calls.get(call_id)
        if call is None or call.tool != tool:
            return "no check on the host has seen this call"
        if call.closed:
            return call.closed
        if any(hook.matches(tool) and hook.id not in call.answered for hook in hooks):
            return "not every matching PreToolUse hook has answered for it"
        return None

    def permission(
        self, call_id: str, host_call: HostCall, permissions: Permissions, *, read_only: bool
    ) -> Verdict:
        """The permission system's view of a call that has no `objection`, in the binary's order."""
        call = self._calls[call_id]
        if host_call.server in permissions.disabled_servers:
            return Verdict("deny", "the program has turned its server off", "permissions")
        if rule := permissions.restricting("deny", host_call):
            return Verdict("deny", f"the rule {rule} denies it", "permissions")
        asked_for = "ask" in call.decisions or permissions.restricting("ask", host_call)
        if call.permitted and (asked_for or permissions.mode != "dontAsk"):
            return Verdict("allow", "the program was asked and allowed it", "can_use_tool")
        if asked_for:
            return Verdict("ask", "a hook or rule wants someone to be asked", "permissions")
        if permissions.mode == "plan" and not read_only:
            return Verdict("ask", "plan mode runs only read-only tools", "permissions")
        if "allow" in call.decisions:
            return Verdict("allow", "a PreToolUse hook allowed it", "hook")
        if permissions.bypasses(host_call):
            return Verdict("allow", "the mode is bypassPermissions", "permissions")
        if rule := permissions.allowing(host_call):
            return Verdict("allow", f"the rule {rule} allows it", "permissions")
        if permissions.mode == "dontAsk":
            return Verdict(
                "deny", "no allow rule covers it, and the mode is dontAsk", "permissions"
            )
        return Verdict("ask", "no allow rule on the host covers it", "permissions")

    def unasked(self, call_id: str, tool: str, permissions: Permissions) -> str | None:
        """Why a built-in tool that needs no permission may not run all the same."""
        call = self._calls[call_id]
        if permissions.mentions("deny", tool):
            return "a deny rule covers it"
        if not call.permitted and ("ask" in call.decisions or permissions.mentions("ask", tool)):
            return "someone had to be asked, and was not"
        return None

    def first_open(self, tool: str, input: Json) -> str | None:
        """The oldest call to `tool` with this input that is neither spent nor refused."""
        digest = _digest(input)
        for call_id, call in self._calls.items():
            if call.tool == tool and not call.closed and digest in call.hooks_passed:
                return call_id
        return None

    def spend(self, call_id: str) -> None:
        self._calls[call_id].closed = "its approval has been used"

    def _call(self, call_id: str, tool: str) -> _Call:
        call = self._calls.setdefault(call_id, _Call(tool))
        if call.tool != tool:
            call.closed = "its id was used for another tool too"
        if len(self._calls) > MAX_CALLS:
            del self._calls[next(iter(self._calls))]
        return call


def _digest(value: object) -> bytes:
    """Unlike `==`, this tells 1 from 1.0 and from True."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _as_javascript(value: object) -> object:
    """A rewrite comes back through the binary, which spells 2.0 as 2."""
    return json.loads(
        json.dumps(value),
        parse_float=lambda text: int(float(text)) if text.endswith(".0") else float(text),
    )
