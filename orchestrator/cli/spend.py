"""`orchestrator spend`: the ledger."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, with_config

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig


@click.command()
@click.option("--day", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="This day.")
@click.option("--month", type=click.DateTime(["%Y-%m"]), metavar="YYYY-MM", help="This month.")
@click.option("--groups", is_flag=True, help="Groups of runs, such as batches, for all time.")
@click.option("--user", help="Only this user.")
@click.option("--tenant", help="Only this tenant and its users.")
@json_flag
@with_config
def spend(
    config: SandboxConfig,
    day: datetime | None,
    month: datetime | None,
    groups: bool,
    user: str | None,
    tenant: str | None,
    as_json: bool,
) -> None:
    """Show what users and tenants have spent: by default, today and this month, in UTC."""
    from orchestrator.guard.model.caps import MICRO, dollars
    from orchestrator.records.caps import cap_on
    from orchestrator.records.database import open_database
    from orchestrator.records.ledger import Ledger

    if not (day or month or groups):
        day = month = datetime.now(UTC)
    periods = [f"{when:{form}}" for when, form in [(day, "%Y-%m-%d"), (month, "%Y-%m")] if when]
    ledger = Ledger(open_database(config.records))
    ledger.collect_abandoned()
    rows = [
        (account, spent, reserved, cap_on(account, config.budget))
        for account, spent, reserved in ledger.balances([*periods, ""] if groups else periods)
        if tenant in (None, account.tenant)
        and (user is None or (account.scope, account.name) == ("user", user))
    ]
    if as_json:
        output.print_json(
            [
                {
                    "scope": account.scope,
                    "tenant": account.tenant or None,
                    "name": account.name or None,
                    "period": account.period or None,
                    "spent_usd": spent / MICRO,
                    "reserved_usd": reserved / MICRO,
                    "cap_usd": cap and cap.amount / MICRO,
                }
                for account, spent, reserved, cap in rows
            ]
        )
    elif rows:
        output.table(
            ["PERIOD", "SCOPE", "TENANT", "NAME", "SPENT", "RESERVED", "CAP"],
            [
                [
                    *(text or "-" for text in (who.period, who.scope, who.tenant, who.name)),
                    *map(dollars, (spent, reserved)),
                    dollars(cap.amount) if cap else "-",
                ]
                for who, spent, reserved, cap in rows
            ],
        )
    else:
        output.note("Nothing was spent.")
