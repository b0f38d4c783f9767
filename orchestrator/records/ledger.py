"""The spend ledger, which any number of processes and hosts share.

No account's spent plus held passes its cap by a reservation. A transaction locks accounts by
writing to them, always in the order of their keys and before it reads them, which serialises
rivals without deadlock on SQLite and PostgreSQL alike. Every method blocks.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache

import sqlalchemy as sa

from orchestrator.records.caps import Account, Balance, Cap, Exhausted, Need, Wait, allot
from orchestrator.records.database import transaction, writing
from orchestrator.records.ledger_schema import accounts, holds
from orchestrator.records.witness import NOBODY, count

# A hold that is not renewed for this long belongs to a dead process. It also bounds how far the
# clocks of hosts that share a ledger may differ.
LEASE = timedelta(seconds=60)

_DESCRIPTION = ("key", "scope", "tenant", "name", "period")
_OPEN = holds.insert()
_CLOSE = holds.delete().where(holds.c.id == sa.bindparam("hold"))


@dataclass
class Hold:
    """Room that is kept for one request. `owed` is what the ledger charges if it is abandoned."""

    id: str
    accounts: Sequence[Account]
    amount: int
    owed: int


class Ledger:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database

    def reserve(
        self, charged: Sequence[Account], caps: Sequence[Cap], need: Need, owed: int
    ) -> Hold | Wait | Exhausted:
        """Hold as much of `need` as every cap has room for, to be renewed until it is settled."""
        with writing(self._database) as write:
            connection = write.connection
            before = post(connection, charged, held=need.most)  # the usual outcome, and the lock
            standing = [(cap, Balance(cap.account, *before[cap.account.key])) for cap in caps]
            outcome = allot(need, standing)
            if isinstance(outcome, int):
                if outcome < need.most:
                    post(connection, charged, held=outcome - need.most)
                hold = Hold(secrets.token_hex(16), charged, outcome, min(owed, outcome))
                connection.execute(_OPEN, _row(hold))
                return hold
            connection.rollback()
        if isinstance(outcome, Wait):
            self.collect_abandoned()
        return outcome

    def renew(self, hold: Hold, owed: int) -> bool:
        """Extend the lease. False if it was too late, and the room may be someone else's."""
        renewal = {"owed": owed, "expires_at": datetime.now(UTC) + LEASE}
        with writing(self._database) as write:
            found = write.connection.execute(holds.update().where(holds.c.id == hold.id), renewal)
        if found.rowcount:
            hold.owed = owed
        return bool(found.rowcount)

    def settle(self, hold: Hold, cost: int) -> None:
        """Give the room back and charge `cost`, in place of anything charged for abandonment."""
        with writing(self._database) as write:
            was_held = write.connection.execute(_CLOSE, {"hold": hold.id}).rowcount
            write.spent, held = (cost, -hold.amount) if was_held else (cost - hold.owed, 0)
            post(write.connection, hold.accounts, spent=write.spent, held=held)

    def charge(self, charged: Sequence[Account], cost: int) -> None:
        """Record a request that no cap applied to."""
        with writing(self._database) as write:
            write.spent = cost
            post(write.connection, charged, spent=cost)

    def collect_abandoned(self) -> None:
        """Settle each hold whose lease has run out, at the most that it can have cost."""
        expired = holds.c.expires_at < datetime.now(UTC)
        with transaction(self._database) as connection:
            abandoned = connection.scalars(sa.select(holds.c.id).where(expired)).all()
        for hold_id in abandoned:
            with transaction(self._database) as connection:
                take = holds.delete().where(holds.c.id == hold_id, expired).returning(holds)
                if row := connection.execute(take).first():
                    charged = [Account(*fields) for fields in row.accounts]
                    post(connection, charged, spent=row.owed, held=-row.amount)
                    count(connection, NOBODY, spent=row.owed)

    def balances(self, periods: Sequence[str]) -> list[Balance]:
        """Users and tenants on these days or in these months; for an empty period, groups."""
        wanted = accounts.c.period.in_(periods) & (accounts.c.scope != "run")
        query = accounts.select().where(wanted).order_by(accounts.c.period.desc(), accounts.c.key)
        with transaction(self._database) as connection:
            return [
                Balance(Account(row.scope, row.tenant, row.name, row.period), row.spent, row.held)
                for row in connection.execute(query)
            ]


def post(
    connection: sa.Connection, charged: Sequence[Account], spent: int = 0, held: int = 0
) -> dict[str, tuple[int, int]]:
    """Add to each account, and return by key what it had spent and held before."""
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


def _row(hold: Hold) -> dict[str, object]:
    charged = [[a.scope, a.tenant, a.name, a.period] for a in hold.accounts]
    return {**vars(hold), "accounts": charged, "expires_at": datetime.now(UTC) + LEASE}
