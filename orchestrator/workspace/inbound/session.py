"""One sandbox's workspace, as it is copied in."""

import logging
import os
import posixpath
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from orchestrator.config import SandboxConfig
from orchestrator.errors import LimitError
from orchestrator.store import store
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save
from orchestrator.text import some
from orchestrator.wire.guest import Guest
from orchestrator.workspace.conversation import Dialogue, talk_to
from orchestrator.workspace.inbound import loading
from orchestrator.workspace.inbound.selection import Selection
from orchestrator.workspace.inbound.source import Source
from orchestrator.workspace.nofollow import open_folder
from orchestrator.workspace.outbound.keeping import Keeper
from orchestrator.workspace.outbound.picture import Picture

log = logging.getLogger(__name__)


class Workspace:
    def __init__(
        self, guest: Guest, source: Source, config: SandboxConfig, at_start: Callable[[], Picture]
    ) -> None:
        baseline = source.baseline
        self.folder, self.withheld, self.ignored = (
            source.folder,
            baseline.withheld,
            baseline.ignored,
        )
        self.file_count = len(baseline.files)
        self.resumes = [run.name for run in source.earlier.lineage] if source.earlier else []
        """The runs whose files it started from."""
        self._baseline, self._name, self._claim = baseline, source.name, source.claim
        self._keeper = partial(Keeper, guest, baseline, config.workspace, at_start)

    @classmethod
    async def load(cls, guest: Guest, source: Source, config: SandboxConfig) -> Self:
        """Copy the source into the guest's working folder."""
        baseline, earlier = source.baseline, source.earlier
        if baseline.commit is None and not (earlier and earlier.changes):
            return cls(guest, source, config, partial(Picture.at_start, {}, {}, {}))

        @store.storing()
        def send(talk: Dialogue) -> Callable[[], Picture]:
            files = baseline.files
            if earlier:
                files = {p: entry for p, entry in files.items() if p not in earlier.changes}
                files |= {p: new for p, (_, new) in earlier.changes.items() if new}
            content = earlier.content if earlier else store.Content(store.shared())
            _require_room(baseline, content, config)
            signatures = loading.send(talk, content, baseline, files)
            return partial(Picture.at_start, baseline.files, files, signatures)

        async with await guest.spawn_program("workspace_load", guest.cwd) as program:
            return cls(guest, source, config, await talk_to(program, send))

    def keeper(self, run_folder: Path) -> Keeper:
        """What saves this workspace in a run's folder. Ask for one only."""
        inner = [folder for folder in self._baseline.scopes if folder]
        save = Save(run_folder, self.folder, self._name, self._baseline.head, inner, self.resumes)
        claim, self._claim = self._claim, None
        return self._keeper(save, claim)


async def copy_in(
    guest: Guest, host_path: str | os.PathLike[str], destination: str, config: SandboxConfig
) -> None:
    """Copy a file or folder in, chosen by the workspace's rules. Nothing there comes back."""
    path = Path(os.path.realpath(host_path))
    # The globs are about the workspace, not about this folder.
    settings = config.workspace.model_copy(update={"include": (), "exclude": (), "artifacts": ()})
    is_file = path.is_file()

    def send(talk: Dialogue) -> None:
        top = path.parent if is_file else path
        with open_folder(top) as root, store.storing(), tempfile.TemporaryDirectory() as packs:
            chosen = Selection(root, top, settings)
            if is_file:
                chosen.pick(path.name)
            else:
                chosen.walk()
            files = chosen.read(store.Shelf(Path(packs)))
            if is_file:
                files = {posixpath.basename(destination): entry for entry in files.values()}
            if chosen.withheld:
                log.info("Withheld from %s: %s.", some([str(top)]), some(chosen.withheld))
            loading.send(talk, store.Content(Path(packs)), Baseline(files, chosen.folders), files)

    folder = posixpath.dirname(destination) if is_file else destination
    async with await guest.spawn_program("workspace_load", folder) as program:
        await talk_to(program, send)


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
