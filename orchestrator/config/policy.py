"""The `[policy]` section: which tool calls go ahead, and what their results may not show."""

from contextlib import suppress
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from orchestrator.config.base import MIB, Duration, Names, OneOrMore, Section, Size
from orchestrator.config.spelling import regex_meant, warn
from orchestrator.config.tools import ToolPattern, entries

Decision = Literal["allow", "deny", "ask"]


def _as_patterns(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item).lower() if isinstance(item, bool | int) else item for item in items]


Patterns = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(_as_patterns, json_schema_input_type=str | bool | int | list[str | int]),
]
"""One glob pattern, or a list of which any may match."""


class PrincipalPattern(Section):
    """Whom a rule is for. Every part that is given must match."""

    user: Patterns | None = None
    """The user's name."""
    tenant: Patterns | None = None
    """The tenant's name. A run with no tenant matches no pattern."""
    attributes: dict[str, Patterns] = Field(default_factory=dict)
    """Attributes by name. A principal without the attribute matches no pattern."""


class Rule(Section):
    """One rule. Of those that match a call, deny beats ask and ask beats allow."""

    tool: Patterns
    """A tool, such as "Bash" or "mcp__crm__*", or a Claude Code rule such as "Bash(git push *)"."""
    match: dict[str, Patterns] = Field(default_factory=dict)
    """Patterns for the call's arguments, by name. All must match."""
    principal: PrincipalPattern | None = None
    """Whom the rule is for. Unset: everyone."""
    decision: Decision
    """What happens to a call that matches."""
    reason: str | None = None
    """Told to the agent, and to the person who is asked, and written to the audit trail."""

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        """A slip in a rule that allows does no harm, unless it was to be an exception."""
        for text in self.tool:
            try:
                entries(text)
            except ValueError as error:
                if self.restricts or "(!" in text:
                    raise
                warn(f"A policy rule allows nothing: {error}.")
        return self

    @property
    def entries(self) -> list[ToolPattern]:
        found: list[ToolPattern] = []
        for text in self.tool:
            with suppress(ValueError):
                found += entries(text)
        return found

    @property
    def restricts(self) -> bool:
        return self.decision != "allow"


class ServiceAuth(Section):
    """The header that identifies this host to the decision service."""

    env: str
    """The host's variable that holds the secret."""
    header: str = Field(default="Authorization", pattern=r"^[A-Za-z0-9_-]+$")
    """The header's name."""
    template: str = Field(default="Bearer {}", pattern=r"^[ -~]*\{\}[ -~]*$")
    """The header's value, with {} where the secret goes."""


class Redaction(Section):
    """What is taken out of tool results and kept out of the records."""

    env: Annotated[tuple[str, ...], Names] = ()
    """Variables of the host whose values are secret. One that is unset is an error."""
    values: Annotated[tuple[SecretStr, ...], OneOrMore] = ()
    """Secret values, for programs that fetch them. In a file, prefer `env`."""
    patterns: Annotated[tuple[str, ...], OneOrMore] = ()
    """Regular expressions in RE2 syntax, which has no look-around and no back-references."""

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for number, pattern in enumerate(patterns, 1):
            if fault := _fault_in(pattern):
                raise ValueError(f"pattern {number} {fault}")
        return patterns

    @property
    def expressions(self) -> list[str]:
        """The patterns, and whatever else they were plainly meant as."""
        meant = [each for each in map(regex_meant, self.patterns) if each not in self.patterns]
        return [*self.patterns, *(each for each in meant if not _fault_in(each))]


def _fault_in(pattern: str) -> str | None:
    """It does not repeat the pattern, which may hold a secret."""
    import re2  # most runs have no pattern

    options = re2.Options()
    options.log_errors = False
    try:
        matches_nothing = re2.fullmatch(pattern, "", options)
    except re2.error as error:
        fault = error.args[0].decode(errors="replace").partition(":")[0]
        glob = "; it is no glob, so write \\S+ in place of *" * pattern.startswith("*")
        return f"is not valid RE2 syntax: {fault}{glob}"
    return "matches empty text; write + in place of *" if matches_nothing else None


class PolicySettings(Section):
    """Rules for tool calls, an external decision service, and redaction."""

    default: Decision = "allow"
    """The decision for a call that no rule matches."""
    rules: tuple[Rule, ...] = ()
    """The rules. Their order does not change a decision."""
    max_argument: Size = 1 * MIB
    """The longest argument, in characters, that rules look at. A longer one denies the call."""
    pdp_url: str | None = None
    """A decision service, asked about every call that the rules do not deny."""
    pdp_format: Literal["plain", "opa"] = "plain"
    """With "opa", Open Policy Agent's envelope: `input` around the request, `result` back."""
    pdp_auth: ServiceAuth | None = None
    """The header to send to the decision service."""
    pdp_timeout: Duration = 5
    """How long the decision service has for one call, retries included."""
    redact: Redaction = Redaction()

    @field_validator("pdp_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if "@" in parts.netloc:
                raise ValueError("it holds a user name or password; use policy.pdp_auth")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError('it is not a URL like "https://policy.example.com/decide"')
        return url

    @model_validator(mode="after")
    def _service_has_url(self) -> Self:
        if self.pdp_url is None and (self.pdp_auth or self.pdp_format != "plain"):
            raise ValueError("pdp_auth and pdp_format do nothing until pdp_url is set")
        return self
