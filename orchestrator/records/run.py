"""A run in progress. Its row and its trail are kept in step, and neither is given a secret."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from orchestrator.config.base import MIB
from orchestrator.errors import SandboxError, Status
from orchestrator.principal import Principal
from orchestrator.records.audit import AuditTrail
from orchestrator.records.database import writing
from orchestrator.records.soundness import fingerprint
from orchestrator.store.saves import Save

TEXT_ROOM = 2 * MIB  # a stored prompt or result keeps half of this many characters
_SESSION_ROOM = 256  # the container names its sessions, and an index entry has a size limit


@dataclass(eq=False)
class Run:
    """Made by `RunStore.begin`. Its methods block, so call them from a thread."""

    id: str
    folder: Path
    principal: Principal
    trail: AuditTrail
    database: sa.Engine
    _finished: bool = field(default=False, init=False)

    def update(self, *, session_id: str | None = None, prompt: str | None = None) -> None:
        """Note the prompt, or one more session. The run's earlier sessions still lead to it."""
        if prompt is not None:
            self._store(prompt=self._keep(prompt))
        if session_id is not None:
            kept = self._keep(session_id, _SESSION_ROOM)
            with writing(self.database) as write:
                write.update_run(self.id, session_id=kept)
                write.add_session(self.id, kept)

    def finish(
        self,
        status: Status,
        *,
        error: str | None = None,
        result: str | None = None,
        cost_usd: float | None = None,
        changed_files: Sequence[str] = (),
        patch_sha256: str | None = None,
    ) -> None:
        """Write `run.ended`, seal the trail and store the outcome. Only the first call counts."""
        if self._finished:
            return
        self._finished, last = True, None
        outcome = {
            "status": status.value,
            "error": self._keep(error),
            "cost_usd": cost_usd,
            "changed_files": [self._keep(name) for name in changed_files],
            "patch_sha256": patch_sha256,
        }
        with closing(self.trail):  # last: a row that says "running" with no writer has crashed
            try:
                last = self.trail.seal("run.ended", **outcome, **self._saved())
            finally:
                now = datetime.now(UTC)
                self._store(**outcome, result=self._keep(result), ended_at=now, audit_hash=last)

    def _saved(self) -> dict[str, str]:
        with suppress(SandboxError):  # whoever reads the save will be told
            if save := Save.read(self.folder):
                return {"save_sha256": fingerprint(save)}
        return {}

    def _keep(self, text: str | None, room: int = TEXT_ROOM) -> Any:
        return self.trail.excerpt(text, room)

    def _store(self, **values: object) -> None:
        with writing(self.database) as write:
            write.update_run(self.id, **values)
