"""What holds for a host tool: the rules, with nothing from outside guard/."""

import itertools
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.policy import PolicySettings
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.rules import Rulebook, ToolRules
from orchestrator.guard.verdict import Verdict
from orchestrator.principal import Principal

ADA = Principal(user="ada", tenant="acme", attributes={"groups": ["dev", "ops"], "level": 3})


def decide(rules, call, principal=ADA, **settings):
    return Rulebook(PolicySettings(rules=rules, **settings), principal, ToolRules).decide(call)


def matches(decision, name, pattern, value, tool="mcp__a__b", **call):
    rule = {"tool": tool, "match": {name: pattern}, "decision": decision}
    return decide([rule], ToolCall(tool, {name: value}, **call)).by == "rule 1"


@pytest.mark.parametrize("default", ["allow", "ask", "deny"])
def test_the_default_decides_when_no_rule_matches(default):
    verdict = decide([{"tool": "Edit", "decision": "deny"}], ToolCall("Bash", {}), default=default)
    assert (verdict.decision, verdict.by) == (default, "default")


@pytest.mark.parametrize(
    ("decisions", "winner"), [(["allow", "ask", "deny"], "deny"), (["allow", "ask"], "ask")]
)
def test_the_strictest_rule_wins_in_any_order(decisions, winner):
    for order in itertools.permutations(decisions):
        rules = [{"tool": "*", "decision": each, "reason": f"because {each}"} for each in order]
        expected = Verdict(winner, f"because {winner}", f"rule {order.index(winner) + 1}")
        assert decide(rules, ToolCall("Bash", {})) == expected


def test_every_argument_must_match_and_any_of_its_patterns():
    rule = {
        "tool": ["Bash", "mcp__crm__*"],
        "match": {"verb": ["drop", "delete"], "table": "user*"},
        "decision": "deny",
    }

    def denied(tool, **arguments):
        return decide([rule], ToolCall(tool, arguments)).decision == "deny"

    assert denied("mcp__crm__query", verb="delete", table="users")
    assert not denied("mcp__crm__query", verb="delete", table="orders")
    assert not denied("mcp__crm__query", verb="delete")
    assert not denied("mcp__mail__query", verb="delete", table="users")


@pytest.mark.parametrize(
    ("wanted", "applies"),
    [
        ({"user": "a*"}, True),
        ({"user": "bob"}, False),
        ({"user": "ada", "tenant": "other"}, False),
        ({"tenant": ["other", "acme"]}, True),
        ({"attributes": {"groups": "ops", "level": 3}}, True),
        ({"attributes": {"groups": "admin"}}, False),
        ({"attributes": {"absent": "*"}}, False),
    ],
)
def test_a_rule_may_name_its_principal(wanted, applies):
    rule = {"tool": "*", "principal": wanted, "decision": "deny"}
    assert (decide([rule], ToolCall("Bash", {})).decision == "deny") is applies


def test_a_run_without_a_tenant_gets_no_tenants_permission():
    rule = {"tool": "*", "principal": {"tenant": "*"}, "decision": "allow"}
    assert decide([rule], ToolCall("Bash", {}), default="deny").decision == "allow"
    assert decide([rule], ToolCall("Bash", {}), Principal(user="x"), default="deny").by == "default"


@pytest.mark.parametrize(
    "path",
    [
        "/workspace/secrets/key",
        "secrets/key",
        "./secrets//key",
        "src/../secrets/key",
        "//workspace/secrets/key",
        "/../../workspace/./secrets/key",
        "~/../../workspace/secrets/key",
        " secrets/key\n",
        "secrets",
    ],
)
@pytest.mark.parametrize("pattern", ["secrets/*", "/workspace/secrets/", "**/secrets/**"])
def test_a_path_is_denied_however_it_is_spelt(path, pattern):
    assert matches("deny", "file_path", pattern, path)
    assert not matches("deny", "file_path", pattern, path.replace("secrets", "secrets2"))


def test_an_allowed_folder_cannot_be_left_by_dot_dot():
    assert matches("allow", "file_path", "docs/*", "docs/a/../b.md")
    assert not matches("allow", "file_path", "docs/*", "docs/../.git/config")


@pytest.mark.parametrize("path", [" docs/a", "docs/.. ", " /workspace/docs/a"])
def test_a_path_that_tools_may_read_differently_gets_no_permission(path):
    assert not matches("allow", "path", "docs/*", path)
    assert matches("allow", "path", "docs/*", "docs/a b")


def test_a_path_is_denied_with_its_spaces_as_well_as_without():
    assert matches("deny", "path", "secrets/*", "secrets/.. ")
    assert matches("deny", "path", "/workspace/*", " /etc/passwd")
    assert matches("deny", "path", "/etc/*", " /etc/passwd")


def test_a_double_star_may_stand_for_no_folder():
    assert matches("deny", "path", "/workspace/**/.env", "/workspace/.env")
    assert matches("deny", "path", "/workspace/**/.env", "/workspace/a/b/.env")
    for path in ("a/keys/b", "a/x/keys/b", "a/keys/y/b", "a/x/keys/y/b"):
        assert matches("deny", "path", "a/**/keys/**/b", path)


def test_the_working_folder_moves_a_built_in_tools_path_but_not_a_host_tools():
    assert matches("deny", "path", "secrets/*", "key", tool="Grep", cwd="/workspace/secrets")
    assert matches("deny", "path", "secrets/*", "secrets/key", tool="mcp__x__read", cwd="/forged")


@pytest.mark.parametrize(
    "command", ["git push", "  git push", "ls\ngit push", "ls\r\n\tgit push -f\nls", "ls\rgit push"]
)
def test_a_restriction_matches_any_line(command):
    assert matches("deny", "command", "git push*", command)
    assert matches("ask", "command", "git push*", command)
    assert not matches("deny", "command", "git push*", command.replace("push", "pull"))


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028"])
def test_a_permission_does_not_stretch_over_a_line_break(line_break):
    assert matches("allow", "command", "git status*", "git status -s")
    assert not matches("allow", "command", "git status*", f"git status{line_break}rm -rf .")


@pytest.mark.parametrize("value", [["rm -rf ."], {"run": "ls"}, None, []])
def test_a_value_that_is_not_text_matches_restrictions_and_no_permission(value):
    assert matches("deny", "command", "rm *", value)
    assert not matches("allow", "command", "*", value)


@pytest.mark.parametrize(("pattern", "value"), [(True, True), (1000, 1000.0), ("1.*", 1.5)])
def test_numbers_and_truth_values_match_as_json_writes_them(pattern, value):
    assert matches("deny", "amount", pattern, value)
    assert not matches("deny", "amount", pattern, False)


@given(st.text("ab*?[]!\n ", max_size=7), st.text("ab[]\n ", max_size=7))
def test_clues_never_hide_a_match_and_what_allows_also_denies(pattern, text):
    denies, allows = (matches(each, "x", pattern, text) for each in ("deny", "allow"))
    if fnmatchcase(text, pattern):
        assert denies
        assert allows or "\n" in text
    elif pattern != text:
        assert not allows


def test_an_argument_built_to_make_a_pattern_backtrack_is_decided():
    # With backtracking this takes some 10**50 steps, so that it ends at all is the test.
    assert not matches("deny", "command", "*a" * 10 + "*b", "a" * 500_000 + "\n" + "a" * 500_000)


def test_an_argument_built_to_keep_every_rule_busy_is_denied():
    rules = [{"tool": "*", "match": {"x": f"*flag{n}*zz*"}, "decision": "ask"} for n in range(99)]
    padding, bait = " " * 1_000_000, " ".join(f"flag{n}" for n in range(99))
    assert decide(rules, ToolCall("Bash", {"x": padding + bait})).by == "limit"
    for harmless in (padding, bait):
        assert decide(rules, ToolCall("Bash", {"x": harmless})).decision == "allow"


def test_an_overlong_argument_is_denied_only_if_a_rule_must_read_it():
    rules = [{"tool": "Write", "match": {"file_path": "/etc/*"}, "decision": "deny"}]
    long_path = decide(rules, ToolCall("Write", {"file_path": "a" * 101}), max_argument=100)
    assert long_path.decision == "deny"
    assert "policy.max_argument" in long_path.reason
    call = ToolCall("Write", {"file_path": "a", "content": "a" * 101})
    assert decide(rules, call, max_argument=100).decision == "allow"


@pytest.mark.parametrize("name", ["", "Bash\n", "x" * 300])
def test_what_cannot_be_a_tools_name_is_denied(name):
    assert decide([], ToolCall(name, {})).decision == "deny"


def test_only_a_built_in_tool_is_judged_outside_the_guard():
    class Blind(ToolRules):
        def covers(self, entry, decision):
            return False

    rules = Rulebook(PolicySettings(rules=[{"tool": "*", "decision": "deny"}]), ADA, Blind)
    assert rules.decide(ToolCall("mcp__crm__drop", {})).decision == "deny"
    assert rules.decide(ToolCall("Bash", {})).decision == "allow"
