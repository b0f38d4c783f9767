"""Decides how much a request may reserve. No I/O; money is in millionths of a US dollar."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property

from orchestrator.config.budget import Budget
from orchestrator.principal import Principal

MICRO = 1_000_000


@dataclass(frozen=True)
class Account:
    """Something that spends: a run, a group, or a user or a tenant on one day or in one month."""

    scope: str
    tenant: str
    name: str
    period: str = ""

    @cached_property
    def key(self) -> str:
        return json.dumps([self.scope, self.tenant, self.name, self.period], ensure_ascii=False)


@dataclass(frozen=True)
class Cap:
    account: Account
    setting: str
    amount: int


@dataclass(frozen=True)
class Balance:
    account: Account
    spent: int
    held: int


@dataclass(frozen=True)
class Need:
    """A request's worst case, for three lengths of reply."""

    least: int  # the shortest worth having: taken only when no other request can free room
    enough: int  # so long that waiting for more would rarely change the reply
    most: int  # as long as was asked for


@dataclass(frozen=True)
class Wait:
    """Requests in flight hold the room, and will give back what they do not use."""

    cap: Cap


@dataclass(frozen=True)
class Exhausted:
    """The request would not fit even if nothing else were in flight."""

    cap: Cap
    spent: int


def accounts_for(budget: Budget, run_id: str, principal: Principal, now: datetime) -> list[Account]:
    """The accounts that a request made `now`, in UTC, is charged to."""
    return accounts_of(run_id, principal.user, principal.tenant, budget.group, now)


def accounts_of(
    run_id: str, user: str, tenant: str | None, group: str | None, now: datetime
) -> list[Account]:
    """The run always has one: it tells `rebuild` how much of the run is counted already."""
    accounts = [
        Account(scope, tenant or "", name, period)
        for scope, name in [("user", user), ("tenant", "")]
        for period in (f"{now:%Y-%m-%d}", f"{now:%Y-%m}")
    ]
    accounts.append(Account("run", tenant or "", run_id))
    if group is not None:
        accounts.append(Account("group", "", group))
    return accounts


def removal_of(run_id: str) -> Account:
    """Holds no money. It says that the ledger had counted all of a run when its row went."""
    return Account("run", "", run_id, "removed")


def cap_on(account: Account, budget: Budget) -> Cap | None:
    setting = f"{account.scope}_usd"
    if account.period:
        setting += "_per_month" if len(account.period) == len("YYYY-MM") else "_per_day"
    amount = getattr(budget, setting)
    if amount is None or (account.scope == "group" and account.name != budget.group):
        return None
    return Cap(account, f"budget.{setting}", int(amount * MICRO))


def allot(need: Need, standing: Sequence[tuple[Cap, Balance]]) -> int | Wait | Exhausted:
    """The amount to reserve, which never takes spent plus held past a cap, or why there is none."""
    for cap, balance in standing:
        if cap.amount - balance.spent < need.least:
            return Exhausted(cap, balance.spent)
    amount = min(need.most, *(cap.amount - now.spent - now.held for cap, now in standing))
    for cap, balance in standing:
        if balance.held and cap.amount - balance.spent - balance.held < need.enough:
            return Wait(cap)
    return amount


def dollars(amount: int) -> str:
    """Such as $5.00 or $0.0012: with cents always, and with no digit lost."""
    text = f"{Decimal(amount) / MICRO:,.6f}"
    return f"${text[:-4]}{text[-4:].rstrip('0')}"
