"""`runs` and `show`: what the run store knows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, run_argument, with_runs
from orchestrator.errors import Status

if TYPE_CHECKING:
    from orchestrator.records.lookup import RunLookup


@click.command()
@click.option("--user", help="Only this user's runs.")
@click.option("--tenant", help="Only this tenant's runs.")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status]),
    metavar="STATUS",
    help="Only runs with this status, such as running, done or crashed.",
)
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(0, 10**9),
    default=20,
    metavar="N",
    help="The newest N runs: 20 unless given, 0 for all.",
)
@json_flag
@with_runs
def runs(
    store: RunLookup,
    user: str | None,
    tenant: str | None,
    status: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, newest first."""
    from orchestrator.report.overview import COLUMNS, Overview

    found = store.list(
        user=user, tenant=tenant, status=Status(status) if status else None, limit=limit or None
    )
    shown = [Overview(record) for record in found]
    if as_json:
        output.print_json([each.as_json() for each in shown])
    elif shown:
        output.table(COLUMNS, [each.row() for each in shown])
    else:
        output.note("No runs match." if user or tenant or status else "There are no runs yet.")
    if faults := [fault for each in shown for fault in each.faults]:
        raise faults[0]


@click.command()
@run_argument
@json_flag
@with_runs
def show(store: RunLookup, run: str, as_json: bool) -> None:
    """Show how a run went. RUN is an id, a unique prefix or `last`."""
    from orchestrator.report.overview import Overview
    from orchestrator.workspace.changes import changes_of

    shown = Overview(record := store.find(run))
    if as_json:
        output.print_json(shown.as_json() | {"logs": shown.logs()})
    else:
        output.result(shown.text())
    if record.is_here:
        changes_of(record)  # raises if the run is damaged
    if shown.faults:
        raise shown.faults[0]
