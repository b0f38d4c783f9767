"""A stored run, and how one is found. Its conditions are SQL that SQLite and PostgreSQL share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from orchestrator.config.paths import runs_folder
from orchestrator.errors import ConfigError, SandboxError, Status
from orchestrator.guard.remote import Remote
from orchestrator.principal import Principal
from orchestrator.records.attempts import Race
from orchestrator.text import one_line


@dataclass(frozen=True)
class RunRecord:
    """A run as it is stored."""

    id: str
    status: Status
    principal: Principal
    host: str
    folder: Path
    parent: str | None
    workspace: str | None
    prompt: str | None
    session_id: str | None
    started_at: datetime
    ended_at: datetime | None
    error: str | None
    result: str | None
    cost_usd: float | None
    changed_files: list[str]
    patch_sha256: str | None
    audit_hash: str | None
    ours: bool
    """Its folder belongs in this state folder. Otherwise another host has it."""

    @property
    def is_here(self) -> bool:
        """Its folder is on this host, or should be."""
        return self.ours or self.folder.is_dir()

    @property
    def remote(self) -> Remote | None:
        """Its workspace, if that was a URL."""
        return Remote.parse(self.workspace or "")

    def require_folder(self) -> None:
        """Raise unless the run's trail and changes are on this host."""
        if self.folder.is_dir():
            return
        if self.ours:
            raise SandboxError(
                f"The folder of run {self.id}, {self.folder}, is gone. Restore it, or forget the "
                f"run with `orchestrator rm {self.id}`."
            )
        raise ConfigError(
            f"The files of run {self.id} are not at {self.folder}. It ran on {self.host}: "
            "look there, or copy its folder and that host's keys/*.pub here."
        )


class RunLookup(ABC):
    """Its methods block, so call them from a thread."""

    def __init__(self) -> None:
        self._folders = runs_folder()

    def find(self, name: str) -> RunRecord:
        """The run with this id or unique prefix, or for "last" the newest one on this host.

        Of several attempts at a task, that is the one which was kept.
        """
        if name == "last":
            if newest := self._newest_here():
                race = Race.read(newest.folder)
                kept = self._select("id = :id", 1, id=race.chosen) if race else []
                return kept[0] if kept else newest
            raise ConfigError("There are no runs yet. `orchestrator run` starts one.")
        is_hex = name and not name.strip("0123456789abcdef")
        starts_so = "id BETWEEN :low AND :high"  # LIKE would not use the index
        found = self._select(starts_so, 5, low=name, high=name.ljust(32, "f")) if is_hex else []
        if not found:
            raise ConfigError(f"There is no run {one_line(name, 40)!r}. See `orchestrator runs`.")
        if len(found) > 1:
            ids = ", ".join(record.id for record in found)
            raise ConfigError(f"{name!r} starts several ids ({ids}). Give more of it.")
        return found[0]

    @abstractmethod
    def _select(self, where: str, limit: int | None, **values: str) -> list[RunRecord]:
        """Newest first, once the runs that have crashed say so. `values` are those of `where`."""

    @abstractmethod
    def _newest_here(self) -> RunRecord | None: ...

    def _record(self, **row: Any) -> RunRecord:
        principal = Principal(
            user=row.pop("user_name"), tenant=row.pop("tenant"), attributes=row.pop("attributes")
        )
        del row["home"]
        row |= {"status": Status(row["status"]), "ours": bool(row["ours"])}
        return RunRecord(**row, principal=principal, folder=self._folders / row["id"])

    def list(
        self,
        *,
        user: str | None = None,
        tenant: str | None = None,
        status: Status | None = None,
        limit: int | None = None,
    ) -> list[RunRecord]:
        """Runs, newest first."""
        wanted = {"user_name": user, "tenant": tenant, "status": status and str(status)}
        given = {name: value for name, value in wanted.items() if value is not None}
        where = " AND ".join(f"{name} = :{name}" for name in given)
        return self._select(where or "1 = 1", limit, **given)
