"""Decides a call from the configured rules. Deny beats ask beats allow, in any order.

A rule that restricts is read *widely*: it also stands for whatever else its writer may have meant.
One that allows stands for one thing. A call that is too large to judge is denied.
"""

import functools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice

from orchestrator.config.policy import PolicySettings, PrincipalPattern, Rule
from orchestrator.config.spelling import fold, items, tidy
from orchestrator.config.tools import ARGUMENTS, ToolPattern, argument_meant
from orchestrator.guard.policy.arguments import Argument, Test, for_globs, only_stars, spell
from orchestrator.guard.policy.call import Caller, ToolCall
from orchestrator.guard.verdict import STRICTEST_FIRST, Decision, Denied, Verdict
from orchestrator.layout import WORKSPACE

MAX_TOOL_NAME = 256  # the model API allows 128 characters
MAX_CWD = 4096  # Linux's PATH_MAX
_MAX_KEYS = 256  # of one call, in which another spelling of an argument is looked for
_PASSES_TO_SPLIT = 256  # a line of shell in which every character is a step
_PHRASES = {"allow": "allows this call", "deny": "denies this call", "ask": "asks for approval"}

Conditions = list[tuple[str, Test]]
"""Arguments by name, each with a test that it must pass."""


class Rulebook:
    """The rules as they apply to one caller.

    Host tools are MCP tools, and this package alone judges those. `built_in` judges the others,
    which an attacker in the container can run without asking.
    """

    def __init__(self, settings: PolicySettings, caller: Caller, built_in: "type[ToolRules]"):
        @functools.lru_cache(maxsize=128)
        def for_tool(tool: str) -> ToolRules:
            return (ToolRules if tool.startswith("mcp__") else built_in)(settings, caller, tool)

        self._for_tool = for_tool
        reason = f"No rule matches, and policy.default is {settings.default}."
        self._default = Verdict(settings.default, reason, "default")

    def decide(self, call: ToolCall) -> Verdict:
        return next(self.matches(call), self._default)

    def matches(self, call: ToolCall) -> Iterator[Verdict]:
        """The verdict of every rule that matches. The first one decides."""
        try:
            if not _is_tool_name(call.tool):
                raise Denied("That is not the name of a tool.", "limit")
            # An MCP tool does not follow `cd`, and a forged cwd must not move a host tool.
            cwd = WORKSPACE if call.tool.startswith("mcp__") else call.cwd
            if len(cwd) > MAX_CWD:
                raise Denied("The working folder's path is too long.", "limit")
            yield from self._for_tool(call.tool).matches(call, cwd)
        except Denied as denied:
            yield denied.verdict

    def work(self, call: ToolCall) -> int:
        """A bound on the characters that deciding this call may have to scan."""
        return self._for_tool(call.tool).work(call) if _is_tool_name(call.tool) else 0


class ToolRules:
    """The rules for one tool and one caller, made ready once for all their calls."""

    def __init__(self, settings: PolicySettings, caller: Caller, tool: str) -> None:
        self.tool, self._max_argument = tool, settings.max_argument
        covers = functools.cache(self.covers)
        self.chosen = [
            (verdict, rule, entry)
            for number, rule in enumerate(settings.rules, 1)
            if (named := [entry for entry in rule.entries if covers(entry, rule.decision)])
            and is_for(rule.principal, caller, rule.restricts)
            for verdict in [_verdict(number, rule)]
            for entry in named
        ]
        """A rule is here once for each of its entries that names the tool."""
        self._rules = [(v, self.conditions(r, entry, r.restricts)) for v, r, entry in self.chosen]
        self._rules.sort(key=lambda rule: STRICTEST_FIRST.index(rule[0].decision))
        self._names = {name for _, conditions in self._rules for name, _ in conditions}
        # Where the default denies, to ask is to let through. So a wide reading of a rule that asks
        # counts only for a call that some rule allows or asks about as it is written.
        self._ways_in: list[Conditions] = [[]]  # one way, with no condition
        if settings.default == "deny":
            self._ways_in = [
                self.conditions(rule, entry, widely=False)
                for _, rule, entry in self.chosen
                if rule.decision != "deny"
                and covers(entry, "allow")
                and is_for(rule.principal, caller, widely=False)
            ]

    def covers(self, entry: ToolPattern, decision: Decision) -> bool:
        return names_tool(entry.tool, self.tool, widely=decision != "allow")

    def conditions(self, rule: Rule, entry: ToolPattern, widely: bool) -> Conditions:
        found: Conditions = []
        for written, patterns in rule.match.items():
            name = argument_meant(self.tool, written, widely and self.tool == entry.tool)
            found.append((name, for_globs(name, patterns, rule.restricts, widely)))
        return found + self.in_parentheses(rule, entry, widely) if entry.argument else found

    def in_parentheses(self, rule: Rule, entry: ToolPattern, widely: bool) -> Conditions:
        """What `Tool(argument:pattern)` asks of a call."""
        _, name, pattern = entry
        return [(name, for_globs(name, (only_stars(pattern),), widely, widely))]

    def read(self, call: ToolCall, cwd: str) -> dict[str, Argument]:
        values = self._values(call)
        for name, value in values.items():
            if isinstance(value, str) and len(value) > self._max_argument:
                raise Denied(f"The argument {name!r} is longer than policy.max_argument.", "limit")
        return {name: Argument.read(name, value, cwd) for name, value in values.items()}

    def matches(self, call: ToolCall, cwd: str) -> Iterator[Verdict]:
        alike = self.read(call, cwd)
        given = {name: argument for name, argument in alike.items() if name in call.input}
        last = None
        for verdict, conditions in self._rules:
            arguments = given if verdict.decision == "allow" else alike
            for name, test in conditions:
                if name not in arguments or not test(arguments[name]):
                    break
            else:
                if verdict is not last and (verdict.decision != "ask" or self._has_way_in(given)):
                    yield (last := verdict)

    def work(self, call: ToolCall) -> int:
        passes = len(self._rules) + _PASSES_TO_SPLIT * ("command" in self._names)
        values = [call.cwd, *self._values(call).values()]
        return passes * sum(len(value) for value in values if isinstance(value, str))

    def _has_way_in(self, given: dict[str, Argument]) -> bool:
        return any(
            all(name in given and test(given[name]) for name, test in way) for way in self._ways_in
        )

    def _values(self, call: ToolCall) -> dict[str, object]:
        """The arguments that rules look at. An MCP tool may spell one another way than a rule."""
        found = {name: call.input[name] for name in self._names & call.input.keys()}
        if len(found) == len(self._names) or self.tool in ARGUMENTS:
            return found
        alike = {fold(k[:MAX_TOOL_NAME]): v for k, v in islice(call.input.items(), _MAX_KEYS)}
        return {name: alike[fold(name)] for name in self._names if fold(name) in alike} | found


def names_tool(pattern: str, tool: str, widely: bool) -> bool:
    """`mcp__SERVER` is all its tools. Widely, an MCP tool's case and hyphens do not count."""
    if not pattern.startswith("mcp__"):
        return fnmatchcase(tool, pattern)
    patterns = [pattern]
    server = pattern[5:].removesuffix("__")
    if "__" not in server and "*" not in server:  # in mcp__*read, "read" ends a tool's name
        patterns.append(f"mcp__{server}__*")
    return any(
        fnmatchcase(tool, each) or (widely and fnmatchcase(_loose(tool), _loose(each)))
        for each in patterns
    )


def is_for(wanted: PrincipalPattern | None, caller: Caller, widely: bool) -> bool:
    """Widely, neither case nor padding counts, and commas separate patterns."""
    if wanted is None:
        return True
    has = caller.attributes
    alike = {fold(name): value for name, value in has.items()} if widely else {}
    parts = [(caller.user, wanted.user), (caller.tenant, wanted.tenant)]
    parts += [(has.get(k, alike.get(fold(k))), v) for k, v in wanted.attributes.items()]
    return all(patterns is None or _has(value, patterns, widely) for value, patterns in parts)


def _has(value: object, patterns: tuple[str, ...], widely: bool) -> bool:
    """Whether a value matches. A list, such as a user's groups, does if any of its items does."""
    values = value if isinstance(value, list) else [value]
    texts = [text for text in map(spell, values) if text is not None]
    pairs = [(text, pattern) for text in texts for pattern in patterns]
    if widely:
        pairs += [
            (tidy(text).casefold(), tidy(item).casefold())
            for text, pattern in pairs
            for item in items(pattern.replace("|", ","))
        ]
    return any(fnmatchcase(text, pattern) for text, pattern in pairs)


def _loose(name: str) -> str:
    return name.lower().replace("-", "_")


def _is_tool_name(name: str) -> bool:
    return 0 < len(name) <= MAX_TOOL_NAME and name.isprintable()


def _verdict(number: int, rule: Rule) -> Verdict:
    reason = rule.reason or f"Policy rule {number} {_PHRASES[rule.decision]}."
    return Verdict(rule.decision, reason, f"rule {number}")
