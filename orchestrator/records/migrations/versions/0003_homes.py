"""What each state folder has written, and which of them holds each run's files."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("runs", sa.Column("home", sa.String(32)))
    op.create_table(
        "run_homes",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("writes", sa.BigInteger, nullable=False),
        sa.Column("runs", sa.BigInteger, nullable=False),
        sa.Column("spent", sa.BigInteger, nullable=False),
    )
    op.execute(
        "INSERT INTO run_homes SELECT '', 0, (SELECT count(*) FROM runs), coalesce(sum(spent), 0) "
        "FROM spend_accounts WHERE scope = 'tenant' AND length(period) = 7"
    )
