"""Says whether a rule is about a tool and a principal, and what it then asks of a call. Pure."""

import functools
from fnmatch import fnmatchcase

from orchestrator.config.policy import Decision, PrincipalPattern, Rule
from orchestrator.config.spelling import fold, items, tidy
from orchestrator.config.tools import SUBJECTS, Entry, argument_of
from orchestrator.guard.policy.arguments import PATH_ARGUMENTS, Argument, Globs, spell
from orchestrator.guard.policy.conditions import (
    Test,
    command_globs,
    for_chain,
    for_entry,
    for_globs,
    stays_inside,
)
from orchestrator.principal import Principal

# The other tools that `Tool(...)` speaks for, as in Claude Code.
_ALSO = {
    ("Edit", "allow"): ("Write", "NotebookEdit"),
    ("Edit", "ask"): ("Write", "NotebookEdit", "Bash"),
    ("Edit", "deny"): ("Write", "NotebookEdit", "Bash"),
    ("Read", "allow"): ("Grep", "Glob"),
    ("Read", "ask"): ("Grep", "Glob", "Bash"),
    ("Read", "deny"): ("Grep", "Glob", "Bash", "Edit", "Write"),
    ("Bash", "ask"): ("Monitor",),
    ("Bash", "deny"): ("Monitor",),
}

Conditions = list[tuple[str, Test]]
"""Arguments by name, each with a test that it must pass."""


def covers(tool: str, entry: Entry, decision: Decision) -> bool:
    if entry.is_about_subject and tool in _ALSO.get((entry.tool, decision), ()):
        return True
    if not entry.tool.startswith("mcp__"):
        return fnmatchcase(tool, entry.tool)
    patterns = [entry.tool]
    server = entry.tool[5:].removesuffix("__")
    if "__" not in server and "*" not in server:  # in mcp__*read, "read" ends a tool's name
        patterns.append(f"mcp__{server}__*")
    return any(
        fnmatchcase(tool, pattern)
        or (decision != "allow" and fnmatchcase(_loose(tool), _loose(pattern)))
        for pattern in patterns
    )


def _loose(name: str) -> str:
    return name.lower().replace("-", "_")


def allows_commands(rule: Rule, entry: Entry) -> bool:
    return not rule.restricts and entry.argument == "command" == SUBJECTS.get(entry.tool)


def conditions(tool: str, rule: Rule, entry: Entry, allowed: Globs, widely: bool) -> Conditions:
    """Widely, the rule also stands for whatever else its writer may have meant."""
    found: Conditions = []
    for written, patterns in rule.match.items():
        name = argument_meant(tool, written, widely and tool == entry.tool)
        found.append((name, for_globs(name, patterns, rule.restricts, widely)))
    if allows_commands(rule, entry):
        own = command_globs(entry.pattern, False)
        found.append(
            ("command", for_chain(entry.pattern, own + allowed if rule.match else allowed))
        )
    elif entry.argument:
        test = for_entry(entry, widely or entry.argument == "command" == SUBJECTS.get(tool))
        if tool == "Bash" and entry.tool in ("Read", "Edit"):
            test = functools.partial(
                Argument.may_open, path_test=test, writing=entry.tool == "Edit"
            )
        if tool == "Glob" and entry.is_about_subject and not widely:
            found.append(("pattern", stays_inside))
        found.append((SUBJECTS[tool] if entry.is_about_subject else entry.argument, test))
    return found


@functools.lru_cache(maxsize=1024)
def argument_meant(tool: str, written: str, any_path: bool) -> str:
    """With `any_path`, `path` and `file_path` both stand for whichever of them the tool has."""
    if (
        any_path
        and SUBJECTS.get(tool) in PATH_ARGUMENTS
        and fold(written) in map(fold, PATH_ARGUMENTS)
    ):
        return SUBJECTS[tool]
    return argument_of(tool, tidy(written))


def is_for(wanted: PrincipalPattern | None, principal: Principal, loosely: bool) -> bool:
    """Loosely, neither case nor padding counts, and commas separate patterns."""
    if wanted is None:
        return True
    has = principal.attributes
    alike = {fold(name): value for name, value in has.items()} if loosely else {}
    parts = [(principal.user, wanted.user), (principal.tenant, wanted.tenant)]
    return all(
        patterns is None or _has(value, patterns, loosely)
        for value, patterns in [
            *parts,
            *((has.get(k, alike.get(fold(k))), v) for k, v in wanted.attributes.items()),
        ]
    )


def _has(value: object, patterns: tuple[str, ...], loosely: bool) -> bool:
    """Whether a value matches. A list, such as a user's groups, does if any of its items does."""
    values = value if isinstance(value, list) else [value]
    texts = [text for text in map(spell, values) if text is not None]
    pairs = [(text, pattern) for text in texts for pattern in patterns]
    if loosely:
        pairs += [
            (tidy(text).casefold(), tidy(item).casefold())
            for text, pattern in pairs
            for item in items(pattern.replace("|", ","))
        ]
    return any(fnmatchcase(text, pattern) for text, pattern in pairs)
