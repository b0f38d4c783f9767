"""`spawn`: stands in for the `claude` process on stdio, for an SDK in another language."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import (
    with_include,
    with_principal,
    with_sandbox_config,
    workspace_option,
)

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.principal import Principal


@click.command()
@click.argument("arguments", nargs=-1, required=True)
@workspace_option
@click.option(
    "--env",
    "names",
    metavar="NAME",
    multiple=True,
    help="Pass this variable in. Others stay out, but for the SDK's own. May be repeated.",
)
@with_sandbox_config
@with_include
@with_principal
def spawn(
    config: SandboxConfig,
    principal: Principal,
    workspace: str | None,
    names: tuple[str, ...],
    arguments: tuple[str, ...],
) -> None:
    """Act as the claude process for the TypeScript SDK. Its ARGUMENTS go behind --."""
    from orchestrator.cli.bridge import bridge
    from orchestrator.cli.loop import until_interrupted
    from orchestrator.run.plan import RunRequest, workspace_folder

    asked = RunRequest(config, workspace_folder(workspace), principal, drop_in=True)
    sys.exit(until_interrupted(bridge(asked, arguments, names)))
