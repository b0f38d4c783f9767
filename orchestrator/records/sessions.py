"""Which of one principal's runs on this host have which conversations."""

from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from orchestrator.config.paths import runs_folder
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import SandboxError
from orchestrator.principal import Principal
from orchestrator.records.database import open_database, runs_here, writing
from orchestrator.records.schema import runs, sessions


@dataclass(frozen=True)
class SessionCopy:
    """One run's copy of a conversation. A run that resumes one gets a copy of its own."""

    session_id: str
    run_folder: Path
    workspace: str

    def folder(self) -> Path:
        if not self.run_folder.is_dir():
            raise SandboxError(
                f"The folder {self.run_folder} is gone, and its conversations with it. Restore "
                f"it, or forget the run with `orchestrator rm {self.run_folder.name}`."
            )
        return self.run_folder


class SessionIndex:
    def __init__(self, settings: RecordsSettings, principal: Principal) -> None:
        self._database = open_database(settings)
        self._principal = principal

    def copies(self, session_id: str | None = None) -> list[SessionCopy]:
        """Of one conversation or of all, from the newest run to the oldest. Some may be gone."""
        query = (
            sa.select(sessions.c.session_id, runs.c.id, runs.c.workspace)
            .join(runs, runs.c.id == sessions.c.run_id)
            .where(runs.c.user_name == self._principal.user)
            .where(runs.c.tenant == self._principal.tenant)
            .where(sa.true() if session_id is None else sessions.c.session_id == session_id)
        )
        folders, rows = runs_folder(), runs_here(self._database, query)
        return [SessionCopy(row.session_id, folders / row.id, row.workspace or "") for row in rows]

    def add(self, run_id: str, session_id: str) -> None:
        with writing(self._database) as write:
            write.add_session(run_id, session_id)

    def remove(self, run_id: str, session_id: str) -> None:
        newest = runs.update().filter_by(id=run_id, session_id=session_id)
        with writing(self._database) as write:
            write.delete_session(run_id, session_id)
            write.connection.execute(newest, {"session_id": None})
