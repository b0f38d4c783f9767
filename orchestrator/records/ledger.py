"""The spend ledger, which any number of processes and hosts share.

A reservation is decided and stored in one transaction. That locks accounts by writing to them,
always in the order of their keys and before it reads them, which serialises rivals without
deadlock on SQLite and PostgreSQL alike. Every method blocks.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator.guard.model.caps import Need, Standing, allot
from orchestrator.guard.verdict import Denied, Verdict
from orchestrator.records.caps import Cap, SpendAccount
from orchestrator.records.database import transaction, writing
from orchestrator.records.ledger_schema import accounts, holds
from orchestrator.records.witness import NOBODY, count

# A reservation that is not renewed for this long belongs to a dead process. It also bounds how far
# the clocks of hosts that share a ledger may differ.
LEASE = timedelta(seconds=60)

_DESCRIPTION = ("key", "scope", "tenant", "name", "period")
_OPEN = holds.insert()
_CLOSE = holds.delete().where(holds.c.id == sa.bindparam("closed"))


@dataclass
class Reservation:
    """Room that is kept for one request. `owed` is what the ledger charges if it is abandoned."""

    id: str
    accounts: Sequence[SpendAccount]
    amount: int
    owed: int


class Balance(NamedTuple):
    account: SpendAccount
    spent: int
    reserved: int


class Ledger:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database

    def reserve(
        self, charged: Sequence[SpendAccount], caps: Sequence[Cap], need: Need, owed: int
    ) -> Reservation | Verdict:
        """As much of `need` as every cap has room for, to be renewed until it is settled."""
        with writing(self._database) as write:
            connection = write.connection
            before = post(connection, charged, held=need.most)  # the usual outcome, and the lock
            standing = [Standing(cap.setting, cap.amount, *before[cap.account.key]) for cap in caps]
            try:
                amount = allot(need, standing)
            except Denied as denied:
                verdict = denied.verdict
                connection.rollback()
            else:
                if amount < need.most:
                    post(connection, charged, held=amount - need.most)
                made = Reservation(secrets.token_hex(16), charged, amount, min(owed, amount))
                named = [[each.scope, each.tenant, each.name, each.period] for each in charged]
                expiry = datetime.now(UTC) + LEASE
                connection.execute(_OPEN, {**vars(made), "accounts": named, "expires_at": expiry})
                return made
        if verdict.by == "reserved":
            self.collect_abandoned()
        return verdict

    def renew(self, reservation: Reservation, owed: int) -> bool:
        """Extend the lease. False if it was too late, and the room may be someone else's."""
        its_row = holds.update().where(holds.c.id == reservation.id)
        renewal = {"owed": owed, "expires_at": datetime.now(UTC) + LEASE}
        with writing(self._database) as write:
            found = write.connection.execute(its_row, renewal).rowcount
        if found:
            reservation.owed = owed
        return bool(found)

    def settle(self, reservation: Reservation, cost: int) -> None:
        """Give the room back and charge `cost`, in place of anything charged for abandonment."""
        with writing(self._database) as write:
            found = write.connection.execute(_CLOSE, {"closed": reservation.id}).rowcount
            write.spent, room = (
                (cost, reservation.amount) if found else (cost - reservation.owed, 0)
            )
            post(write.connection, reservation.accounts, spent=write.spent, held=-room)

    def charge(self, charged: Sequence[SpendAccount], cost: int) -> None:
        """Record a request that no cap applied to."""
        with writing(self._database) as write:
            write.spent = cost
            post(write.connection, charged, spent=cost)

    def collect_abandoned(self) -> None:
        """Settle each reservation whose lease has run out, at the most that it can have cost."""
        expired = holds.c.expires_at < datetime.now(UTC)
        with transaction(self._database) as connection:
            abandoned = connection.scalars(sa.select(holds.c.id).where(expired)).all()
        for its_id in abandoned:
            with transaction(self._database) as connection:
                take = holds.delete().where(holds.c.id == its_id, expired).returning(holds)
                if row := connection.execute(take).first():
                    charged = [SpendAccount(*fields) for fields in row.accounts]
                    post(connection, charged, spent=row.owed, held=-row.amount)
                    count(connection, NOBODY, spent=row.owed)

    def balances(self, periods: Sequence[str]) -> list[Balance]:
        """Users and tenants on these days or in these months; for an empty period, groups."""
        wanted = accounts.c.period.in_(periods) & (accounts.c.scope != "run")
        query = accounts.select().where(wanted).order_by(accounts.c.period.desc(), accounts.c.key)
        with transaction(self._database) as connection:
            return [
                Balance(
                    SpendAccount(row.scope, row.tenant, row.name, row.period), row.spent, row.held
                )
                for row in connection.execute(query)
            ]


def post(
    connection: sa.Connection, charged: Sequence[SpendAccount], spent: int = 0, held: int = 0
) -> dict[str, tuple[int, int]]:
    """Add to each account, and return by key what it had spent and reserved before."""
    values: dict[str, object] = {"spent": spent, "held": held}
    for n, account in enumerate(sorted(charged, key=lambda account: account.key)):
        values |= {f"{name}{n}": getattr(account, name) for name in _DESCRIPTION}
    rows = connection.execute(_addition(len(charged)), values)
    return {key: (now_spent - spent, now_held - held) for key, now_spent, now_held in rows}


@cache
def _addition(number: int) -> sa.TextClause:
    """Both databases spell this alike, but SQLAlchemy has it only in each one's own dialect."""
    rows = (", ".join(f":{name}{n}" for name in _DESCRIPTION) for n in range(number))
    return sa.text(
        f"INSERT INTO spend_accounts ({', '.join(_DESCRIPTION)}, spent, held) "
        f"VALUES {', '.join(f'({row}, :spent, :held)' for row in rows)} "
        "ON CONFLICT (key) DO UPDATE SET spent = spend_accounts.spent + excluded.spent, "
        "held = spend_accounts.held + excluded.held RETURNING key, spent, held"
    )
