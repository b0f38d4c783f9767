"""The `[[host_servers]]` tables: stdio MCP servers that run on the host.

Only settings can name one. A mark in a file like .mcp.json would let a repository do it.
"""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from orchestrator.config.base import Section
from orchestrator.config.credential import CredentialSource
from orchestrator.config.environment import AnyVariables, Text, VariableName


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", name):
        raise ValueError('use ASCII letters, digits, "-" and single "_" between them')
    return name


def _whole(path: str) -> str:
    if not path.startswith(("/", "~/")):
        raise ValueError("give an absolute path, or one that starts with ~/")
    return path


class HostServer(Section):
    """A stdio MCP server that runs on the host, with your rights. Every agent gets its tools."""

    name: Annotated[str, AfterValidator(_name)]
    """Its tools are called `mcp__NAME__TOOL`."""
    command: tuple[Text, ...] = Field(min_length=1)
    """A program and its arguments, with no shell. None may be a file of the workspace."""
    cwd: Annotated[Text, AfterValidator(_whole)] | None = None
    """The folder that it starts in. Unset: an empty one."""
    variables: AnyVariables = Field(default_factory=dict)
    """Those that are no secret. It also gets the host's for paths, locale, proxy and CAs."""
    credentials: dict[VariableName, CredentialSource] = Field(default_factory=dict)
    """Its secret variables, each with its source, such as `{ TOKEN = { env = "MY_TOKEN" } }`."""
