"""What the host's checks have said about each call, and whether that lets it run.

The container chooses which checks to ask, in what order and about what. So a call runs only if
every matching hook answered about one and the same input, none objected, the host gave its
permission, and the arguments are that input or the host's own rewrite of it. And only once: an
approval is spent by the same method that finds it good.
"""

import hashlib
import json
from dataclasses import dataclass, field

from orchestrator.guard.gate.hooks import Hook, Opinion
from orchestrator.guard.gate.permissions import EXIT_PLAN_MODE, READ_RESOURCE, HostCall, Permissions
from orchestrator.guard.gate.protocol import Json
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.verdict import ALLOW, Verdict

# Far more than an agent has open at once. A forgotten call is unapproved, never approved.
MAX_CALLS = 4096
ASKED_AND_ALLOWED = Verdict("allow", "the program was asked and allowed it", "can_use_tool")

Hooks = dict[str, Hook]


class Digested(dict[str, object]):
    """An input with its digest as it came, since a callback may edit its argument in place.

    That of a long one can be worked out beforehand, a step at a time, with `long_json.digest`.
    """

    def __init__(self, input: Json, digest: bytes | None = None) -> None:
        super().__init__(input)
        self.digest = digest or _digest(input)


@dataclass
class _Approval:
    tool: str
    shown: bytes | None = None  # the input that the hooks were shown
    answered: set[str] = field(default_factory=set)
    decisions: set[str | None] = field(default_factory=set)
    rewrites: set[bytes] = field(default_factory=set)
    permitted: set[bytes] = field(default_factory=set)
    standing: Verdict = ALLOW  # once a denial, always a denial

    @property
    def hooks_passed(self) -> set[bytes | None]:
        return {*self.rewrites} or {self.shown}


class Approvals:
    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions
        self._calls: dict[str, _Approval] = {}

    def note_hook(self, call: ToolCall, hook: Hook, opinion: Opinion) -> None:
        noted, shown = self._noted(call), _digest(call.input)
        if noted.shown not in (None, shown):
            noted.standing = _no("its hooks were shown different arguments")
        if noted.permitted:
            noted.standing = _no("permission was asked before its hooks had answered")
        if opinion.decision in ("deny", "defer"):
            noted.standing = _no("a PreToolUse hook did not let it run")
        noted.shown = shown
        noted.answered.add(hook.id)
        # The container can put a call to a hook that was written for another tool.
        if opinion.decision != "allow" or hook.matches(call.tool, if_unsure=False):
            noted.decisions.add(opinion.decision)
        if opinion.rewrite is not None and hook.matches(call.tool):
            noted.rewrites.add(_digest(_as_javascript(opinion.rewrite)))

    def note_permission(self, call: ToolCall, opinion: Opinion) -> None:
        noted = self._noted(call)
        if opinion.decision != "allow":
            noted.standing = _no("permission for it was refused")
        elif _digest(call.input) not in noted.hooks_passed:
            noted.standing = _no("permission was asked for other arguments than its hooks passed")
        else:
            rewrite = call.input if opinion.rewrite is None else _as_javascript(opinion.rewrite)
            noted.permitted.add(_digest(rewrite))

    def spend_on_tool(self, call_id: str, call: HostCall, hooks: Hooks) -> Verdict:
        verdict = self.covers(call_id, call.name, call.arguments, hooks)
        if verdict.allowed:
            verdict = self._permission(self._calls[call_id], call)
        return self._spend(call_id, verdict)

    def spend_on_resource(self, input: Json, hooks: Hooks) -> tuple[str, Verdict]:
        """A built-in tool that needs no permission. It names no call, so takes the oldest."""
        digest, mentions = _digest(input), self._permissions.mentions
        fitting = (
            call_id
            for call_id, each in self._calls.items()
            if each.tool == READ_RESOURCE and each.standing.allowed and digest in each.hooks_passed
        )
        call_id = next(fitting, "")
        if not (verdict := self.covers(call_id, READ_RESOURCE, input, hooks)).allowed:
            return call_id, verdict
        if mentions("deny", READ_RESOURCE):
            return call_id, _no("a deny rule covers it")
        noted = self._calls[call_id]
        if not noted.permitted and ("ask" in noted.decisions or mentions("ask", READ_RESOURCE)):
            return call_id, _no("someone had to be asked, and was not")
        return call_id, self._spend(call_id, Verdict("allow", "its hooks passed", "gate"))

    def may_exit_plan_mode(self, call_id: str, hooks: Hooks) -> Verdict:
        if self._permissions.mentions("deny", EXIT_PLAN_MODE):
            return _no("a deny rule covers it")
        return self._past_hooks(call_id, EXIT_PLAN_MODE, hooks)

    def covers(self, call_id: str, tool: str, arguments: Json, hooks: Hooks) -> Verdict:
        """Whether the hooks and prompts so far passed exactly this call."""
        if not (verdict := self._past_hooks(call_id, tool, hooks)).allowed:
            return verdict
        noted = self._calls[call_id]
        if _digest(arguments) not in (noted.permitted or noted.hooks_passed):
            return _no("its arguments are not the ones that were approved")
        return ALLOW

    def _past_hooks(self, call_id: str, tool: str, hooks: Hooks) -> Verdict:
        noted = self._calls.get(call_id)
        if noted is None or noted.tool != tool:
            return _no("no check on the host has seen this call")
        due = {h.id for h in hooks.values() if h.event == "PreToolUse" and h.matches(tool)}
        if noted.standing.allowed and due - noted.answered:
            return _no("not every matching PreToolUse hook has answered for it")
        return noted.standing

    def _permission(self, noted: _Approval, call: HostCall) -> Verdict:
        """The permission system's view of a call that passed its hooks, in the binary's order."""
        permissions, by = self._permissions, "permissions"
        if call.server in permissions.disabled_servers:
            return Verdict("deny", "the program has turned its server off", by)
        if rule := permissions.restricting("deny", call):
            return Verdict("deny", f"the rule {rule} denies it", by)
        asked_for = "ask" in noted.decisions or permissions.restricting("ask", call)
        if noted.permitted and (asked_for or permissions.mode != "dontAsk"):
            return ASKED_AND_ALLOWED
        if asked_for:
            return Verdict("ask", "a hook or rule wants someone to be asked", by)
        if permissions.mode == "plan" and (call.server, call.tool) not in permissions.read_only:
            return Verdict("ask", "plan mode runs only read-only tools", by)
        if "allow" in noted.decisions:
            return Verdict("allow", "a PreToolUse hook allowed it", "hook")
        if permissions.bypasses(call):
            return Verdict("allow", "the mode is bypassPermissions", by)
        if rule := permissions.allowing(call):
            return Verdict("allow", f"the rule {rule} allows it", by)
        if permissions.mode == "dontAsk":
            return Verdict("deny", "no allow rule covers it, and the mode is dontAsk", by)
        return Verdict("ask", "no allow rule on the host covers it", by)

    def _spend(self, call_id: str, verdict: Verdict) -> Verdict:
        if verdict.allowed:
            self._calls[call_id].standing = _no("its approval has been used")
        return verdict

    def _noted(self, call: ToolCall) -> _Approval:
        noted = self._calls.setdefault(call.tool_use_id or "", _Approval(call.tool))
        if noted.tool != call.tool:
            noted.standing = _no("its id was used for another tool too")
        if len(self._calls) > MAX_CALLS:
            del self._calls[next(iter(self._calls))]
        return noted


def is_same(input: Json, rewrite: Json) -> bool:
    return _digest(input) == _digest(_as_javascript(rewrite))


def _no(reason: str) -> Verdict:
    return Verdict("deny", reason, "gate")


def _digest(value: object) -> bytes:
    """Unlike `==`, this tells 1 from 1.0 and from True."""
    if isinstance(value, Digested):
        return value.digest
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode() + b"\n").digest()


def _as_javascript(value: object) -> object:
    """A rewrite comes back through the binary, which spells 2.0 as 2."""
    return json.loads(
        json.dumps(value),
        parse_float=lambda text: int(float(text)) if text.endswith(".0") else float(text),
    )
