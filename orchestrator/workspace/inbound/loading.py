"""Sends stored files into the sandbox, and the repository that goes with them."""

import io
import logging
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Self

from orchestrator import backends
from orchestrator.config import SandboxConfig
from orchestrator.errors import LimitError
from orchestrator.guard.files.leftovers import Leftovers, Names, divide
from orchestrator.guard.files.tree import Entry, Tree, ancestors, encode, folders_above
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.store import disk, shelves
from orchestrator.store.baseline import Baseline, Row, by_pack
from orchestrator.store.packer import LARGE, Packer
from orchestrator.store.saves import Save
from orchestrator.tasks import in_thread
from orchestrator.text import some
from orchestrator.wire.guest import Guest
from orchestrator.workspace.delivery.secrets import SecretWatch
from orchestrator.workspace.dialogue import Dialogue, talk_to
from orchestrator.workspace.inbound.selection import Selection
from orchestrator.workspace.inbound.source import Source
from orchestrator.workspace.nofollow import open_folder
from orchestrator.workspace.outbound.keeping import Keeper
from orchestrator.workspace.outbound.picture import Picture

log = logging.getLogger(__name__)

SIGNATURE = 24
"""The length of the guest's token for "this file as it is now". It means nothing to the host."""

_CHUNK = 2**22
_GIT_FOLDERS = [".git/objects/pack", ".git/refs/heads", ".git/info", ".git/hooks"]
_GIT_FILES = {
    "HEAD": "ref: refs/heads/main\n",
    # Repacking would take memory and save none that matters.
    "config": (
        "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n"
        "[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n"
    ),
    # The baseline holds the files' exact bytes, so git must not convert them either.
    "info/attributes": "* -text -eol -filter -ident -working-tree-encoding\n",
}


class Workspace:
    """The files that one sandbox was loaded with."""

    def __init__(
        self,
        guest: Guest,
        source: Source,
        config: SandboxConfig,
        at_start: Callable[[], Picture],
        leftovers: frozenset[str],
    ) -> None:
        baseline = source.baseline
        self.withheld, self.file_count = baseline.withheld, len(baseline.files)
        self.baseline_commit = baseline.commit
        self.leftovers = leftovers
        """What cached set-up made here. It is no part of the changes."""
        self.resumes = [run.name for run in source.earlier.lineage] if source.earlier else []
        """The runs whose files it started from."""
        self._folder, self._baseline = source.folder, baseline
        self._name, self._claim = source.name, source.claim
        self._secrets = SecretWatch(source.earlier)
        self._keeper = partial(Keeper, guest, baseline, config.workspace, at_start)

    @classmethod
    async def load(
        cls, guest: Guest, source: Source, config: SandboxConfig, already: Names | None = None
    ) -> Self:
        """Copy the source into the guest's working folder, where set-up has left `already`."""
        baseline, earlier, files = source.baseline, source.earlier, source.files
        left = await in_thread(_leftovers, source, already) if already else Leftovers()
        if baseline.commit is None and not (earlier and earlier.changes):
            return cls(guest, source, config, partial(Picture.at_start, {}, {}, {}), left.kept)

        @disk.storing()
        def unpack(talk: Dialogue) -> Callable[[], Picture]:
            _require_room(source, config)
            talk.say(("remove", [*map(encode, left.in_the_way)]))
            signatures = send(talk, source.content, baseline, files, left.kept)
            return partial(Picture.at_start, baseline.files, files, signatures)

        async with await guest.spawn_program("workspace_load", guest.cwd) as program:
            return cls(guest, source, config, await talk_to(program, unpack), left.kept)

    def keeper(self, run_folder: Path, redactor: Callable[[], Redactor]) -> Keeper:
        """What saves this workspace in a run's folder. Ask for one only.

        `redactor` gives the secrets that the run has learnt by then.
        """
        inner = [folder for folder in self._baseline.scopes if folder]
        save = Save(run_folder, self._folder, self._name, self._baseline.head, inner, self.resumes)
        claim, self._claim = self._claim, None
        return self._keeper(save, claim, self.leftovers, self._secrets, redactor)


def _leftovers(source: Source, names: Names) -> Leftovers:
    baseline, files = source.baseline, source.files
    folders = folders_above(files).union(baseline.folders)
    return divide(names, baseline.files.keys() | files.keys(), folders)


async def put(guest: Guest, content: shelves.Content, files: Mapping[str, Entry | None]) -> None:
    """Write these files over whatever is at their paths, or with None, remove that."""

    @disk.storing()
    def unpack(talk: Dialogue) -> None:
        talk.say(("remove", [*map(encode, files)]))
        with tempfile.TemporaryDirectory() as packs:
            # A stored pack holds other files too, and this sandbox may not be meant to see them.
            with Packer(shelves.Shelf(Path(packs))) as packer:
                for path, entry in files.items():
                    if entry:
                        _add(packer, path, entry, content.read(entry))
                alone = packer.finish()
            send(talk, shelves.Content(Path(packs)), Baseline(), alone)

    async with await guest.spawn_program("workspace_load", guest.cwd) as program:
        await talk_to(program, unpack)


def _add(packer: Packer, path: str, entry: Entry, data: bytes) -> None:
    if entry.size > LARGE:
        packer.add_large(path, entry.mode, io.BytesIO(data), entry.size)
    else:
        packer.add(path, entry.mode, data)


async def copy_in(
    guest: Guest, host_path: str | os.PathLike[str], destination: str, config: SandboxConfig
) -> None:
    """Copy a file or folder in, chosen by the workspace's rules. Nothing there comes back."""
    folder, name = posixpath.split(destination)
    await copy_together(guest, {name: Path(os.path.realpath(host_path))}, folder, config)


async def copy_together(
    guest: Guest, parts: Mapping[str, Path], folder: str, config: SandboxConfig
) -> None:
    """As `copy_in`, for real paths by their names below `folder`."""
    # The globs are about the workspace, not about these.
    settings = config.workspace.model_copy(update={"include": (), "exclude": (), "artifacts": ()})

    def read(name: str, path: Path, shelf: shelves.Shelf) -> tuple[dict[str, Entry], list[str]]:
        top = path.parent if (is_file := path.is_file()) else path
        with open_folder(top) as root:
            chosen = Selection(root, top, settings)
            if is_file:
                chosen.pick(path.name)
            else:
                chosen.walk()
            files = chosen.read(shelf)
        if chosen.withheld:
            log.info("Withheld from %s: %s.", some([str(top)]), some(chosen.withheld))
        if is_file:
            return {name: files[path.name]} if files else {}, []
        folders = [name, *(f"{name}/{each}" for each in chosen.folders)]
        return {f"{name}/{each}": entry for each, entry in files.items()}, folders

    def unpack(talk: Dialogue) -> None:
        files, folders = dict[str, Entry](), list[str]()
        with disk.storing(), tempfile.TemporaryDirectory() as packs:
            for name, path in parts.items():
                its_files, its_folders = read(name, path, shelves.Shelf(Path(packs)))
                files |= its_files
                folders += its_folders
            send(talk, shelves.Content(Path(packs)), Baseline(files, folders), files)

    async with await guest.spawn_program("workspace_load", folder) as program:
        await talk_to(program, unpack)


def send(
    talk: Dialogue,
    content: shelves.Content,
    baseline: Baseline,
    files: Tree,
    leftovers: Collection[str] = (),
) -> dict[str, bytes]:
    """Put `files` in place, over the baseline's commit if it has one. Returns their signatures."""
    repository = baseline.commit is not None
    empty = [  # unless a resumed run has put a file in their place
        folder
        for folder in baseline.folders
        if folder not in baseline.parents and files.keys().isdisjoint([folder, *ancestors(folder)])
    ]
    folders = folders_above([*files, *(f"{each}/" for each in empty + _GIT_FOLDERS * repository)])
    talk.say(("folders", sorted(map(encode, folders))))

    rows = baseline.rows if files is baseline.files else by_pack(files)
    kept = set(baseline.packs) if repository else set()
    replaced = {path for path, entry in baseline.files.items() if files.get(path) is not entry}
    signed: list[str] = []
    for name in sorted(kept | rows.keys()):
        pack, inside = content.locate(name), f".git/objects/pack/pack-{name}".encode()
        places = [(encode(row[0]), row[1], row[4]) for row in rows.get(name, [])]
        talk.say(("pack", pack.stat().st_size, inside + b".pack" if name in kept else None, places))
        with pack.open("rb") as file:
            while chunk := file.read(_CHUNK):
                talk.send(chunk)
        if name in kept:
            talk.say(("file", inside + b".idx", pack.with_suffix(".idx").read_bytes()))
            original = baseline.rows.get(name, [])
            present = [row for row in original if row[0] not in replaced]
            talk.say(("track", _tracked(present), True))
            if replaced:
                talk.say(("track", _tracked(row for row in original if row[0] in replaced), False))
            signed += [row[0] for row in present]

    if not repository:
        talk.say(("end",))
        talk.take(1)
        return {}
    for name, text in _git_files(baseline, leftovers).items():
        talk.say(("file", f".git/{name}".encode(), encode(text)))
    talk.say(("index",))
    signatures = {path: talk.take(SIGNATURE) for path in signed}
    talk.take(1)
    return signatures


def _tracked(rows: Iterable[Row]) -> list[tuple[bytes, int, bytes]]:
    return [(encode(path), mode, bytes.fromhex(oid)) for path, mode, oid, _, _ in rows]


def _git_files(baseline: Baseline, leftovers: Collection[str]) -> dict[str, str]:
    # Patterns from above a subfolder are left out where they name a path, which would be wrong.
    excludes = [
        line
        for outer in baseline.scopes[""]
        for line in outer.text.split("\n")
        if line and not (outer.prefix and "/" in line.rstrip("/").removeprefix("**/"))
    ]
    excludes += [
        "/" + re.sub(r"([\\*?[ ])", r"\\\1", p) for p in sorted(leftovers) if "\n" not in p
    ]
    return {
        **_GIT_FILES,
        "refs/heads/main": f"{baseline.commit}\n",
        "info/exclude": "".join(f"{line}\n" for line in excludes),
        **({"shallow": baseline.shallow} if baseline.shallow else {}),
    }


def _require_room(source: Source, config: SandboxConfig) -> None:
    needed, limits, in_memory = source.size, config.limits, config.workspace.storage != "disk"
    if needed > limits.disk or (in_memory and needed > limits.memory):
        mend = "limits.disk" if needed > limits.disk else "limits.memory"
        if needed <= limits.disk and backends.chosen(config).has_disk:
            mend += ', or set workspace.storage = "disk"'
        raise LimitError(
            f"The workspace and its baseline commit need {needed / 2**20:,.0f} MiB in the sandbox. "
            f"Raise {mend}."
        )
