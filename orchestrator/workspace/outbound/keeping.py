"""Turns pictures of a sandbox's workspace into saves in its run's folder.

Looking is quick, and storing waits for the disk, so the two are separate steps that may overlap.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.store import store
from orchestrator.store.saves import Checkpoint, Save, packs_of
from orchestrator.text import some
from orchestrator.wire.guest import Guest
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.delivery.held import held_back
from orchestrator.workspace.inbound.source import Source
from orchestrator.workspace.outbound import artifacts
from orchestrator.workspace.outbound.looking import Looker
from orchestrator.workspace.outbound.picture import Picture

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_LEFT_OUT = 1000
_READERS_SECONDS = 10  # content outlasts its save by this much, for a `diff` of a live run


class Keeper:
    def __init__(
        self,
        guest: Guest,
        source: Source,
        settings: WorkspaceSettings,
        run_folder: Path,
        at_start: Callable[[], Picture],
    ) -> None:
        earlier = source.earlier
        self.save = Save(
            run_folder,
            folder=source.folder,
            baseline=source.name,
            head=source.baseline.head,
            repositories=[folder for folder in source.baseline.scopes if folder],
            resumes=[earlier.run_folder.name, *earlier.resumes] if earlier else [],
        )
        self.changes = Changes(self.save)
        """As of the last save."""
        self._source = source
        self._looker = Looker(guest, source.baseline, settings, self.save, at_start)
        self._saved: Picture | None = None
        self._recent: deque[tuple[float, Changes]] = deque()
        self._looking, self._keeping = asyncio.Lock(), asyncio.Lock()

    async def look(self, *, afresh: bool = False, thorough: bool = False) -> Picture:
        """See the files as they are now. `afresh` lists every folder, touched or not.

        A write through a memory map can leave a file's times as they were. `thorough` reads
        every file to find those too, which the last look of a run should.
        """
        async with self._looking:
            return await self._looker.look(afresh=afresh or thorough, thorough=thorough)

    async def keep(self, picture: Picture, checkpoint: Checkpoint | None = None) -> Changes:
        """Make a picture the run's save. If this fails, the last save stands."""
        async with self._keeping:
            told = self._saved.no_room if self._saved else {}
            self._recent.append((time.monotonic(), self.changes))
            while self._recent[0][0] < time.monotonic() - _READERS_SECONDS:
                self._recent.popleft()
            try:
                await _in_thread(lambda: self._keep(picture, checkpoint))
            finally:
                self._looker.in_use[self.changes] = self.save.packs
            # What cannot be read is often a passing matter, so only the last save speaks of it.
            news = {path: why for path, why in picture.no_room.items() if path not in told}
            if news := news | ({} if checkpoint else picture.unread):
                log.warning("Not saved: %s.", some(news))
            return self.changes

    async def tidy(self) -> None:
        """Drop content that no save, and no `Changes` still in use, needs. Looks do this too."""
        async with self._looking:
            self._recent.clear()
            needed = list(self._looker.in_use.values())
            await _in_thread(lambda: self._looker.tidy(needed))

    def _keep(self, picture: Picture, checkpoint: Checkpoint | None) -> None:
        before = self.save
        save = before if picture is self._saved else self._describe(picture)
        files_changed = save != before
        save = replace(save, checkpoint=checkpoint)
        if self._saved and save == before:
            self._saved = picture
            return
        if self._saved is None and (name := self._source.name):  # the run now keeps its baseline
            claim = "".join(f"{each}\n" for each in [name, *self._source.baseline.packs])
            store.replace_durably(save.run_folder / store.RUN_CLAIM, claim.encode())
            self._source = replace(self._source, claim=None)
        if files_changed:
            shelf = store.Shelf(packs_of(save.run_folder))
            shelf.written = [f"{pack}.pack" for pack in save.packs - before.packs]
            shelf.flush()
        save.write()
        self.save, self._saved = save, picture
        if files_changed:
            self.changes = Changes(save)
            artifacts.update(save.run_folder, before.artifacts, save.artifacts, save.content)

    def _describe(self, picture: Picture) -> Save:
        save, changes = self.save, picture.changes
        if changes != save.changes:
            held = held_back(self._source.baseline, changes, save.content)
            save = replace(save, changes=changes, held=held)
        left_out = itertools.islice((picture.no_room | picture.unread).items(), _MAX_LEFT_OUT)
        kept = dict(artifacts.acceptable(picture.artifacts))
        return replace(save, artifacts=kept, left_out=dict(left_out))


async def _in_thread(work: Callable[[], T]) -> T:
    """Even if this is cancelled, the work is over before the next can begin."""
    working = asyncio.ensure_future(asyncio.to_thread(store.storing()(work)))
    try:
        return await asyncio.shield(working)
    finally:
        await asyncio.wait([working])
