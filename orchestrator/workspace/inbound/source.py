"""What a sandbox starts from: a copy of the user's folder, taken once and kept in the store.

The folder is read here and never again until `apply`, so the record and the sandbox hold the same
bytes even if the user goes on working.
"""

from __future__ import annotations

import logging
import os
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from orchestrator.config.paths import home
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import ConfigError
from orchestrator.guard.files import withholding
from orchestrator.guard.files.rules import Rules
from orchestrator.guard.files.tree import LINK, Entry, mode_of
from orchestrator.store import claims, packs, store
from orchestrator.store.baseline import Baseline
from orchestrator.store.packer import LARGE, Packer
from orchestrator.store.saves import Save
from orchestrator.text import one_line, some
from orchestrator.workspace.inbound import near_misses
from orchestrator.workspace.inbound.history import pack_history
from orchestrator.workspace.inbound.selection import ALWAYS_IGNORED, Selection, select, too_large
from orchestrator.workspace.nofollow import Root, open_folder

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig

log = logging.getLogger(__name__)

# No name or time of its own, so that the same files always give the same commit.
_SIGNATURE = "Sandbox <sandbox@example.invalid> 946684800 +0000"


@dataclass(frozen=True)
class Source:
    """Any number of sandboxes may be loaded from one."""

    folder: Path | None
    baseline: Baseline
    name: str | None = None
    """The baseline's name in the store. None for a sandbox that starts empty."""
    earlier: Save | None = None
    """The save that a resumed run carries on from."""
    claim: store.Claim | None = field(default=None, repr=False)

    @classmethod
    def scan(cls, folder: Path | None, config: SandboxConfig) -> Self:
        if folder is None:
            return cls(None, Baseline(scopes={"": [ALWAYS_IGNORED]}))
        folder = Path(os.path.realpath(folder))
        with open_folder(folder) as root, store.storing():
            chosen = select(root, folder, _without_home(config.workspace, folder))
            near_misses.settle(chosen, config.workspace)
            claim = store.Claim()
            with claim.released_on_failure():
                files = read_files(root, chosen, claim, config.workspace)
                baseline = _commit(chosen, files, claim, config.workspace)
                name = claim.put(baseline.encode(), ".json")
        if claim.written:  # the sandbox need not wait for the disk
            threading.Thread(target=claim.flush, name="workspace-flush", daemon=True).start()
        if baseline.ignored:
            log.info("Left out as ignored: %s.", some(baseline.ignored))
        return cls(folder, baseline, name, claim=claim)

    @classmethod
    def saved(cls, run_folder: Path, config: SandboxConfig) -> Self:
        """An earlier run's files as last saved. Changes stay measured from its own baseline."""
        save = Save.read(run_folder)
        if save is None:
            raise ConfigError(
                f"Run {run_folder.name} ended before its first save, so there is nothing to "
                "resume. Start it again; a shorter workspace.save_every saves sooner."
            )
        if save.baseline is None:
            return replace(cls.scan(None, config), earlier=save)
        with store.storing(), (claim := store.Claim()).released_on_failure():
            claim.keep(claims.needed_by(run_folder))
            baseline = Baseline.stored(save.baseline)
        return cls(save.folder, baseline, save.baseline, save, claim)

    def release(self) -> None:
        """No sandbox needs this any more. What a run has saved from it stays. Safe to repeat."""
        if self.claim:
            self.claim.release()


def read_files(
    root: Root, chosen: Selection, shelf: store.Shelf, settings: WorkspaceSettings
) -> dict[str, Entry]:
    """Store the chosen files. Any that prove secret or unreadable join `chosen.withheld`."""
    packer, rules, allowance = Packer(shelf), Rules(settings), settings.max_size
    for path in chosen.files:
        try:
            descriptor, status = root.descriptor(path)
        except OSError as error:
            chosen.withheld[path] = f"unreadable: {error.strerror}"
            continue
        try:
            allowance -= status.st_size
            if allowance < 0:
                raise too_large(f"{settings.max_size:,} bytes", "max_size")
            wanted = status.st_size if status.st_size <= LARGE else withholding.ENOUGH
            if len(data := os.pread(descriptor, wanted, 0)) < wanted:
                raise EOFError
            # By its whole path, as the folder itself may be .aws or .docker.
            secret = withholding.by_content(f"{chosen.top}/{path}", data)
            if secret and not rules.names(path):
                chosen.withheld[path] = secret
            elif status.st_size <= LARGE:
                packer.add(path, mode_of(status.st_mode), data)
            else:
                with open(descriptor, "rb", closefd=False) as file:
                    packer.add_large(path, mode_of(status.st_mode), file, status.st_size)
        except EOFError:
            raise ConfigError(f"{one_line(path)} shrank while it was read. Try again.") from None
        finally:
            os.close(descriptor)
    for path in chosen.links:
        try:
            target = root.target(path)
        except OSError as error:
            chosen.withheld[path] = f"unreadable: {error.strerror}"
        else:
            packer.add(path, LINK, target)
    return dict(sorted(packer.finish().items()))


def _without_home(settings: WorkspaceSettings, folder: Path) -> WorkspaceSettings:
    """Our own state, with its keys and other people's runs, never goes in."""
    state = home().resolve()
    if state == folder:
        raise ConfigError("The workspace is ORCHESTRATOR_HOME itself. Choose another folder.")
    if not state.is_relative_to(folder):
        return settings
    literal = "".join(f"\\{c}" if c in "\\*?[ " else c for c in str(state.relative_to(folder)))
    return settings.model_copy(update={"exclude": (*settings.exclude, literal)})


def _commit(
    chosen: Selection, files: dict[str, Entry], shelf: store.Shelf, settings: WorkspaceSettings
) -> Baseline:
    repository = chosen.repository
    head = repository.head() if repository else None
    git_packs, shallow, parent = [], "", ""
    if settings.history and repository:
        if repository.way_to(chosen.top):
            raise ConfigError(
                "workspace.history would send in files from outside the workspace, which is a "
                f"subfolder. Use {one_line(str(repository.top))} as the workspace, or turn it off."
            )
        repository.objects("workspace.history")
        if head:
            history, shallow = pack_history(repository, head, shelf, settings.max_size)
            git_packs, parent = [history], f"parent {head}\n"
    pack = packs.Pack()
    tree = packs.add_trees(pack, files).hex()
    text = f"tree {tree}\n{parent}author {_SIGNATURE}\ncommitter {_SIGNATURE}\n\nBaseline\n"
    commit, _ = pack.add(b"commit", text.encode())
    return Baseline(
        files=files,
        folders=chosen.folders,
        withheld=dict(sorted(chosen.withheld.items())),
        ignored=chosen.ignored,
        scopes=chosen.scopes,
        pointers=chosen.pointers,
        head=head,
        commit=commit.hex(),
        git_packs=[*git_packs, shelf.put_pack(pack)],
        shallow=shallow,
    )
