"""Where the database is and which schemas there are, for readers with and without SQLAlchemy."""

from pathlib import Path

DATABASE_FILE = "records.db"
VERSION_TABLE = "orchestrator_version"  # not Alembic's default: the database may be shared
MIGRATIONS = Path(__file__).parent / "migrations"
DURABLE = "PRAGMA synchronous = FULL"  # or the witness could get ahead of the disk


def schemas() -> list[str]:
    """Oldest first. Told from the files' names, since importing Alembic would slow every start."""
    return sorted(file.name.partition("_")[0] for file in MIGRATIONS.glob("versions/[0-9]*.py"))
