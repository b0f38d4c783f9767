"""`image build`."""

import click


@click.group()
def image() -> None:
    """Manage the sandbox image."""


@image.command()
@click.option("--base", metavar="IMAGE", help="Add what a sandbox needs to this image of yours.")
@click.option("--tag", metavar="NAME", help="Give the result this name too.")
@click.option("--fresh", is_flag=True, help="Build again, with today's packages.")
@click.option(
    "--package", "packages", metavar="NAME", multiple=True, help="Add this Debian package too."
)
def build(base: str | None, tag: str | None, fresh: bool, packages: tuple[str, ...]) -> None:
    """Build the image unless the engine has it, and print its name."""
    from orchestrator.backends.docker import build, engine
    from orchestrator.cli import output
    from orchestrator.config import SandboxConfig

    checked = SandboxConfig().changed(environment={"packages": packages}).environment.packages
    output.result(build.build(engine.connect(), base, tag, fresh, checked))
