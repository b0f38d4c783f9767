"""`policy check`: a dry run of the rules."""

from __future__ import annotations

import json
import sys
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, with_config, with_principal
from orchestrator.errors import ConfigError, Status
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.guard.policy.call import ToolCall
    from orchestrator.guard.verdict import Verdict
    from orchestrator.policy.policy import Policy
    from orchestrator.principal import Principal


@click.group()
def policy() -> None:
    """Try the policy without running anything."""


@policy.command()
@click.argument("tool")
@click.argument("arguments", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("--input", "whole", metavar="JSON", help="The call's arguments as a JSON object.")
@click.option(
    "--attribute",
    "attributes",
    metavar="NAME=VALUE",
    multiple=True,
    help="An attribute of the user. May be repeated.",
)
@json_flag
@with_principal
@with_config
def check(
    config: SandboxConfig,
    principal: Principal,
    tool: str,
    arguments: tuple[str, ...],
    whole: str | None,
    attributes: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say which rule decides a call, and why. Exits with 1 if the call is denied.

    The decision service is asked too, if there is one.

    \b
    orchestrator policy check Bash command="git push origin main"
    orchestrator policy check "Read(.env)"
    """
    import anyio

    from orchestrator.policy.policy import Policy

    principal = principal.model_copy(update={"attributes": _pairs(attributes)})
    call = _call(tool, _object(whole) | _pairs(arguments))
    judge = Policy(config.policy, principal)
    verdict, matches = anyio.run(_decide, judge, call), list(judge.rules.matches(call))
    if as_json:
        first, *matched = (
            {"decision": each.decision, "reason": each.reason, "by": each.by}
            for each in (verdict, *matches)
        )
        output.print_json(first | {"matched": matched})
    else:
        output.result(one_line(f"{verdict.decision} ({verdict.by}): {verdict.reason}"))
        for match in matches:
            role = "decides" if match == verdict else "also matches"
            if number := match.by.partition("rule ")[2]:
                rule = config.policy.rules[int(number) - 1]
                shown = rule.model_dump(exclude_defaults=True, exclude={"reason"})
                output.result(f"  {match.by} {role}: {json.dumps(shown, ensure_ascii=False)}")
    if verdict.decision == "deny":
        sys.exit(Status.FAILED.exit_code)


def _call(tool: str, arguments: dict[str, Any]) -> ToolCall:
    """The call as Claude Code would make it: a verdict on any other spelling would mislead."""
    from orchestrator.config.spelling import warn
    from orchestrator.config.tools import argument_of, entries
    from orchestrator.guard.policy.call import ToolCall
    from orchestrator.policy.doubts import of_argument, of_tool

    try:
        (name, subject, value), *others = entries(tool)
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
    if others:
        raise ConfigError(f"{tool!r} names several tools. Try one call at a time.")
    given = {subject: f"https://{value}/" if subject == "url" else value} if subject else {}
    given |= {argument_of(name, key): each for key, each in arguments.items()}
    for doubt in filter(None, [of_tool(name), *(of_argument(name, key) for key in given)]):
        warn(f"The call: {doubt}")
    return ToolCall(name, given)


async def _decide(judge: Policy, call: ToolCall) -> Verdict:
    async with aclosing(judge):
        return await judge.decide(call)


def _pairs(items: tuple[str, ...]) -> dict[str, Any]:
    """A name that is given twice has a list for its value."""
    values: dict[str, list[str]] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not (equals and name.replace("-", "_").isidentifier()):
            raise ConfigError(f'{item!r} is not NAME=VALUE. Write it like command="git push".')
        values.setdefault(name, []).append(value)
    return {name: given if len(given) > 1 else given[0] for name, given in values.items()}


def _object(text: str | None) -> dict[str, Any]:
    from orchestrator.guard.strict_json import parse_object

    try:
        return parse_object(text.encode()) if text else {}
    except ValueError as error:
        raise ConfigError(f"--input is not usable: {error}.") from None
