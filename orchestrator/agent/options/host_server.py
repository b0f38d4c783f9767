"""Reads the entry of a stdio MCP server marked `"host": true`. Nothing of it goes inside."""

import os
import re
from dataclasses import dataclass, field

from orchestrator.errors import ConfigError
from orchestrator.guard.gate.protocol import Json
from orchestrator.guard.variables import looks_secret

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")  # as Claude Code reads them
# What any program needs. The model's key is not among them.
_INHERITED = re.compile(
    r"HOME|LOGNAME|USER|PATH|SHELL|TMPDIR|LANG|LC_\w+|XDG_\w+|(?i:(HTTPS?|NO)_PROXY)"
    r"|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE"
)


@dataclass(frozen=True)
class HostServerSpec:
    argv: list[str] = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    cwd: str | None
    secrets: list[str] = field(repr=False)


def read(option: str, entry: Json) -> HostServerSpec:
    secrets = []

    def expand(found: re.Match[str]) -> str:
        if (value := os.environ.get(found[1]) or found[2]) is None:
            raise ConfigError(f"{option} needs the variable {found[1]}, which is not set.")
        secrets.extend([value] * looks_secret(found[1], value))
        return value

    def text(value: object) -> str:
        if not isinstance(value, str | int | os.PathLike) or "\0" in str(value):
            raise ConfigError(f"{option}: its command, cwd, and each of its args and env are text.")
        return _VARIABLE.sub(expand, str(value))

    arguments, given = entry.get("args", []), entry.get("env", {})
    if entry.get("type", "stdio") != "stdio" or not entry.get("command"):
        raise ConfigError(f"{option}: only a stdio server, with a command, can run on the host.")
    if not (isinstance(arguments, list) and isinstance(given, dict)):
        raise ConfigError(f"{option}: args must be a list, and env a table.")
    argv = [text(word) for word in (entry["command"], *arguments)]
    variables = {name: text(value) for name, value in given.items()}
    flagged = [word.split("=", 1) for word in argv if word.startswith("-") and "=" in word]
    flagged += [
        [flag, word] for flag, word in zip(["", *argv], argv, strict=False) if flag[:1] == "-"
    ]
    for name, value in [*variables.items(), *flagged, *(("", word) for word in argv)]:
        secrets.extend([value] * looks_secret(name, value))
    usual = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    cwd = os.path.expanduser(text(entry["cwd"])) if "cwd" in entry else None
    return HostServerSpec(argv, usual | variables, cwd, secrets)
