"""Run by Alembic, inside the locked transaction that `records.connecting` has opened."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
