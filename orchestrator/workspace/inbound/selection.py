"""Walks the user's folder, and stores the files that `guard.files.rules` lets in.

The walk reads only names and ignore files, so a workspace past the limits is refused unread.
"""

import logging
import os
import stat
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import ConfigError, LimitError
from orchestrator.guard.files import screening, withholding
from orchestrator.guard.files.rules import ALWAYS_IGNORED, MAX_IGNORE_FILE, Outer, PathRules, Place
from orchestrator.guard.files.tree import (
    LINK,
    Entry,
    ancestors,
    folders_above,
    join,
    mode_of,
    too_long,
)
from orchestrator.guard.model import choice
from orchestrator.guard.verdict import Verdict
from orchestrator.store import shelves
from orchestrator.store.packer import LARGE, Packer, ends_pack
from orchestrator.store.seen import Seen, stamp
from orchestrator.text import one_line
from orchestrator.workspace.checkout.repository import Repository, peek, pointer, users_ignores
from orchestrator.workspace.delivery import recovery
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)


def too_large(what: str, setting: str) -> LimitError:
    return LimitError(
        f"The workspace has more than {what}. Leave some out with .gitignore or "
        f"workspace.exclude, or raise workspace.{setting}."
    )


@dataclass
class _Tracked:
    """The paths that git tracks, and the folders above them. An index is read at first need."""

    unread: list[tuple[Repository, str, str]] = field(default_factory=list)
    paths: set[str] = field(default_factory=set)

    def __contains__(self, path: object) -> bool:
        while self.unread:
            repository, way, here = self.unread.pop()
            inside = (here + p[len(way) :] for p in repository.tracked() if p.startswith(way))
            paths = [each for each in inside if not too_long(each)]
            self.paths.update(paths, folders_above(paths))
        return path in self.paths


class Selection:
    """What it finds is kept under the same names as in a `Baseline`."""

    def __init__(self, root: Root, top: Path, settings: WorkspaceSettings, state: str = "") -> None:
        self.top = top
        self.repository: Repository | None = None
        self.files: list[str] = []
        self.links: list[str] = []
        self.folders: list[str] = []
        self.withheld: dict[str, str] = {}
        self.ignored: list[str] = []
        self.scopes: dict[str, list[Outer]] = {}
        self.pointers: dict[str, str] = {}
        logins = (Path(os.environ[name]) for name in choice.LOGIN_FILES if os.environ.get(name))
        paths = [os.path.relpath(os.path.realpath(file.expanduser()), top) for file in logins]
        self._root, self._settings = root, settings
        self._rules = PathRules(settings, state, logins=paths)
        self._tracked, self._size = _Tracked(), 0
        self._top, self._allowance = str(top), settings.max_size
        self._stamps: dict[str, bytes] = {}
        self._large: set[str] = set()

    def walk(self) -> None:
        recovery.require_whole(self.top)
        repository = Repository.around(self.top)
        if repository and not _disowns(repository, self.top):
            self.repository = repository
            self._join(
                repository, "", repository.way_to(self.top), repository.ignores_above(self.top)
            )
        else:
            self.scopes[""] = [ALWAYS_IGNORED, Outer("", users_ignores())]
        self._visit("", Place())

    def pick(self, name: str) -> None:
        """One file, in place of a walk. Its whole path on the host may show it to be a secret."""
        if self._obey(name, withholding.by_name(str(self.top / name))):
            self.files.append(name)

    def leave_out(self, paths: Set[str]) -> None:
        for chosen in (self.files, self.links, self.folders) if paths else ():
            chosen[:] = [path for path in chosen if paths.isdisjoint([path, *ancestors(path)])]
        self.ignored += sorted(paths)

    def read(self, shelf: shelves.Shelf, seen: Seen | None = None) -> dict[str, Entry]:
        """Store the chosen files. Any that prove secret or unreadable are withheld."""
        known: dict[str, Entry] = {}
        fresh: list[dict[str, bytes]] = []
        with Packer(shelf) as packer:
            for batch in self._batches():
                if seen and (recalled := self._recall(batch, seen)):
                    known |= recalled
                    continue
                stamps = {
                    path: stamp(status)
                    for path in batch
                    if (status := self._store(path, packer)) and seen and seen.is_steady(status)
                }
                if len(stamps) == len(batch):
                    fresh.append(stamps)
                packer.cut()
            for path in self.links:
                try:
                    target = self._root.target(path)
                except OSError as error:
                    self._unreadable(path, error)
                else:
                    packer.add(path, LINK, target)
            known |= packer.finish()
        if seen:
            for stamps in fresh:
                seen.note(stamps, known)
        return {path: known[path] for path in sorted(known)}

    def _batches(self) -> Iterator[list[str]]:
        """Files that share no pack with any others."""
        batch = []
        for path in self.files:
            if path in self._large:
                yield [path]
                continue
            batch.append(path)
            if ends_pack(path):
                yield batch
                batch = []
        if batch:
            yield batch

    def _recall(self, batch: list[str], seen: Seen) -> dict[str, Entry] | None:
        """No verdict is remembered, as the settings or the guard may have changed since."""
        files = seen.recall((path, self._stamps[path]) for path in batch)
        if not files or not all(
            self._rules.admit_content(self._top, path, data).allowed
            for path, data in seen.content.beginnings(files, withholding.ENOUGH)
        ):
            return None
        self._charge(sum(entry.size for entry in files.values()))
        return files

    def _store(self, path: str, packer: Packer) -> os.stat_result | None:
        """The file's status from before it was read, or None if it is withheld."""
        try:
            descriptor, status = self._root.descriptor(path)
        except OSError as error:
            self._unreadable(path, error)
            return None
        try:
            mode, size = mode_of(status.st_mode), status.st_size
            self._charge(size)
            wanted = size if size <= LARGE else withholding.ENOUGH
            if len(data := os.pread(descriptor, wanted, 0)) < wanted:
                raise EOFError
            if not self._obey(path, self._rules.admit_content(self._top, path, data)):
                return None
            if size <= LARGE:
                packer.add(path, mode, data)
            else:
                with open(descriptor, "rb", closefd=False) as file:
                    packer.add_large(path, mode, file, size)
        except EOFError:
            raise ConfigError(f"{one_line(path)} shrank while it was read. Try again.") from None
        finally:
            os.close(descriptor)
        return status

    def _charge(self, size: int) -> None:
        """Files may have grown since the walk."""
        self._allowance -= size
        if self._allowance < 0:
            raise too_large(f"{self._settings.max_size:,} bytes", "max_size")

    def _visit(self, folder: str, place: Place) -> None:
        try:
            with os.scandir(self._root.folder(folder)) as listing:
                listed = list(listing)
                is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in listed}
                links = [join(folder, entry.name) for entry in listed if entry.is_symlink()]
        except OSError as error:
            if not folder:
                raise
            self._unreadable(folder, error)
            return
        if not self._obey(folder, self._rules.admit_listed(folder, is_folder, self._tracked)):
            if place.wanted:
                self.folders.pop()
            return
        # An ignored clone is only a folder: what it tracks is ignored all the same.
        nested = folder and ".git" in is_folder and (not place.ignored or folder in self._tracked)
        if nested and (inner := Repository.at(self.top / folder)):
            excludes = os.fsdecode(self._rules.charge(inner.excludes()))
            self._join(inner, folder, "", [Outer("", users_ignores()), Outer("", excludes)])
            place = place._replace(ignored=False)  # a submodule may be in an ignored folder
        own = b""
        if ".gitignore" in is_folder:
            own = self._rules.charge(self._root.peek(join(folder, ".gitignore"), MAX_IGNORE_FILE))
        place = self._rules.enter(place, folder, self.scopes.get(folder), own)
        for path in filter(screening.steers, links):
            self._point(pointer(path, self.top / path))
        for name in sorted(is_folder.keys() - {".git"}):
            self._consider(join(folder, name), is_folder[name], place)

    def _consider(self, path: str, is_folder: bool, above: Place) -> None:
        place = self._rules.place(above, path, is_folder)
        if not self._obey(path, self._rules.admit(path, is_folder, place, self._tracked)):
            return
        if not is_folder:
            self._take(path)
            return
        if place.wanted:
            self._count()
            self.folders.append(path)
        self._visit(path, place)

    def _obey(self, path: str, verdict: Verdict) -> bool:
        if verdict.allowed:
            return True
        if verdict.by == "withheld":
            self.withheld[path] = verdict.reason
        else:
            self.ignored.append(path)
        if verdict.by == "staging":
            log.warning("%s", recovery.left_behind(path))
        return False

    def _take(self, path: str) -> None:
        try:
            if (status := self._root.stat(path)) is None:
                return
        except OSError as error:
            self._unreadable(path, error)
            return
        if stat.S_ISREG(status.st_mode):
            self.files.append(path)
            self._stamps[path] = stamp(status)
            if status.st_size > LARGE:
                self._large.add(path)
        elif stat.S_ISLNK(status.st_mode):
            self.links.append(path)
        else:
            self.withheld[path] = "not a regular file"
        self._size += status.st_size
        if self._size > self._settings.max_size:
            what = f"{self._settings.max_size:,} bytes, counting up to {one_line(path, 80)}"
            raise too_large(what, "max_size")
        self._count()

    def _count(self) -> None:
        limit = self._settings.max_files
        if len(self.files) + len(self.links) > limit:
            raise too_large(f"{limit:,} files", "max_files")
        if len(self.folders) > limit:
            raise too_large(f"{limit:,} folders", "max_files")

    def _join(self, repository: Repository, folder: str, way: str, outer: list[Outer]) -> None:
        """`folder` is at `way` in this repository, and takes its index, hooks and patterns."""
        self._tracked.unread.append((repository, way, folder and f"{folder}/"))
        self._point(repository.hooks(folder))
        self.scopes[folder] = [ALWAYS_IGNORED, *outer]

    def _point(self, targets: dict[str, Path]) -> None:
        for path, target in targets.items():
            if not target.is_relative_to(self.top):
                target = Path(os.path.realpath(target))  # it may come in by way of another link
            if target.is_relative_to(self.top):
                self.pointers[path] = str(target.relative_to(self.top))

    def _unreadable(self, path: str, error: OSError) -> None:
        self.withheld[path] = f"unreadable: {error.strerror}"


def _disowns(repository: Repository, top: Path) -> bool:
    """A folder that the repository around it ignores is a plain folder."""
    rules, place = PathRules(WorkspaceSettings()), Place()
    for folder in reversed([top, *top.parents]):
        if folder != repository.top and folder.is_relative_to(repository.top):
            text = peek(folder.parent, ".gitignore", MAX_IGNORE_FILE)
            place = rules.enter(place, "", repository.ignores_above(folder.parent), text)
            place = rules.place(place, folder.name, True)
    way = repository.way_to(top)
    return place.ignored and not any(path.startswith(way) for path in repository.tracked())
