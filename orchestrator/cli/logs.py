"""`logs`: what set-up, services and the check printed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, run_argument, with_config
from orchestrator.errors import ConfigError

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig


@click.command()
@run_argument
@click.argument("name", required=False)
@json_flag
@with_config
def logs(config: SandboxConfig, run: str, name: str | None, as_json: bool) -> None:
    """Show what a run's set-up, services and check printed, or only the log NAME."""
    from orchestrator.records import logs as stored
    from orchestrator.records.runs import RunStore

    record = RunStore(config.records).find(run)
    record.require_folder()
    found = stored.read(record.folder)
    chosen = [log for log in found if name is None or log.name in (name, f"service-{name}")]
    if name and not chosen:
        names = ", ".join(log.name for log in found) or "none"
        raise ConfigError(f"Run {record.id} has no log {name!r}. It has {names}.")
    if as_json:
        output.print_json([log._asdict() for log in chosen])
    elif not chosen:
        output.note(f"Run {record.id} has no logs: no set-up, service or check ran in it.")
    for log in [] if as_json else chosen:
        text = log.text.replace("\r\n", "\n").removesuffix("\n")
        # Indented, so that what was printed cannot pass for the name of another log.
        output.result(text if name else "\n    ".join([log.name, *text.split("\n")]))
