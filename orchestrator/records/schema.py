"""The tables as they are today. A change here needs a migration in migrations/versions/."""

import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()


class JsonText(sa.TypeDecorator[Any]):
    """Any JSON value as ASCII text. Text columns refuse NUL and lone surrogates; agents do not."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


class UtcTime(sa.TypeDecorator[datetime]):
    """A time that is stored in UTC and comes back knowing so, whatever the database's zone."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("status", sa.String(32), nullable=False, index=True),
    sa.Column("user_name", sa.String(256), nullable=False),
    sa.Column("tenant", sa.String(256)),
    sa.Column("attributes", JsonText, nullable=False),
    sa.Column("host", sa.String(256), nullable=False),
    sa.Column("parent", sa.String(32)),
    sa.Column("workspace", JsonText),
    sa.Column("prompt", JsonText),
    sa.Column("session_id", JsonText),
    sa.Column("started_at", UtcTime, nullable=False, index=True),
    sa.Column("ended_at", UtcTime),
    sa.Column("error", JsonText),
    sa.Column("result", JsonText),
    sa.Column("cost_usd", sa.Double),
    sa.Column("changed_files", JsonText, nullable=False, default=()),
    sa.Column("patch_sha256", sa.String(64)),
    sa.Column("audit_hash", sa.String(64)),
    sa.Column("home", sa.String(32)),
)

# Each state folder that uses the database, with what it has added. See witness.py.
homes = sa.Table(
    "run_homes",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("writes", sa.BigInteger, nullable=False, default=0),
    sa.Column("runs", sa.BigInteger, nullable=False, default=0),
    sa.Column("spent", sa.BigInteger, nullable=False, default=0),
)

# Every session that a run has had: one for each client, fork and /clear.
sessions = sa.Table(
    "run_sessions",
    metadata,
    sa.Column("run_id", sa.String(32), primary_key=True),
    sa.Column("session_id", JsonText, primary_key=True, index=True),
)
