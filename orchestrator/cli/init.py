"""`init`: writes a commented config file or one for a project, or prints the JSON Schema."""

import click

from orchestrator.cli import output
from orchestrator.errors import ConfigError


@click.command()
@click.argument("file", type=click.Path(readable=False), required=False)
@click.option(
    "--workspace",
    metavar="DIR|URL",
    help="Write this project's set-up steps and check instead. Default file: ./orchestrator.toml.",
)
@click.option("--schema", is_flag=True, help="Print the config's JSON Schema instead.")
def init(file: str | None, workspace: str | None, schema: bool) -> None:
    """Write a commented config file. Default: your own, which every run reads."""
    import shlex
    from pathlib import Path

    from orchestrator.config import reference
    from orchestrator.config.paths import user_config_file

    if schema:
        click.echo(reference.schema(), nl=False)
        return
    if workspace is None:
        path = Path(file).expanduser() if file else user_config_file()
        text, advice = reference.template(), " Use it with --config." if file else ""
    else:
        from orchestrator.config.root import SandboxConfig
        from orchestrator.project.draft import draft
        from orchestrator.run.plan import on_disk, workspace_of

        path = Path(file or "orchestrator.toml").expanduser()
        config = SandboxConfig.load()
        with on_disk(workspace_of(workspace) or Path(), config) as folder:
            text = draft(folder, config.workspace)
        advice = f" Read it, then use it with --config {shlex.quote(str(path))}."
        if path.resolve().is_relative_to(folder.resolve()):
            advice += (
                " It is in the workspace, where a patch or a pull can change it, and a config can "
                "run commands on this host: move it out, or review every change to it."
            )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as handle:
            handle.write(text)
    except FileExistsError:
        raise ConfigError(f"{path} exists, and was left as it is. Name another file.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    output.note(f"Wrote {path}.{advice}")
