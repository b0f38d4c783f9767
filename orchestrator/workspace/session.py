"""One sandbox's workspace, from the copy in to the last save."""

from __future__ import annotations

import asyncio
import logging
import os
import posixpath
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from orchestrator.errors import LimitError
from orchestrator.wire.guest import Guest
from orchestrator.workspace import artifacts, loading, store, withholding
from orchestrator.workspace.applied import Applied
from orchestrator.workspace.baseline import Baseline
from orchestrator.workspace.capture import Capture, Picture
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.conversation import Conversation, converse
from orchestrator.workspace.listing import some
from orchestrator.workspace.nofollow import open_folder
from orchestrator.workspace.saves import Save, packs_of
from orchestrator.workspace.scanner import too_much
from orchestrator.workspace.screening import screen
from orchestrator.workspace.selection import Selection, select
from orchestrator.workspace.source import Source, read_files
from orchestrator.workspace.tree import compare

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig

log = logging.getLogger(__name__)


class Workspace:
    def __init__(
        self, guest: Guest, source: Source, config: SandboxConfig, picture: Picture
    ) -> None:
        self.folder = source.folder
        self.withheld = source.baseline.withheld
        """Secrets and files that could not be copied, each with the reason."""
        self.ignored = source.baseline.ignored
        self.file_count = len(source.baseline.files)
        self._guest, self._source, self._settings = guest, source, config.workspace
        self._root = guest.cwd
        self._picture = picture
        self._saving = asyncio.Lock()
        self._last: tuple[Save, Changes] | None = None
        self._in_use: weakref.WeakKeyDictionary[Changes, set[str]] = weakref.WeakKeyDictionary()

    @classmethod
    async def load(cls, guest: Guest, source: Source, config: SandboxConfig) -> Self:
        """Copy the source into the guest's working folder."""
        baseline, earlier = source.baseline, source.earlier
        if baseline.commit is None and not (earlier and earlier.changes):
            return cls(guest, source, config, Picture())

        def send(talk: Conversation) -> Picture:
            files, unchanged = baseline.files, baseline.files
            if earlier:
                # The earlier run may be removed, so the first save fetches its changes anew.
                unchanged = {p: entry for p, entry in files.items() if p not in earlier.changes}
                files = unchanged | {p: new for p, (_, new) in earlier.changes.items() if new}
            content = earlier.content if earlier else store.Content(store.shared())
            with store.storing():
                _require_room(baseline, content, config)
                return Picture(unchanged, signatures=loading.send(talk, content, baseline, files))

        return cls(guest, source, config, await converse(guest, "workspace_load", guest.cwd, send))

    async def save(self, run_folder: Path, *, thorough: bool = False) -> Changes:
        """Find the changes and store them. If this fails, the last save stands.

        A write through a memory map can leave a file's times as they were. `thorough` reads
        every file to find those too, which the last save of a run should.
        """

        def capture(talk: Conversation) -> Changes:
            with store.storing():
                return self._save(talk, run_folder, thorough)

        async with self._saving:
            return await converse(self._guest, "workspace_scan", self._root, capture)

    def _save(self, talk: Conversation, run_folder: Path, thorough: bool) -> Changes:
        baseline, last = self._source.baseline, self._last
        shelf = store.Shelf(packs_of(run_folder))
        save = last[0] if last else self._begin(run_folder)
        content = save.content
        try:
            picture = Capture(talk, baseline, self._picture, content, self._settings, thorough).run(
                shelf
            )
            changes = compare(baseline.files, picture.files)
            kept = dict(artifacts.acceptable(picture.artifacts))
            if not last or changes != save.changes or kept != save.artifacts:
                before, held = save.artifacts, screen(baseline, changes, content.read)
                save = replace(save, changes=changes, held=held, artifacts=kept)
                self._require_bounded(save)
                shelf.flush()
                save.write()
                last = self._last = (save, Changes(save))
                self._in_use[last[1]] = save.packs
                artifacts.update(run_folder, before, kept, content)
            if skipped := picture.skipped.items() - self._picture.skipped.items():
                log.warning("Not saved: %s.", some(dict(skipped)))
            self._picture = picture
            return last[1]
        finally:
            self._prune(shelf.folder, run_folder)

    def _begin(self, run_folder: Path) -> Save:
        """Make the run the keeper of its baseline."""
        source, earlier = self._source, self._source.earlier
        if source.name:
            claim = "".join(f"{name}\n" for name in [source.name, *source.baseline.packs])
            store.replace_durably(run_folder / store.RUN_CLAIM, claim.encode())
            self._source = replace(source, claim=None)
        return Save(
            run_folder,
            folder=source.folder,
            baseline=source.name,
            head=source.baseline.head,
            repositories=[folder for folder in source.baseline.scopes if folder],
            resumes=[earlier.run_folder.name, *earlier.resumes] if earlier else [],
        )

    def _require_bounded(self, save: Save) -> None:
        """Many saves, each within the limits, must not add up to more."""
        settings = self._settings
        entries = {p: new for p, (_, new) in save.changes.items() if new} | save.artifacts
        if len(entries) > settings.max_files:
            raise too_much(f"{settings.max_files:,} files", "max_files")
        # A pack stays whole for as long as one file in it is current, so allow for some waste.
        stored = sum(save.content.locate(pack).stat().st_size for pack in save.packs)
        size = sum(entry.size for entry in entries.values())
        if size > settings.max_size or stored > 4 * settings.max_size + 2**24:
            raise too_much(f"{settings.max_size:,} bytes", "max_size")

    def _prune(self, packs: Path, run_folder: Path) -> None:
        """Drop content that neither the last save nor a `Changes` still in use needs."""
        needed = {entry.pack for entry in self._picture.artifacts.values()}
        store.prune(packs, needed.union(Applied.read(run_folder).packs, *self._in_use.values()))


async def copy_in(
    guest: Guest, host_path: str | os.PathLike[str], destination: str, config: SandboxConfig
) -> None:
    """Copy a file or folder in, chosen by the workspace's rules. Nothing there comes back."""
    path = Path(os.path.realpath(host_path))
    # The globs are about the workspace, not about this folder.
    settings = config.workspace.model_copy(update={"include": (), "exclude": (), "artifacts": ()})
    is_file = path.is_file()

    def send(talk: Conversation) -> None:
        top = path.parent if is_file else path
        with open_folder(top) as root, store.storing(), tempfile.TemporaryDirectory() as packs:
            if not is_file:
                chosen = select(root, top, settings)
            elif secret := withholding.by_name(str(path)):
                chosen = Selection(top, withheld={path.name: secret})
            else:
                chosen = Selection(top, files=[path.name])
            files = read_files(root, chosen, store.Shelf(Path(packs)), settings)
            if is_file:
                files = {posixpath.basename(destination): entry for entry in files.values()}
            if chosen.withheld:
                log.info("Withheld from %s: %s.", some([str(top)]), some(chosen.withheld))
            loading.send(talk, store.Content(Path(packs)), Baseline(files, chosen.folders), files)

    folder = posixpath.dirname(destination) if is_file else destination
    await converse(guest, "workspace_load", folder, send)


def _require_room(baseline: Baseline, content: store.Content, config: SandboxConfig) -> None:
    packs = sum(content.locate(name).stat().st_size for name in baseline.packs)
    needed = packs + sum(entry.size for entry in baseline.files.values())
    limits, in_memory = config.limits, config.workspace.storage == "memory"
    if needed > limits.disk or (in_memory and needed > limits.memory):
        mend = (
            "limits.disk"
            if needed > limits.disk
            else 'limits.memory, or set workspace.storage = "disk"'
        )
        raise LimitError(
            f"The workspace and its baseline commit need {needed / 2**20:,.0f} MiB in the sandbox. "
            f"Raise {mend}."
        )
