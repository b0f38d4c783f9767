"""The accounts that a request is charged to, and their caps. Money is in millionths of a dollar."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from orchestrator.config.budget import Budget
from orchestrator.errors import LimitError, Status
from orchestrator.guard.model.caps import MICRO
from orchestrator.principal import Principal


class CapReached(LimitError):
    """A request does not fit a cap, and never will. `setting` names it, such as "group_usd"."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message, Status.BUDGET_REACHED)
        self.setting = setting


@dataclass(frozen=True)
class SpendAccount:
    """Something that spends: a run, a group, or a user or a tenant on one day or in one month."""

    scope: str
    tenant: str
    name: str
    period: str = ""

    @cached_property
    def key(self) -> str:
        return json.dumps([self.scope, self.tenant, self.name, self.period], ensure_ascii=False)


class Cap(NamedTuple):
    account: SpendAccount
    setting: str
    amount: int


def accounts_for(
    budget: Budget, run_id: str, principal: Principal, now: datetime
) -> list[SpendAccount]:
    """The accounts that a request made `now`, in UTC, is charged to."""
    return accounts_of(run_id, principal.user, principal.tenant, budget.group, now)


def accounts_of(
    run_id: str, user: str, tenant: str | None, group: str | None, now: datetime
) -> list[SpendAccount]:
    """The run always has one: it tells `rebuild` how much of the run is counted already."""
    accounts = [
        SpendAccount(scope, tenant or "", name, period)
        for scope, name in [("user", user), ("tenant", "")]
        for period in (f"{now:%Y-%m-%d}", f"{now:%Y-%m}")
    ]
    accounts.append(SpendAccount("run", tenant or "", run_id))
    if group is not None:
        accounts.append(SpendAccount("group", "", group))
    return accounts


def removal_of(run_id: str) -> SpendAccount:
    """It has no money. It says that the ledger had counted all of a run when its row went."""
    return SpendAccount("run", "", run_id, "removed")


def cap_on(account: SpendAccount, budget: Budget) -> Cap | None:
    setting = f"{account.scope}_usd"
    if account.period:
        setting += "_per_month" if len(account.period) == len("YYYY-MM") else "_per_day"
    amount = getattr(budget, setting)
    if amount is None or (account.scope == "group" and account.name != budget.group):
        return None
    return Cap(account, setting, int(amount * MICRO))
