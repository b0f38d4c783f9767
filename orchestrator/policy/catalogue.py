"""Compares the rules that restrict with the tools that a host's MCP server really has. Pure."""

from collections.abc import Collection, Iterator, Mapping

from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import fold, is_slip, nearest
from orchestrator.guard.policy.scope import covers

Tools = Mapping[str, Collection[str]]
"""One server's tools, as mcp__SERVER__TOOL, each with the arguments that its schema names."""


def misses(settings: PolicySettings, tools: Tools) -> Iterator[str]:
    for number, rule in enumerate(settings.rules, 1):
        for entry in rule.entries if rule.restricts else ():
            if not any(_aims_at(entry.tool, tool) for tool in tools):
                continue
            covered = [tool for tool in tools if covers(tool, entry, rule.decision)]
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
