"""The gate's pure parts. The tables of rules and matchers are what the real binary does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.guard.gate.approvals import MAX_CALLS, Approvals
from orchestrator.guard.gate.hooks import Hook, Opinion
from orchestrator.guard.gate.permissions import HostCall, Permissions, parse_rules
from orchestrator.guard.policy.call import ToolCall

CALL = HostCall("b.x", "look.up", {"id": "1"})
HOOKS = [Hook("a", "PreToolUse"), Hook("b", "PreToolUse")]


def call(input, call_id="id"):
    return ToolCall("tool", input, call_id)


def covered(approvals, input, hooks=HOOKS, call_id="id"):
    return approvals.covers(call_id, "tool", input, {hook.id: hook for hook in hooks}).allowed


@pytest.mark.parametrize(
    ("rule", "allows", "restricts"),
    [
        ("mcp__b_x__look_up", True, True),
        ("mcp__b_x", True, True),
        ("mcp__b_x__*", True, True),
        ("mcp__b_x__look_up(*)", True, True),
        ("mcp__*", False, True),
        ("*", False, True),
        ("mcp__b_x__look_up(id:1)", False, True),
        ("mcp__b_x__look_up(id:2)", False, False),
        ("mcp__b", False, False),
        ("mcp__b_x__look", False, False),
    ],
)
def test_rules(rule, allows, restricts):
    [parsed] = parse_rules(rule)
    assert (parsed.allows(CALL), parsed.restricts(CALL)) == (allows, restricts)


def test_a_specifier_cannot_smuggle_in_another_rule():
    rules = parse_rules("Bash(echo a, mcp__b_x b) Read,Edit")
    assert [rule.tool for rule in rules] == ["Bash", "Read", "Edit"]


def test_removing_a_rule_never_loosens_the_host():
    permissions = Permissions()
    for behaviour in ("allow", "deny"):
        for kind in ("addRules", "removeRules"):
            change = {"type": kind, "behavior": behaviour, "rules": [{"toolName": "T"}]}
            permissions.note_approval("T", [change])
    assert [len(permissions.rules[behaviour]) for behaviour in ("allow", "deny")] == [0, 1]


@pytest.mark.parametrize(
    ("matcher", "matches"),
    [
        (None, True),
        ("*", True),
        ("Bash | mcp__s__ro", True),
        ("mcp__s__ro, Bash", True),
        ("__ro$", True),
        ("(?<javascript>only)", True),
        ("mcp__s", False),
        ("^Bash", False),
    ],
)
def test_matchers(matcher, matches):
    assert Hook("h", "PreToolUse", matcher).matches("mcp__s__ro") == matches


inputs = st.sampled_from([{"n": 1}, {"n": True}, {"n": 1.5}])
answers = st.builds(Opinion, st.sampled_from([None, "allow", "deny"]), rewrite=st.none() | inputs)


@given(st.lists(st.tuples(st.sampled_from(HOOKS), inputs, answers), max_size=4), inputs)
def test_a_call_passes_exactly_when_every_hook_passed_those_arguments(asked, arguments):
    approvals = Approvals(Permissions())
    for hook, shown, answer in asked:
        approvals.note_hook(call(shown), hook, answer)
    shown = {repr(shown) for _, shown, _ in asked}
    rewrites = {repr(answer.rewrite) for *_, answer in asked if answer.rewrite}
    deserved = (
        {hook for hook, *_ in asked} == set(HOOKS)
        and len(shown) == 1
        and all(answer.decision != "deny" for *_, answer in asked)
        and repr(arguments) in (rewrites or shown)
    )
    assert covered(approvals, arguments) == deserved


def test_permission_asked_early_cannot_dodge_a_hooks_rewrite():
    approvals = Approvals(Permissions())
    approvals.note_hook(call({"n": 1}), HOOKS[0], Opinion())
    approvals.note_permission(call({"n": 1}), Opinion("allow"))
    approvals.note_hook(call({"n": 1}), HOOKS[1], Opinion(rewrite={"n": 2}))
    assert not covered(approvals, {"n": 1})


def test_a_flood_of_calls_forgets_approvals_and_grants_none():
    approvals = Approvals(Permissions())
    for number in range(MAX_CALLS + 1):
        approvals.note_hook(call({}, str(number)), HOOKS[0], Opinion())
    assert not covered(approvals, {}, HOOKS[:1], "0")
    assert covered(approvals, {}, HOOKS[:1], "1")
