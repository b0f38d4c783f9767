"""The flags that several commands share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import imports
from orchestrator.errors import ConfigError, OrchestratorError

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig

Command = Callable[..., None]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
budget_option = click.option(
    "--budget", type=float, metavar="USD", help="The most that it may spend."
)
run_argument = click.argument("run", default="last")
workspace_option = click.option(
    "--workspace",
    metavar="DIR|URL[#REF]",
    type=click.Path(readable=False),
    help="The folder or git URL to copy in. It is never written to. Default: start empty.",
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


def with_runs(command: Command) -> Command:
    """Add `--config`, and give a command that only looks at runs a `store` argument."""

    @_config_file
    @functools.wraps(command)
    def wrapper(config_file: str | None, **arguments: Any) -> None:
        with imports.uncollected():
            from orchestrator.config import sources
            from orchestrator.config.records import RecordsSettings
            from orchestrator.records.reader import RunReader

            # With no setting to check, the models of the other sections need not be built.
            settings = _load(config_file).records if sources.any_given(config_file) else None
            command(store=RunReader(settings or RecordsSettings()), **arguments)

    return wrapper


def with_sandbox_config(command: Command) -> Command:
    """Like `with_config`, with the flags of the commands that start a sandbox.

    A command with a `resumed` argument also gets the settings that were particular to that run.
    """

    @_config_file
    @click.option("--runtime", metavar="NAME", help="The container runtime: runsc for gVisor.")
    @click.option("--image", metavar="NAME", help="An image made by `image build`.")
    @click.option("--timeout", metavar="TIME", help="How long a run may last, such as 45m.")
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
        timeout: str | None,
        hosts: tuple[str, ...],
        **arguments: Any,
    ) -> None:
        given = {"runtime": runtime, "image": image, "limits": timeout and {"timeout": timeout}}
        flags = {key: value for key, value in given.items() if value}
        config = _load(config_file, **flags)
        if arguments.get("resumed"):
            config = _inherit(config, arguments["resumed"], config_file, flags)
        if hosts:
            allowed = [*config.network.allow, *hosts]
            config = config.changed(network={"mode": "proxy", "allow": allowed})
        command(config=config, **arguments)

    return wrapper


def with_run_config(command: Command) -> Command:
    """`with_sandbox_config`, and the flags of every command that starts a run from a shell."""
    return with_sandbox_config(with_include(with_variables(_with_publish(command))))


def capped(config: SandboxConfig, budget: float | None) -> SandboxConfig:
    """With the value of `budget_option`."""
    return config if budget is None else config.changed(budget={"run_usd": str(budget)})


def with_variables(command: Command) -> Command:
    """Add `--env`, below `with_sandbox_config`."""

    @click.option(
        "--env",
        "variables",
        metavar="NAME[=VALUE]",
        multiple=True,
        help="Set this variable inside; with no value, to the host's. May be repeated.",
    )
    @functools.wraps(command)
    def wrapper(config: SandboxConfig, variables: tuple[str, ...], **arguments: Any) -> None:
        from orchestrator.cli import output
        from orchestrator.guard.variables import looks_secret

        every = config.environment.variables | dict(map(_variable, variables))
        if variables:
            config = config.changed(environment={"variables": every})
        every |= config.environment.run_variables
        if suspects := [name for name, value in every.items() if looks_secret(name, value)]:
            output.note(
                f"{', '.join(suspects)} looks like a secret. The agent can read it, and the run's "
                "folder keeps it for `resume`. A real one belongs in a network rule's credential.",
                "yellow",
            )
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


def _with_publish(command: Command) -> Command:
    """Add `--publish`, below `with_sandbox_config`."""

    @click.option(
        "--publish",
        metavar="[HOST_PORT:]PORT",
        multiple=True,
        help="Offer this port of the sandbox on the host's loopback. May be repeated.",
    )
    @functools.wraps(command)
    def wrapper(config: SandboxConfig, publish: tuple[str, ...], **arguments: Any) -> None:
        if publish:  # a port that is named again moves
            given = config.changed(network={"publish": publish}).network.publish
            moved = {pair.split(":")[1] for pair in given}
            kept = [pair for pair in config.network.publish if pair.split(":")[1] not in moved]
            config = config.changed(network={"publish": [*dict.fromkeys([*kept, *given])]})
        command(config=config, **arguments)

    return wrapper


def with_task(command: Command) -> Command:
    """Add the flags for `[task]` that `batch` shares with `run`, below `with_sandbox_config`."""

    @click.option("--model", metavar="NAME", help="Default: Claude Code's own choice.")
    @click.option(
        "--mcp-config", metavar="FILE", help="Give the agent the MCP servers in this file."
    )
    @click.option(
        "--user-settings/--no-user-settings",
        default=None,
        help="Bring your own CLAUDE.md, skills, agents and commands.",
    )
    @click.option(
        "--verify", metavar="CMD", help="A shell command to run on the patch, in a fresh sandbox."
    )
    @click.option(
        "--protect",
        metavar="GLOB",
        multiple=True,
        help="Verify with these paths as they went in. May be repeated.",
    )
    @functools.wraps(command)
    def wrapper(config: SandboxConfig, mcp_config: str | None, **arguments: Any) -> None:
        plain = "model", "setup", "check", "verify", "max_turns"
        task = {key: arguments.pop(key, None) for key in plain}
        if more := arguments.pop("protect"):  # an empty one drops those before it
            globs = list(dict.fromkeys([*config.task.protect, *more]))
            task["protect"] = globs[globs.index("") + 1 :] if "" in globs else globs
        task["mcp_config"] = mcp_config and os.path.abspath(mcp_config)
        given = {key: value for key, value in task.items() if value is not None}
        if (own := arguments.pop("user_settings")) is not None:
            config = config.changed(user_settings=own)
        command(config=config.changed(task=given), **arguments)

    return wrapper


def with_recording(command: Command) -> Command:
    """Add `--record` and `--replay`, below `with_sandbox_config`."""

    @click.option("--record", metavar="FILE", help="Write the model's replies to this file.")
    @click.option("--replay", metavar="FILE", help="Answer from this file, with no key or cost.")
    @functools.wraps(command)
    def wrapper(config: SandboxConfig, **arguments: Any) -> None:
        files = {name: arguments.pop(name) for name in ("record", "replay")}
        if any(file is not None for file in files.values()):  # so no setting makes a replay cost
            config = config.changed(recording=files)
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
    with imports.uncollected():
        from orchestrator.config import SandboxConfig

        return SandboxConfig.load(file, **overrides)


def _inherit(
    config: SandboxConfig, run: str, file: str | None, flags: dict[str, Any]
) -> SandboxConfig:
    from orchestrator.cli import output
    from orchestrator.config import sources
    from orchestrator.records.runs import RunStore
    from orchestrator.run import inheritance

    try:
        record = (store := RunStore(config.records)).find(run)
        while before := inheritance.gives_way_to(record):
            record = store.find(before)
    except OrchestratorError:
        return config  # the run says so, in the form that was asked for
    if inherited := inheritance.of(record):
        keys = ", ".join(inheritance.keys_of(inherited))
        output.note(f"Going on with the settings of run {record.id}: {keys}.")
    return sources.load(type(config), file, flags, inherited)


def _variable(given: str) -> tuple[str, str]:
    name, has_value, value = given.partition("=")
    if not has_value and name not in os.environ:
        raise ConfigError(f"--env {name} has no value, and the host has none. Write NAME=VALUE.")
    return name, value if has_value else os.environ[name]
