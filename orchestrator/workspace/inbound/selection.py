"""Walks the user's folder and chooses what goes in. It reads only names and ignore files."""

import logging
import os
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import LimitError
from orchestrator.guard.files import names, screening, withholding
from orchestrator.guard.files.rules import MAX_IGNORE_FILE, Outer, Place, Rules
from orchestrator.guard.files.tree import folders_above, join, too_long
from orchestrator.text import one_line
from orchestrator.workspace.checkout.repository import Repository, peek, pointer, users_ignores
from orchestrator.workspace.delivery import recovery
from orchestrator.workspace.delivery.journal import STAGING_PREFIX
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)

# Bytecode appears wherever Python runs, cannot be reviewed, and would run on the host.
# The others hold history and logins, as .git does.
ALWAYS_IGNORED = Outer("", "__pycache__/\n.hg/\n.svn/\n.jj/\n.sl/\n")


@dataclass
class Selection:
    top: Path
    files: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    """Secrets, and what cannot be copied, each with the reason."""
    ignored: list[str] = field(default_factory=list)
    """A folder stands for all that is in it."""
    scopes: dict[str, list[Outer]] = field(default_factory=dict)
    """The top, and each repository inside, with the patterns that it starts from."""
    repository: Repository | None = None
    pointers: dict[str, str] = field(default_factory=dict)


def select(root: Root, folder: Path, settings: WorkspaceSettings) -> Selection:
    recovery.require_whole(folder)
    return _Walk(root, folder, settings).run()


def too_large(what: str, setting: str) -> LimitError:
    return LimitError(
        f"The workspace has more than {what}. Leave some out with .gitignore or "
        f"workspace.exclude, or raise workspace.{setting}."
    )


class _Walk:
    def __init__(self, root: Root, top: Path, settings: WorkspaceSettings) -> None:
        self._root, self._top, self._settings = root, top, settings
        self._rules = Rules(settings)
        self._found = Selection(top)
        self._size = 0
        self._unread: list[tuple[Repository, str, str]] = []
        self._tracked: set[str] = set()
        self._pointers: dict[str, Path] = {}

    def run(self) -> Selection:
        repository = Repository.around(self._top)
        if repository and not self._disowned_by(repository):
            self._found.repository = repository
            self._pointers |= repository.hooks("")
            self._unread.append((repository, repository.way_to(self._top), ""))
            self._found.scopes[""] = [ALWAYS_IGNORED, *repository.ignores_above(self._top)]
        else:
            self._found.scopes[""] = [ALWAYS_IGNORED, Outer("", users_ignores())]
        self._visit("", Place())
        for path, target in self._pointers.items():
            if not target.is_relative_to(self._top):
                target = Path(os.path.realpath(target))  # it may come in by way of another link
            if target.is_relative_to(self._top):
                self._found.pointers[path] = str(target.relative_to(self._top))
        return self._found

    def _disowned_by(self, repository: Repository) -> bool:
        """A folder that the repository around it ignores is a plain folder."""
        rules, place = Rules(WorkspaceSettings()), Place()
        for folder in reversed([self._top, *self._top.parents]):
            if folder != repository.top and folder.is_relative_to(repository.top):
                text = peek(folder.parent, ".gitignore", MAX_IGNORE_FILE)
                place = rules.enter(place, "", repository.ignores_above(folder.parent), text)
                place = rules.judge(place, folder.name, True)
        way = repository.way_to(self._top)
        return place.ignored and not any(path.startswith(way) for path in repository.tracked())

    def _visit(self, folder: str, place: Place) -> None:
        try:
            with os.scandir(self._root.folder(folder)) as listing:
                listed = list(listing)
                entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in listed}
                links = [join(folder, entry.name) for entry in listed if entry.is_symlink()]
        except OSError as error:
            if not folder:
                raise
            self._found.withheld[folder] = f"unreadable: {error.strerror}"
            return
        if folder and self._is_stray_history(folder, entries):
            self._found.withheld[folder] = "a git repository's history and settings"
            if place.wanted:
                self._found.folders.pop()
            return
        # An ignored clone is only a folder: what it tracks is ignored all the same.
        nested = folder and ".git" in entries and (not place.ignored or self._is_tracked(folder))
        if nested and (inner := Repository.at(self._top / folder)):
            self._unread.append((inner, "", f"{folder}/"))
            self._pointers |= inner.hooks(folder)
            excludes = os.fsdecode(self._rules.charge(inner.excludes()))
            outer = [Outer("", users_ignores()), Outer("", excludes)]
            self._found.scopes[folder] = [ALWAYS_IGNORED, *outer]
            place = replace(place, ignored=False)  # a submodule may be in an ignored folder
        own = b""
        if ".gitignore" in entries:
            own = self._rules.charge(self._root.peek(join(folder, ".gitignore"), MAX_IGNORE_FILE))
        place = self._rules.enter(place, folder, self._found.scopes.get(folder), own)
        for path in filter(screening.steers, links):
            self._pointers |= pointer(path, self._top / path)
        for name in sorted(entries):
            if name != ".git":
                self._consider(join(folder, name), name, entries[name], place)

    def _is_stray_history(self, folder: str, entries: dict[str, bool]) -> bool:
        """A .git under another name, such as .bare. One that git tracks is a test's fixture."""
        is_git = "HEAD" in entries and entries.get("objects") and entries.get("refs")
        return bool(is_git) and not self._rules.names(folder) and not self._is_tracked(folder)

    def _consider(self, path: str, name: str, is_folder: bool, above: Place) -> None:
        found = self._found
        place = self._rules.judge(above, path, is_folder)
        if names.is_git(name):
            found.withheld[path] = "git takes its name for .git"
        elif is_folder and name.startswith(STAGING_PREFIX):
            found.ignored.append(path)
            log.warning("%s", recovery.left_behind(path))
        elif too_long(path):
            found.withheld[path] = "its path is too long"
        elif (
            not is_folder and (secret := withholding.by_name(path)) and not self._rules.names(path)
        ):
            found.withheld[path] = secret
        elif place.excluded:
            found.ignored.append(path)
        elif is_folder and (self._rules.may_hold_wanted(place, path) or self._is_tracked(path)):
            if place.wanted:
                self._count()
                found.folders.append(path)
            self._visit(path, place)
        elif not is_folder and (place.wanted or self._is_tracked(path)):
            self._take(path)
        else:
            found.ignored.append(path)

    def _take(self, path: str) -> None:
        try:
            status = self._root.stat(path)
        except OSError as error:
            self._found.withheld[path] = f"unreadable: {error.strerror}"
            return
        if status is None:
            return
        if stat.S_ISREG(status.st_mode):
            self._found.files.append(path)
        elif stat.S_ISLNK(status.st_mode):
            self._found.links.append(path)
        else:
            self._found.withheld[path] = "not a regular file"
        self._size += status.st_size
        if self._size > self._settings.max_size:
            what = f"{self._settings.max_size:,} bytes, counting up to {one_line(path, 80)}"
            raise too_large(what, "max_size")
        self._count()

    def _count(self) -> None:
        found, limit = self._found, self._settings.max_files
        if len(found.files) + len(found.links) > limit:
            raise too_large(f"{limit:,} files", "max_files")
        if len(found.folders) > limit:
            raise too_large(f"{limit:,} folders", "max_files")

    def _is_tracked(self, path: str) -> bool:
        """Whether git tracks this path or something below it. Indexes are read at first need."""
        while self._unread:
            repository, way, here = self._unread.pop()
            inside = (here + p[len(way) :] for p in repository.tracked() if p.startswith(way))
            paths = [each for each in inside if not too_long(each)]
            self._tracked.update(paths, folders_above(paths))
        return path in self._tracked
