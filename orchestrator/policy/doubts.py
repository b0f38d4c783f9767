"""Finds settings that load but will hardly do what they say, each with the nearest that would.

None is refused, since a newer Claude Code or an MCP server may have what looks like a slip.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from orchestrator.config import spelling
from orchestrator.config.policy import PolicySettings, PrincipalPattern, Redaction, Rule
from orchestrator.config.spelling import choices, fold, glob_for_regex, is_slip, items, nearest
from orchestrator.config.tools import (
    ARGUMENTS,
    PATH_ARGUMENTS,
    REMOVED,
    SUBJECTS,
    TOOLS,
    ToolPattern,
    argument_meant,
)
from orchestrator.guard.policy.arguments import also_meant
from orchestrator.guard.policy.redaction import VARIABLE
from orchestrator.guard.policy.rules import is_for, names_tool
from orchestrator.guard.verdict import STRICTEST_FIRST, Decision
from orchestrator.layout import HOME, WORKSPACE
from orchestrator.policy import shell
from orchestrator.principal import Principal

Tools = Mapping[str, Collection[str]]
"""One server's tools, as mcp__SERVER__TOOL, each with the arguments that its schema names."""

_HOST_PATH = re.compile(rf"(?!/?{HOME}\b)(?:/+(?:Users|home)/[^*/]|/*[A-Za-z]:[\\/]|/+mnt/[a-z]/)")
_COMMAND_LIST = re.compile(r"(?<=\*)\s*,\s*(?=\w)")


def of_rules(settings: PolicySettings, principal: Principal) -> Iterator[str]:
    lenient = settings.rules and not any(rule.restricts for rule in settings.rules)
    if lenient and "default" not in settings.model_fields_set:
        yield 'Every policy rule allows, and so does the default. Set policy.default = "deny".'
    named = {entry.tool for rule in settings.rules for entry in rule.entries}
    blankets = [
        (number, rule.decision, entry.tool)
        for number, rule in enumerate(settings.rules, 1)
        if rule.restricts and not (rule.match or rule.principal)
        for entry in rule.entries
        if not entry.argument
    ]
    for number, rule in enumerate(settings.rules, 1):
        tools = tuple(rule.entries)
        found = [
            *_of_text(tools, tuple(rule.match.items()), rule.restricts),
            *(
                f"Claude Code no longer has {tool}. {REMOVED[tool]} does its work, so name that."
                for tool, _, _ in tools
                if tool in REMOVED and rule.restricts and REMOVED[tool] not in named
            ),
            *_of_rank(rule, blankets),
            *(_of_principal(rule.principal, principal, rule.restricts) if rule.principal else ()),
        ]
        yield from (f"Policy rule {number}: {doubt}" for doubt in dict.fromkeys(found))


@functools.lru_cache(maxsize=2**14)
def _of_text(
    entries: tuple[ToolPattern, ...],
    match: tuple[tuple[str, tuple[str, ...]], ...],
    restricts: bool,
) -> list[str]:
    found = [
        doubt for entry in entries for doubt in (of_tool(entry.tool), _of_entry(entry, restricts))
    ]
    tools = [entry.tool for entry in entries if entry.tool not in REMOVED]
    for written, patterns in match:
        meant = {tool: argument_meant(tool, written, restricts) for tool in tools}
        found += [of_argument(tool, name) for tool, name in meant.items()]
        name = next(iter(meant.values()), written)
        found += [_of_glob(name, pattern, restricts) for pattern in patterns]
        if restricts and name == "command" and "Bash" in tools:
            found += [
                f"{pattern!r} misses the same command with more arguments. Write "
                f"tool = 'Bash({pattern.strip()} *)', or 'Bash({pattern.strip()})' if you mean it."
                for pattern in patterns
                if re.fullmatch(r"[\w ./-]+", pattern)
            ]
    return [doubt for doubt in found if doubt]


def of_argument(tool: str, name: str) -> str | None:
    if name in ARGUMENTS.get(tool, [name]):
        return None
    near, has = nearest(name, ARGUMENTS[tool]), ", ".join(ARGUMENTS[tool]) or "none"
    mend = f" Did you mean {near!r}?" if near else ""
    return f"{tool} has no argument {name!a}; it has {has}.{mend}"


def of_tool(tool: str) -> str | None:
    if tool.startswith(("mcp__", "*", "?", "[")) or tool in REMOVED:
        return None
    if any(fnmatchcase(known, tool) for known in (*TOOLS, "mcp__")):
        return None
    if "*" in tool and any(fnmatchcase(known, tool.title()) for known in TOOLS):
        return f"{tool!r} matches no tool that this release knows. Did you mean {tool.title()!r}?"
    if tool.lower().startswith("mcp"):
        return f"{tool!r} is no tool's name. Write mcp__SERVER__TOOL, with double underscores."
    near = "Bash" if fold(tool) in ("shell", "sh", "terminal") else nearest(tool, TOOLS)
    mend = f"Did you mean {near!r}?" if near else f"If it is an MCP tool, write 'mcp__*__{tool}'."
    return f"{tool!r} is no tool that this release knows. {mend}"


def _of_entry(entry: ToolPattern, restricts: bool) -> str | None:
    tool, name, pattern = entry
    if not entry.is_about_subject:
        return None
    before, colon, after = pattern.partition(":")
    if colon and after != "*" and any(is_slip(before, each) for each in ARGUMENTS.get(tool, ())):
        return of_argument(tool, before)
    if name in PATH_ARGUMENTS:
        return _of_glob(name, pattern, restricts)
    meant = _as_glob(name, pattern)
    if name == "command" and ":*" in pattern[:-2]:
        meant = pattern.replace(":*", "*")
    if meant:
        return f"in {tool}({pattern}), only * is special. Did you mean {_quoted(meant)}?"
    if name == "command" and not restricts and "*" in pattern and len(shell.certain(pattern)) != 1:
        return f"{tool}({pattern}) allows nothing, as each plain command is judged alone. Split it."
    return None


def _of_glob(name: str, pattern: str, restricts: bool) -> str | None:
    if name in PATH_ARGUMENTS and _HOST_PATH.match(pattern):
        return (
            f"{pattern!r} is a path of the host. In the sandbox the project is {WORKSPACE} and "
            "the home folder is ~, so write it from one of those."
        )
    if re.fullmatch(r"(\w+)\(.+\)", pattern) and pattern.partition("(")[0] in SUBJECTS:
        return f"{pattern!r} is read as a glob here. Write tool = {pattern!r}, with no match."
    meant = _as_glob(name, pattern)
    if name == "url" and re.match(r"(domain:)?[\w-]+\.[\w.-]+(/|\*?$)", pattern):
        meant = "*://" + pattern.removeprefix("domain:").rstrip("/*") + "/*"
    if meant:
        return (
            f"{pattern!r} is read as one glob for the whole {name}. Did you mean {_quoted(meant)}?"
        )
    if not restricts and (others := also_meant(name, pattern)):
        return f"{pattern!a} allows only what is spelt just so. Did you mean {_quoted(*others)}?"
    return None


def _as_glob(name: str, pattern: str) -> str | None:
    """What a regular expression, or several commands in one string, would be as a glob."""
    if glob := glob_for_regex(pattern):
        return glob
    if name == "command":
        if re.fullmatch(r"\w+ [\w -]*\w\.\*|\.\*\w.*", pattern):
            return pattern.replace(".*", "*")
        parts = [part.strip() for part in pattern.split("|")]
        if len(parts) > 1 and len({part.partition(" ")[0] for part in parts}) == 1:
            return "{" + ",".join(parts) + "}"
        if _COMMAND_LIST.search(pattern):
            return "{" + ",".join(items(pattern)) + "}"
    return None


def _quoted(*globs: str) -> str:
    found = [choice for glob in globs for choice in choices(glob)]
    return repr(found if len(found) > 1 else found[0])


def _of_rank(rule: Rule, blankets: list[tuple[int, Decision, str]]) -> Iterator[str]:
    """Firewalls let the first or the narrowest rule win, and people bring that habit."""
    stricter = STRICTEST_FIRST[: STRICTEST_FIRST.index(rule.decision)]
    for number, decision, pattern in blankets if rule.entries else ():
        if decision in stricter and all(fnmatchcase(e.tool, pattern) for e in rule.entries):
            yield (
                f"it never decides, as rule {number} covers all its calls and {decision} beats "
                f'{rule.decision} in any order. Write policy.default = "{decision}" instead.'
            )


def _of_principal(wanted: PrincipalPattern, principal: Principal, restricts: bool) -> Iterator[str]:
    if is_for(wanted, principal, restricts):
        return
    if is_for(wanted, principal, True):
        yield f"it is not for {principal} only because of case, spaces or commas. Spell it exactly."
    for name in wanted.attributes.keys() - principal.attributes.keys():
        for has in principal.attributes:
            if is_slip(fold(name), fold(has)):
                yield f"the principal has no attribute {name!r}. Did you mean {has!r}?"


def of_catalogue(settings: PolicySettings, tools: Tools) -> Iterator[str]:
    """Compares the rules that restrict with the tools that a host's MCP server really has."""
    for number, rule in enumerate(settings.rules, 1):
        for entry in rule.entries if rule.restricts else ():
            if not any(_aims_at(entry.tool, tool) for tool in tools):
                continue
            covered = [tool for tool in tools if names_tool(entry.tool, tool, widely=True)]
            if not covered:
                near = nearest(entry.tool, tools, 0)
                yield f"Policy rule {number}: {entry.tool} matches no tool. Did you mean {near!r}?"
            has = [name for tool in covered for name in tools[tool]]
            for name in filter(None, [*rule.match, entry.argument]) if has else ():
                if fold(name) not in map(fold, has):
                    yield (
                        f"Policy rule {number}: {entry.tool} has no argument {name!a}. "
                        f"Did you mean {nearest(name, has, 0)!r}?"
                    )


def _aims_at(written: str, tool: str) -> bool:
    """Whether it names this tool or its server, but for a letter or an underscore."""
    if not written.startswith("mcp__"):
        return False
    named, server = (fold(name.split("__")[1]) for name in (written, tool))
    return named == server or is_slip(named, server) or fold(written) == fold(tool)


def of_redaction(wanted: Redaction, variables: Collection[str]) -> Iterator[str]:
    """No warning repeats a pattern or a value: it may hold a secret."""
    for number, meant in enumerate(map(spelling.regex_meant, wanted.patterns), 1):
        it = f"Pattern {number} of policy.redact"
        # Without its slashes or spaces, a pattern such as /\w+/ would take out every word.
        if spelling.SLASHED.fullmatch(meant):
            yield f"{it} matches only between slashes. Take them off, or write [/] if you mean it."
        elif meant != meant.strip(" "):
            yield f"{it} matches only next to a space. Take it off, or write [ ] if you mean it."
        elif re.fullmatch(r"[\w =:-]*[\w=:-]\*", meant):
            yield f"{it} is no glob: its * repeats one character. Write \\S+ in place of the *."
        elif re.search(r"^(\(\?i\))?\^|[^\\]\$$", meant) and "(?m" not in meant:
            yield f"{it} has ^ or $, which match only at the ends of a whole result. Write \\b."
    for number, value in enumerate(wanted.values, 1):
        if VARIABLE.sub(r"\1", value.get_secret_value().strip()) in variables:
            yield f"Value {number} of policy.redact is a variable's name. Move it to `env`."
