"""`--devcontainer`: take the environment from the workspace, say what is left out, ask to build."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.options import Command
from orchestrator.errors import ConfigError
from orchestrator.text import one_line, some

if TYPE_CHECKING:
    from orchestrator.backends.docker.dockerfile import Recipe
    from orchestrator.config import SandboxConfig

_RISK = (
    "The build is outside the sandbox: it pulls with your registry logins, and runs code that the "
    "workspace chose as root in an ordinary container, with no limits, your network, and your "
    "proxy's address and password"
)


def with_devcontainer(command: Command) -> Command:
    """Add `--devcontainer`, below every decorator that changes `config`, so that those win."""

    @click.option(
        "--devcontainer",
        is_flag=True,
        help="Take the environment from the workspace's devcontainer.json.",
    )
    @click.option(
        "--devcontainer-file",
        metavar="FILE",
        help="As --devcontainer, from this file of the workspace.",
    )
    @click.option(
        "--allow-build",
        is_flag=True,
        help="Build the dev container's image, outside the sandbox, without asking.",
    )
    @functools.wraps(command)
    def wrapper(
        config: SandboxConfig,
        devcontainer: bool,
        devcontainer_file: str | None,
        allow_build: bool,
        **arguments: Any,
    ) -> None:
        if devcontainer or devcontainer_file:
            try:
                config = _configured(config, arguments, devcontainer_file, allow_build)
            except OSError as error:
                what = one_line(str(error.filename), 200)
                raise ConfigError(
                    f"The dev container needs {what}: {error.strerror}. Check that path."
                ) from None
        elif allow_build:
            raise ConfigError("--allow-build is for a dev container's image. Add --devcontainer.")
        command(config=config, **arguments)

    return wrapper


def _configured(
    config: SandboxConfig, arguments: Mapping[str, Any], file: str | None, allowed: bool
) -> SandboxConfig:
    from orchestrator.project import devcontainer, devcontainer_context
    from orchestrator.run.plan import on_disk, workspace_of
    from orchestrator.workspace.nofollow import open_folder

    if not (named := workspace_of(arguments["workspace"])):
        raise ConfigError("--devcontainer reads a file of the workspace. Add --workspace DIR.")
    with on_disk(named, config) as folder, open_folder(folder) as root:
        path = devcontainer.named(root, folder, file) if file else devcontainer.find(root)
        taken = devcontainer.read(root, path, has_image=bool(config.image))
        output.note(f"Using {one_line(path)}.")
        if taken.start and arguments.keys().isdisjoint(["prompt", "arguments"]):
            taken.start, taken.left_out["postStartCommand"] = [], "it runs only before an agent"
        yours = dict.fromkeys(devcontainer.overridden(taken, config), "your own setting is used")
        _name_left_out(taken.left_out | yours)
        config = devcontainer.applied(taken, config)
        if taken.base is None:
            return config
        if config.backend != "docker":
            raise ConfigError(
                f"The {config.backend} back end cannot build the dev container's image. "
                f"With Docker, {devcontainer.OWN_IMAGE}."
            )
        whose = repr([str(folder.resolve()), arguments.get("tenant")])
        if isinstance(taken.base, str):
            what = f"the image {taken.base}"
            return config.changed(image=_image(taken.base, whose, what, allowed))
        with devcontainer_context.recipe(root, folder, taken.base, config) as recipe:
            what = one_line(taken.base.dockerfile, 200)
            what += f" (from {some(recipe.images)})" if recipe.images else ""
            return config.changed(image=_image(recipe, whose, what, allowed))


def _name_left_out(reasons: Mapping[str, str]) -> None:
    keys: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        keys.setdefault(reason, []).append(one_line(key, 80))
    for reason, names in keys.items():
        output.note(f"Left out {', '.join(names)}: {one_line(reason, 200)}.", "yellow")


def _image(base: str | Recipe, whose: str, what: str, allowed: bool) -> str:
    from orchestrator.backends.docker import dockerfile
    from orchestrator.backends.docker.engine import connect

    engine = connect()
    if name := dockerfile.made(engine, base, whose):
        return name
    warning = f"The dev container needs a build of {what}. {_RISK}."
    mend = "Add --allow-build if you trust it, or use an image of your own with --image."
    if not (allowed or (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())):
        raise ConfigError(f"{warning} {mend}")
    output.note(warning, "yellow")
    if not (allowed or click.confirm("Build it?", err=True)):
        raise ConfigError(f"The dev container's image was not built. {mend}")
    return dockerfile.make(engine, base, whose)
