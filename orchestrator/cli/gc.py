"""`gc`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import json_flag, with_config

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig


@click.command()
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@json_flag
@with_config
def gc(config: SandboxConfig, dry_run: bool, as_json: bool) -> None:
    """Remove containers, volumes, images, cached set-up, mirrors and files that no run needs."""
    import anyio

    from orchestrator import backends
    from orchestrator.cli import output
    from orchestrator.errors import OrchestratorError
    from orchestrator.records.runs import RunStore
    from orchestrator.records.wording import size
    from orchestrator.store import setups
    from orchestrator.workspace.checkout import mirror

    # First, so that the engine's copies of these go too.
    trimmed = setups.trim(config.environment.cache_size, dry_run=dry_run)
    lines = [f"set-up {key[:16]}, {size(taken)}: {why}" for key, taken, why in trimmed]
    unused = f"no run has used it for {mirror.UNUSED_DAYS} days"
    lines += [f"git mirror {name}: {unused}" for name in mirror.trim(dry_run=dry_run)]
    lines += anyio.run(backends.chosen(config).collect, dry_run)
    fault = None
    try:
        if not dry_run and (freed := RunStore(config.records).sweep()):
            lines.append(f"{size(freed)} of workspace files: no run needs them")
    except OrchestratorError as error:  # first say what has gone from the back end
        fault = error
    if as_json:
        output.print_json({"dry_run": dry_run, "removed": lines})
    for line in [] if as_json else lines:
        output.result(f"{'Would remove' if dry_run else 'Removed'} {line}")
    if fault:
        raise fault
    if not (lines or as_json):
        output.note(f"There is nothing to remove{' from the back end' if dry_run else ''}.")
