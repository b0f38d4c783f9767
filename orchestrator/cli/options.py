"""The flags that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig

Command = Callable[..., None]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run_argument = click.argument("run", default="last")
workspace_option = click.option(
    "--workspace",
    metavar="DIR",
    type=click.Path(readable=False),
    help="The folder to copy in. It is never written to. Default: start empty.",
)

_config_file = click.option(
    "--config", "config_file", metavar="FILE", help="Read settings from this TOML file."
)


def with_config(command: Command) -> Command:
    """Add `--config`, and give the command a `config` argument."""

    @_config_file
    @functools.wraps(command)
    def wrapper(config_file: str | None, **arguments: Any) -> None:
        command(config=_load(config_file), **arguments)

    return wrapper


def with_sandbox_config(command: Command) -> Command:
    """Like `with_config`, with the flags of the commands that start a sandbox."""

    @_config_file
    @click.option("--runtime", metavar="NAME", help="The container runtime: runsc for gVisor.")
    @click.option("--image", metavar="NAME", help="An image made by `image build`.")
    @click.option(
        "--allow-host",
        "hosts",
        metavar="HOST[:PORT]",
        multiple=True,
        help="Turn the proxy on and let it reach this host. May be repeated.",
    )
    @functools.wraps(command)
    def wrapper(
        config_file: str | None,
        runtime: str | None,
        image: str | None,
        hosts: tuple[str, ...],
        **arguments: Any,
    ) -> None:
        flags = {key: value for key, value in [("runtime", runtime), ("image", image)] if value}
        config = _load(config_file, **flags)
        if hosts:
            allowed = [*config.network.allow, *hosts]
            config = config.changed(network={"mode": "proxy", "allow": allowed})
        command(config=config, **arguments)

    return wrapper


def with_include(command: Command) -> Command:
    """Add `--include`, below `with_sandbox_config`."""

    @click.option(
        "--include",
        metavar="GLOB",
        multiple=True,
        help="Also copy in these ignored or secret-looking files. May be repeated.",
    )
    @functools.wraps(command)
    def wrapper(config: SandboxConfig, include: tuple[str, ...], **arguments: Any) -> None:
        if include:
            config = config.changed(workspace={"include": [*config.workspace.include, *include]})
        command(config=config, **arguments)

    return wrapper


def with_principal(command: Command) -> Command:
    """Add `--user` and `--tenant`, and give the command a `principal` argument."""

    @click.option(
        "--user", envvar="ORCHESTRATOR_USER", help="Whom the run is for. Default: your login."
    )
    @click.option("--tenant", envvar="ORCHESTRATOR_TENANT", help="The user's organisation.")
    @functools.wraps(command)
    def wrapper(user: str | None, tenant: str | None, **arguments: Any) -> None:
        from orchestrator.principal import Principal

        command(principal=Principal.local(user=user, tenant=tenant), **arguments)

    return wrapper


def _load(file: str | None, **overrides: Any) -> SandboxConfig:
    from orchestrator.config import SandboxConfig

    return SandboxConfig.load(file, **overrides)
