"""Decides a call from the configured rules. Pure. Deny beats ask beats allow, in any order."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from orchestrator.config.policy import PolicySettings, Rule
from orchestrator.config.spelling import fold
from orchestrator.config.tools import ARGUMENTS, SUBJECTS
from orchestrator.guard.policy import scope
from orchestrator.guard.policy.arguments import Argument, TooMuchWork
from orchestrator.guard.policy.conditions import command_globs
from orchestrator.layout import WORKSPACE
from orchestrator.policy.verdict import STRICTEST_FIRST, ToolCall, Verdict
from orchestrator.principal import Principal

MAX_TOOL_NAME = 256  # the model API allows 128 characters
MAX_CWD = 4096  # Linux's PATH_MAX
_PASSES_TO_SPLIT = 256  # a line of shell in which every character is a step
_MAX_KEYS = 256  # of one call, in which another spelling of an argument is looked for

_PHRASES = {"allow": "allows this call", "deny": "denies this call", "ask": "asks for approval"}


@dataclass(frozen=True)
class _ToolRules:
    """The rules for one tool, strictest first, and the arguments that they look at."""

    rules: list[tuple[Verdict, scope.Conditions]]
    """A rule is here once for each of its entries that names the tool."""
    arguments: frozenset[str]

    ways_in: list[scope.Conditions] | None
    """Where the default denies, to ask is to let through. So a wide reading of a rule that asks
    counts only for a call that some rule allows or asks about as it is written."""

    def matching(self, given: dict[str, Argument], alike: dict[str, Argument]) -> Iterator[Verdict]:
        last = None
        for verdict, conditions in self.rules:
            arguments = given if verdict.decision == "allow" else alike
            for name, test in conditions:
                if name not in arguments or not test(arguments[name]):
                    break
            else:
                if verdict is not last and (verdict.decision != "ask" or self._has_way_in(given)):
                    yield (last := verdict)

    def _has_way_in(self, given: dict[str, Argument]) -> bool:
        return self.ways_in is None or any(
            all(name in given and test(given[name]) for name, test in way) for way in self.ways_in
        )


class Rules:
    """The rules as they apply to one principal."""

    def __init__(self, settings: PolicySettings, principal: Principal) -> None:
        self._settings = settings
        self._principal = principal
        self._for_tool = functools.lru_cache(maxsize=128)(self._select)

    def decide(self, call: ToolCall) -> Verdict:
        default = self._settings.default
        for verdict in self.matches(call):
            return verdict
        return Verdict(default, f"No rule matches, and policy.default is {default}.", "default")

    def matches(self, call: ToolCall) -> Iterator[Verdict]:
        """The verdict of every rule that matches. The first one decides."""
        if not _is_tool_name(call.tool):
            yield Verdict("deny", "That is not the name of a tool.", "limit")
            return
        selected = self._for_tool(call.tool)
        # An MCP tool does not follow the shell's `cd`, and a forged cwd must not move a host tool.
        cwd = WORKSPACE if call.tool.startswith("mcp__") else call.cwd
        if len(cwd) > MAX_CWD:
            yield Verdict("deny", "The working folder's path is too long.", "limit")
            return
        alike = {}
        for name, key in _keys(selected.arguments, call).items():
            value = call.input[key]
            if isinstance(value, str) and len(value) > self._settings.max_argument:
                reason = f"The argument {name!r} is longer than policy.max_argument."
                yield Verdict("deny", reason, "limit")
                return
            alike[name] = Argument.read(name, value, cwd)
            if name == "command" == SUBJECTS.get(call.tool):
                alike[name].shell_in = cwd
        given = {name: argument for name, argument in alike.items() if name in call.input}
        if call.tool == "Agent":
            alike.setdefault("subagent_type", Argument.read("", "general-purpose", cwd))
        try:
            yield from selected.matching(given, alike)
        except TooMuchWork:
            yield Verdict("deny", "An argument is too long to match against these rules.", "limit")

    def work(self, call: ToolCall) -> int:
        """A bound on the characters that deciding this call may have to scan."""
        if not _is_tool_name(call.tool):
            return 0
        selected = self._for_tool(call.tool)
        values = [call.cwd, *map(call.input.get, _keys(selected.arguments, call).values())]
        passes = len(selected.rules) + _PASSES_TO_SPLIT * ("command" in selected.arguments)
        return passes * sum(len(value) for value in values if isinstance(value, str))

    def _select(self, tool: str) -> _ToolRules:
        covers = functools.cache(functools.partial(scope.covers, tool))
        chosen = [
            (verdict, rule, entry)
            for number, rule in enumerate(self._settings.rules, 1)
            if (named := [entry for entry in rule.entries if covers(entry, rule.decision)])
            and scope.is_for(rule.principal, self._principal, rule.restricts)
            for verdict in [_verdict(number, rule)]
            for entry in named
        ]
        allowed = tuple(
            glob
            for _, rule, entry in chosen
            if scope.allows_commands(rule, entry) and not rule.match
            for glob in command_globs(entry.pattern, False)
        )
        rules = [
            (verdict, scope.conditions(tool, rule, entry, allowed, rule.restricts))
            for verdict, rule, entry in chosen
        ]
        rules.sort(key=lambda rule: STRICTEST_FIRST.index(rule[0].decision))
        ways_in = None
        if self._settings.default == "deny":
            ways_in = [
                scope.conditions(tool, rule, entry, allowed, False)
                for _, rule, entry in chosen
                if rule.decision != "deny"
                and covers(entry, "allow")
                and scope.is_for(rule.principal, self._principal, False)
            ]
        names = frozenset(name for _, match in rules for name, _ in match)
        return _ToolRules(rules, names, ways_in)


def _is_tool_name(name: str) -> bool:
    return 0 < len(name) <= MAX_TOOL_NAME and name.isprintable()


def _verdict(number: int, rule: Rule) -> Verdict:
    reason = rule.reason or f"Policy rule {number} {_PHRASES[rule.decision]}."
    return Verdict(rule.decision, reason, f"rule {number}")


def _keys(names: frozenset[str], call: ToolCall) -> dict[str, str]:
    """Where each argument is in the call. An MCP tool may spell it another way than the rule."""
    keys = {name: name for name in names & call.input.keys()}
    if len(keys) < len(names) and call.tool not in ARGUMENTS:
        by_fold = {fold(key[:MAX_TOOL_NAME]): key for key in islice(call.input, _MAX_KEYS)}
        keys = {name: by_fold[fold(name)] for name in names if fold(name) in by_fold} | keys
    return keys
