"""Follows a sandbox's workspace from picture to picture, and stores the content that they name.

One program stays in the sandbox and notes what is touched, so a look costs what changed. A new
program knows of nothing, so its first look is at everything.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import SandboxError
from orchestrator.store import store
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save, packs_of
from orchestrator.wire.guest import Guest
from orchestrator.wire.process import Process
from orchestrator.workspace.conversation import Conversation, talk_to
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.outbound.capture import Capture
from orchestrator.workspace.outbound.picture import Picture
from orchestrator.workspace.outbound.scanner import (
    SLACK,
    Scanner,
    TooManyNames,
    require_few,
    too_much,
)

_SPARE_BYTES = 2**26

Way = Callable[[Scanner, Capture, store.Shelf], Picture]


class Looker:
    """For one look at a time."""

    def __init__(
        self,
        guest: Guest,
        baseline: Baseline,
        settings: WorkspaceSettings,
        save: Save,
        at_start: Callable[[], Picture],
    ) -> None:
        self.in_use: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
        """The packs that each picture, and whatever was made from one, needs while it lives."""
        self._guest, self._baseline, self._settings = guest, baseline, settings
        self._run_folder, self._content, self._at_start = save.run_folder, save.content, at_start
        self._picture: Picture | None = None
        self._program: Process | None = None
        self._stored: dict[str, int] = {}  # each pack's size

    async def look(self, *, afresh: bool, thorough: bool) -> Picture:
        """With `afresh`, the sandbox's notes of what was touched are not relied on."""
        try:
            if self._program and not (afresh or self._is_wasteful()):
                with suppress(SandboxError):  # the agent may have killed it
                    return await self._look(self._program, _at_touched, thorough)
            return await self._look(
                await self._restart(), _at_all if thorough else _watch, thorough
            )
        except TooManyNames:
            picture = await self._look(await self._restart(), _at_known, thorough)
            self._stop()
            return picture

    def tidy(self, needed: Iterable[set[str]]) -> None:
        """Drop the packs that nothing needs. Blocks, and must not overlap a look."""
        wanted = set[str]().union(*needed)
        if self._stored.keys() - wanted:
            self._prune(wanted)

    async def _restart(self) -> Process:
        self._stop()
        self._program = await self._guest.spawn_program("workspace_scan", self._guest.cwd)
        return self._program

    def _stop(self) -> None:
        if self._program:
            self._program.close()
        self._program = None

    async def _look(self, program: Process, way: Way, thorough: bool) -> Picture:
        needed = list(self.in_use.values())

        def take(talk: Conversation) -> Picture:
            self.tidy(needed)
            shelf, scanner = store.Shelf(packs_of(self._run_folder)), Scanner(talk, self._settings)
            before = self._picture or self._at_start()
            # A resumed run starts with the packs of the earlier one, which may be removed.
            repack = self._picture is None or self._is_wasteful()
            seen = self._baseline, before, self._content, self._settings
            try:
                picture = way(
                    scanner, Capture(scanner, *seen, thorough=thorough, repack=repack), shelf
                )
                for name in (name for name in shelf.written if name.endswith(".pack")):
                    self._stored[Path(name).stem] = (shelf.folder / name).stat().st_size
                self._require_bounded(picture)
                return picture
            except BaseException:
                self._prune(set[str]().union(*needed))
                raise

        try:
            self._picture = await talk_to(program, store.storing()(take))
        except BaseException:
            self._stop()
            raise
        self.in_use[self._picture] = self._picture.packs
        return self._picture

    def _require_bounded(self, picture: Picture) -> None:
        """Many looks, each within the limits, must not add up to more."""
        require_few([*picture.folders, *picture.unread, *picture.brought], self._settings)
        if picture.size > SLACK * self._settings.max_size:
            raise too_much(f"{self._settings.max_size:,} bytes", "max_size")

    def _is_wasteful(self) -> bool:
        """A pack stays whole for as long as one file in it is current."""
        if self._picture is None:
            return False
        stored = sum(self._stored.get(pack, 0) for pack in self._picture.packs)
        return stored > 2 * self._picture.size + _SPARE_BYTES

    def _prune(self, needed: set[str]) -> None:
        needed = needed | Applied.read(self._run_folder, unverified=True).packs
        store.prune(packs_of(self._run_folder), needed)
        self._stored = {pack: size for pack, size in self._stored.items() if pack in needed}


def _at_touched(scanner: Scanner, capture: Capture, shelf: store.Shelf) -> Picture:
    paths = scanner.touched()
    return capture.whole(shelf) if paths is None else capture.touched(paths, shelf)


def _watch(scanner: Scanner, capture: Capture, shelf: store.Shelf) -> Picture:
    scanner.watch()
    return capture.whole(shelf)


def _at_all(_: Scanner, capture: Capture, shelf: store.Shelf) -> Picture:
    return capture.whole(shelf)


def _at_known(_: Scanner, capture: Capture, shelf: store.Shelf) -> Picture:
    return capture.known(shelf)
