"""What a sandbox starts from: a copy of the user's folder, taken once and kept in the store.

The folder is read here and never again until `apply`, so the record and the sandbox hold the same
bytes even if the user goes on working.
"""

import functools
import logging
import os
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from anyio.from_thread import check_cancelled

from orchestrator.config import SandboxConfig
from orchestrator.config.paths import home
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import ConfigError
from orchestrator.guard.files.rules import ALWAYS_IGNORED
from orchestrator.guard.files.tree import Tree
from orchestrator.guard.remote import Remote
from orchestrator.store import claims, disk, packs, shelves
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save
from orchestrator.store.seen import Seen
from orchestrator.text import one_line, some
from orchestrator.workspace.checkout import mirror
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.checkout.repository import peek
from orchestrator.workspace.inbound import near_misses
from orchestrator.workspace.inbound.selection import Selection, too_large
from orchestrator.workspace.nofollow import open_folder

log = logging.getLogger(__name__)

# No name or time of its own, so that the same files always give the same commit.
_SIGNATURE = "Sandbox <sandbox@example.invalid> 946684800 +0000"


@dataclass(frozen=True)
class Source:
    """Any number of sandboxes may be loaded from one."""

    folder: Path | None
    """None for files that came from a URL."""
    baseline: Baseline
    name: str | None = None
    """The baseline's name in the store. None for a sandbox that starts empty."""
    earlier: Save | None = None
    """The save that a resumed run carries on from."""
    claim: claims.Claim | None = field(default=None, repr=False)

    @classmethod
    def of(cls, workspace: Path | Remote | None, config: SandboxConfig) -> Self:
        """Call it in a worker thread, whose cancellation stops a fetch."""
        if not isinstance(workspace, Remote):
            return cls.scan(workspace, config)
        with mirror.checked_out(workspace, config.workspace, None, check_cancelled) as folder:
            mirror.warn_of_gaps(folder)
            return replace(cls.scan(folder, config), folder=None)

    @classmethod
    def scan(cls, folder: Path | None, config: SandboxConfig) -> Self:
        if folder is None:
            return cls(None, Baseline(scopes={"": [ALWAYS_IGNORED]}))
        folder = Path(os.path.realpath(folder))
        with open_folder(folder) as root, disk.storing(), ExitStack() as unless_done:
            chosen = Selection(root, folder, config.workspace, _state_inside(folder))
            chosen.walk()
            chosen.leave_out(near_misses.find(chosen, config.workspace))
            claim = claims.Claim()
            unless_done.callback(claim.release)
            baseline = _commit(chosen, claim, config.workspace)
            name = claim.put(baseline.encode(), ".json")
            unless_done.pop_all()
        if claim.written:  # the sandbox need not wait for the disk
            threading.Thread(target=disk.flush, args=[claim.written], daemon=True).start()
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
        return cls.of_save(save, config)

    @classmethod
    def of_save(cls, save: Save, config: SandboxConfig) -> Self:
        if save.baseline is None:
            return replace(cls.scan(None, config), earlier=save)
        with disk.storing(), ExitStack() as unless_done:
            claim = claims.Claim()
            unless_done.callback(claim.release)
            claim.keep(claims.needed_by(save.run_folder))
            baseline = Baseline.stored(save.baseline)
            unless_done.pop_all()
        return cls(save.folder, baseline, save.baseline, save, claim)

    @functools.cached_property
    def files(self) -> Tree:
        """The baseline's, with the changes of the run that is resumed."""
        if not self.earlier:
            return self.baseline.files
        changes = self.earlier.changes
        kept = {path: entry for path, entry in self.baseline.files.items() if path not in changes}
        return kept | {path: new for path, (_, new) in changes.items() if new}

    @property
    def content(self) -> shelves.Content:
        return self.earlier.content if self.earlier else shelves.Content(shelves.shared())

    @functools.cached_property
    def size(self) -> int:
        """What it takes in a sandbox: the files, and the packs of their commit."""
        content = self.content
        with disk.storing():
            packs = sum(content.locate(name).stat().st_size for name in self.baseline.packs)
        return packs + sum(entry.size for entry in self.baseline.files.values())

    def release(self) -> None:
        """No sandbox needs this any more. What a run has saved from it stays. Safe to repeat."""
        if self.claim:
            self.claim.release()


def _state_inside(folder: Path) -> str:
    if (state := home().resolve()) == folder:
        raise ConfigError("The workspace is ORCHESTRATOR_HOME itself. Choose another folder.")
    return str(state.relative_to(folder)) if state.is_relative_to(folder) else ""


def _commit(chosen: Selection, shelf: claims.Claim, settings: WorkspaceSettings) -> Baseline:
    files, repository = chosen.read(shelf, Seen(shelf)), chosen.repository
    head = repository.head() if repository else None
    history, shallow, parent = [], b"", ""
    if settings.history and repository:
        if repository.way_to(chosen.top):
            raise ConfigError(
                "workspace.history would send in files from outside the workspace, which is a "
                f"subfolder. Use {one_line(str(repository.top))} as the workspace, or turn it off."
            )
        objects = repository.objects("workspace.history")
        if head:
            shallow, parent = peek(repository.common, "shallow", 2**20), f"parent {head}\n"
            history = [_pack_history(objects, head, shallow, shelf, settings.max_size)]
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
        git_packs=[*history, shelf.put_pack(*pack.finish())],
        shallow=shallow.decode(errors="replace"),
    )


def _pack_history(
    objects: Path, head: str, shallow: bytes, shelf: shelves.Shelf, limit: int
) -> str:
    """The commits that lead to HEAD: no other branch, stash, remote, hook or setting."""
    # With one thread the same history gives the same bytes, and so is stored once.
    command = ["pack-objects", "--revs", "--stdout", "--delta-base-offset", "--threads=1"]
    try:
        with Scratch() as git, shelf.draft() as draft, draft.open("w+b") as file:
            git.borrow(objects)
            (git.folder / "shallow").write_bytes(shallow)
            git.run(*command, stdin=f"{head}\n".encode(), stdout=file)
            if draft.stat().st_size > limit:
                raise too_large(f"{limit:,} bytes of history", "max_size")
            file.seek(0)
            git.run("index-pack", "--stdin", "history.pack", stdin=file)
            return shelf.put_pack(draft, (git.folder / "history.idx").read_bytes())
    except GitFailed as error:
        raise ConfigError(
            f"Cannot copy the git history: {error.reason}. A partial clone lacks some of it; "
            "make a full clone, or turn workspace.history off."
        ) from None
