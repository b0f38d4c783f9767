"""`index-credential`: how a rule gets a secret from the host's own pip or npm settings."""

import click


@click.command(hidden=True)
@click.argument("ecosystem", type=click.Choice(["pip", "npm", "go", "cargo"]))
@click.argument("url")
def index_credential(ecosystem: str, url: str) -> None:
    """Print the credential that the host's own settings hold for a package index."""
    from orchestrator.project.indexes import secret

    click.echo(secret(ecosystem, url))
