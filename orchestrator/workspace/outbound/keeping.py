"""Follows a sandbox's workspace from picture to picture, and keeps them as its run's saves.

One program stays in the sandbox and notes what is touched, so a look costs what changed. A new
program knows of nothing, so its first look is at everything. Looking is quick, and keeping waits
for the disk, so the two are separate steps that may overlap.
"""

import itertools
import logging
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import anyio

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import LimitError, SandboxError
from orchestrator.guard.files.listing import AnswerChecks
from orchestrator.guard.files.tree import Entry, same
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import Denied
from orchestrator.store import artifacts, claims, disk, shelves
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Checkpoint, Save, packs_of
from orchestrator.tasks import in_thread
from orchestrator.text import some
from orchestrator.wire.guest import Guest
from orchestrator.wire.process import Process
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.delivery.applied import Applied
from orchestrator.workspace.delivery.held import held_back
from orchestrator.workspace.delivery.secrets import SecretWatch
from orchestrator.workspace.dialogue import Dialogue, talk_to
from orchestrator.workspace.outbound.capture import Capture
from orchestrator.workspace.outbound.picture import Picture
from orchestrator.workspace.outbound.scanner import Scanner

log = logging.getLogger(__name__)

SPARE_BYTES = 2**26
"""What a picture's packs may hold beyond twice its size, before its files are packed anew."""
_MAX_LEFT_OUT = 1000
_READERS_SECONDS = 10  # content outlasts its save by this much, for a `diff` of a live run


@dataclass(eq=False, repr=False)
class Keeper:
    _guest: Guest
    _baseline: Baseline
    _settings: WorkspaceSettings
    _at_start: Callable[[], Picture]
    save: Save
    _claim: claims.Claim | None
    """Keeps the baseline in the store until the run's first save does."""
    _leftovers: frozenset[str]
    _secrets: SecretWatch
    _redactor: Callable[[], Redactor]

    def __post_init__(self) -> None:
        self.changes = Changes(self.save)
        """As of the last save."""
        self._packs, self._content = packs_of(self.save.run_folder), self.save.content
        self._program: Process | None = None
        self._seen: Picture | None = None
        self._saved: Picture | None = None
        self._held: Picture | None = None
        self._by_setup: dict[str, Entry | None] = {}
        self._pack_sizes: dict[str, int] = {}
        # The packs that each picture and each `Changes` needs while it lives.
        self._in_use = weakref.WeakKeyDictionary[object, set[str]]()
        self._recent: deque[tuple[float, Changes]] = deque()
        self._looking, self._keeping = anyio.Lock(fast_acquire=True), anyio.Lock(fast_acquire=True)

    async def look(self, *, afresh: bool = False, thorough: bool = False) -> Picture:
        """See the files as they are now. `afresh` lists every folder, touched or not.

        A write through a memory map can leave a file's times as they were. `thorough` reads
        every file to find those too, which the last look of a run should.
        """
        async with self._looking:
            return await self._look_best(afresh, thorough and not self._is_settled)

    async def hold(self, *, thorough: bool) -> None:
        """From now on the changes are those of this moment, and only artifacts follow the files."""
        async with self._looking:
            self._held = await self._look_best(True, thorough)
            self._stop()

    async def release(
        self,
        installed: Iterable[str],
        put_back: Callable[[dict[str, Entry | None]], Awaitable[None]],
    ) -> None:
        """Follow the files again, and take all that has happened since `hold` for set-up's doing.

        The `installed` folders stay out for good. Earlier changes that it wrote over are put back.
        """
        async with self._looking:
            held, self._held = self._held, None
            assert held is not None
            try:
                self._leftovers |= set(installed) - held.folders.keys()
                before, now = held.changes, (await self._look_best(True, False)).changes
                undone = {
                    path: new
                    for path, (_, new) in before.items()
                    if path not in now or not same(now[path].new, new)
                }
                if undone:
                    await put_back(undone)
                self._by_setup = {path: new for path, (_, new) in now.items() if path not in before}
                held = None
            finally:
                self._held = held
                self._stop()

    async def keep(self, picture: Picture, checkpoint: Checkpoint | None = None) -> Changes:
        """Make a picture the run's save. If this fails, the last save stands."""
        async with self._keeping:
            told = self._saved.no_room if self._saved else {}
            self._recent.append((time.monotonic(), self.changes))
            while self._recent[0][0] < time.monotonic() - _READERS_SECONDS:
                self._recent.popleft()
            try:
                await in_thread(self._keep, picture, checkpoint)
            finally:
                self._in_use[self.changes] = self.save.packs
            # What cannot be read is often a passing matter, so only the last save speaks of it.
            news = {path: why for path, why in picture.no_room.items() if path not in told}
            if news := news | ({} if checkpoint else picture.unread):
                log.warning("Not saved: %s.", some(news))
            return self.changes

    async def tidy(self) -> None:
        """Drop content that no save, and no `Changes` still in use, needs. Looks do this too."""
        async with self._looking:
            self._recent.clear()
            await in_thread(self._tidy, list(self._in_use.values()))

    @property
    def _is_settled(self) -> bool:
        return self._held is not None and not self._settings.artifacts

    async def _look_best(self, afresh: bool, thorough: bool) -> Picture:
        # A resumed run starts with the packs of the earlier one, which may be removed.
        repack = self._seen is None or self._is_wasteful(self._seen)
        try:
            if self._program and not (afresh or thorough or repack):
                with suppress(SandboxError):  # the agent may have killed it
                    return await self._look(Capture.touched, thorough, repack)
            return await self._look(Capture.whole, thorough, repack)
        except Denied:
            picture = await self._look(Capture.known, thorough, repack)
            self._stop()
            return picture

    async def _look(
        self, way: Callable[[Capture], Picture], thorough: bool, repack: bool
    ) -> Picture:
        """Raises `Denied` only where there are too many names, and `Capture.known` may yet do."""
        if not self._program or way is not Capture.touched:
            self._stop()
            self._program = await self._guest.spawn_program("workspace_scan", self._guest.cwd)
        needed, settings, held = list(self._in_use.values()), self._settings, self._held
        if held:  # what a check or a set-up command writes is not even fetched
            settings = settings.model_copy(update={"exclude": ("**",)})

        @disk.storing()
        def take(talk: Dialogue) -> Picture:
            self._tidy(needed)
            shelf, checks = shelves.Shelf(self._packs), AnswerChecks(self._settings)
            before = self._seen or self._at_start()
            facts = self._content, settings, self._baseline, before, thorough
            anew = before.brought if repack else {}
            with ExitStack() as unless_done:
                unless_done.callback(self._tidy, needed, always=True)
                picture = way(Capture(Scanner(talk, checks), shelf, *facts, anew, self._leftovers))
                packs = (file for file in shelf.written if file.suffix == ".pack")
                self._pack_sizes |= {pack.stem: pack.stat().st_size for pack in packs}
                checks.gathered([*picture.folders, *picture.unread, *picture.brought], picture.size)
                unless_done.pop_all()
            if held:
                return replace(picture, held=held, no_room=held.no_room | picture.no_room)
            return replace(picture, by_setup=self._by_setup) if self._by_setup else picture

        program, self._program = self._program, None  # a failure closes it
        try:
            self._seen = await talk_to(program, take)
        except Denied as denied:
            if denied.verdict.by == "max_files" and way is not Capture.known:
                raise
            error = SandboxError if denied.verdict.by == "forged" else LimitError
            raise error(denied.verdict.reason) from None
        self._program, self._in_use[self._seen] = program, self._seen.packs
        return self._seen

    def _stop(self) -> None:
        if self._program:
            self._program.close()
        self._program = None

    def _is_wasteful(self, picture: Picture) -> bool:
        """A pack stays whole for as long as one file in it is current."""
        stored = sum(self._pack_sizes.get(pack, 0) for pack in picture.packs)
        return stored > 2 * picture.size + SPARE_BYTES

    @disk.storing()
    def _tidy(self, needed: list[set[str]], *, always: bool = False) -> None:
        """Drop the packs that nothing needs. This must not overlap a look."""
        wanted = set[str]().union(*needed)
        if always or self._pack_sizes.keys() - wanted:
            wanted |= Applied.read(self.save.run_folder, unverified=True).packs
            shelves.prune(self._packs, wanted)
            self._pack_sizes = {pack: n for pack, n in self._pack_sizes.items() if pack in wanted}

    @disk.storing()
    def _keep(self, picture: Picture, checkpoint: Checkpoint | None) -> None:
        before = self.save
        save = before if picture is self._saved else self._describe(picture)
        files_changed = save != before
        save = replace(save, checkpoint=checkpoint)
        if self._saved and save == before:
            self._saved = picture
            return
        if self._saved is None and save.baseline:
            claims.claim_for_run(save.run_folder, save.baseline, self._baseline.packs)
            self._claim = None
        if files_changed:
            disk.flush([self._packs / f"{pack}.pack" for pack in save.packs - before.packs])
        save.write()
        self.save, self._saved = save, picture
        if files_changed:
            self.changes = Changes(save)
            artifacts.update(save.run_folder, before.artifacts, save.artifacts, save.content)

    def _describe(self, picture: Picture) -> Save:
        save, changes = self.save, picture.changes
        # While the files stay the same, so does the patch, whatever the host learns meanwhile.
        if changes.keys() != save.changes.keys() or not all(
            same(new, save.changes[path].new) for path, (_, new) in changes.items()
        ):
            secrets = self._secrets.reasons(changes, save.content, self._redactor())
            save = replace(save, held=held_back(self._baseline, changes, save.content, secrets))
        left_out = itertools.islice((picture.no_room | picture.unread).items(), _MAX_LEFT_OUT)
        kept = dict(artifacts.acceptable(picture.artifacts))
        return replace(save, changes=changes, artifacts=kept, left_out=dict(left_out))
