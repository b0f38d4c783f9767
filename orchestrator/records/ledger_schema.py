"""The spend ledger's tables. Money is a whole number of millionths of a US dollar."""

import sqlalchemy as sa

from orchestrator.records.schema import JsonText, UtcTime, metadata

# A running total for each thing that can have a cap, so a check costs the same however long the
# history. `held` is always the sum of the reservations that name the account.
accounts = sa.Table(
    "spend_accounts",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("scope", sa.String(16), nullable=False),
    sa.Column("tenant", sa.String(256), nullable=False),
    sa.Column("name", sa.String(256), nullable=False),
    sa.Column("period", sa.String(10), nullable=False, index=True),
    sa.Column("spent", sa.BigInteger, nullable=False),
    sa.Column("held", sa.BigInteger, nullable=False),
)

# A reservation for each request in flight under a cap. `owed` is charged if its process dies.
holds = sa.Table(
    "spend_holds",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("accounts", JsonText, nullable=False),
    sa.Column("amount", sa.BigInteger, nullable=False),
    sa.Column("owed", sa.BigInteger, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)
