"""Takes a new picture of the sandbox's workspace, asking only about what may have changed.

The host leads the walk, level by level, so ignored folders are never even listed. The result is a
real tree whatever the sandbox says: a file is kept only if it was seen in a folder that was seen.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import anyio

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.listing import Listing
from orchestrator.guard.files.rules import MAX_IGNORE_FILE, PathRules, Place
from orchestrator.guard.files.tree import LINK, folders_above, join, parent, same, too_long
from orchestrator.store import shelves
from orchestrator.store.baseline import Baseline
from orchestrator.workspace.outbound import room
from orchestrator.workspace.outbound.picture import Folder, Known, Picture
from orchestrator.workspace.outbound.scanner import Asked, Scanner

# Of the sandbox's own repository only the hooks come back, so that screening can report them.
_HOOKS, _REFS, _STASH = ".git/hooks", ".git/refs", ".git/refs/stash"
_CHECK_SECONDS = 0.01  # asking whether a look is cancelled costs as much as judging a path


@dataclass
class Capture:
    """One look, taken by one of the public methods on the thread of a `Dialogue`."""

    scanner: Scanner
    shelf: shelves.Shelf
    content: shelves.Content
    settings: WorkspaceSettings
    baseline: Baseline
    before: Picture
    thorough: bool
    """No signature is believed, and every file is read."""
    anew: Collection[str]
    """Files to fetch again, although the host has them."""
    leftovers: Collection[str]

    def __post_init__(self) -> None:
        self._rules = PathRules(self.settings, leftovers=self.leftovers)
        self._now: dict[str, Folder] = {}
        self._stale: dict[str, tuple[int, bool, bool]] = {}  # files to read: size, then roles
        self._known_names: dict[str, set[str]] | None = None
        self._check_at = 0.0

    def whole(self) -> Picture:
        """Look at everything. Unless that is a thorough look, which is the last, watch it too."""
        if not self.thorough:
            self.scanner.watch()
        return self._walk({})

    def touched(self) -> Picture:
        """Look at the paths that were touched, and at all that is below them."""
        if (paths := self.scanner.touched()) == []:
            return self.before
        # Something that was left out may fit now.
        return self._walk({} if paths is None or self.before.no_room else _by_folder(paths))

    def known(self) -> Picture:
        """Look only at what the host has, for when there are too many names to list."""
        paths = [*self.baseline.files, *self.before.brought]
        self._known_names = _by_folder([*paths, *folders_above(paths)])
        picture = self._walk({})
        flood = {"new files": "too many to list, far past workspace.max_files"}
        return replace(picture, no_room=picture.no_room | flood)

    def _walk(self, touched: Mapping[str, set[str]]) -> Picture:
        """Look at these names in each folder, or with none, at everything."""
        level, afresh = {"": Place()}, set() if touched else {""}
        while level:
            names: dict[str, set[str] | None] = {f: touched[f] for f in level if f in touched}
            afresh |= {folder for folder in names if ".gitignore" in touched[folder]}
            names |= dict.fromkeys(afresh)
            listings = self.scanner.list({f: self._ask(f, each) for f, each in names.items()})
            ignore_files = self._ignore_files({folder: listings[folder] for folder in afresh})
            afresh, below = set(), dict[str, Place]()
            for folder, above in level.items():
                old = self._now[folder] = self._old(folder)
                if listing := listings.get(folder):
                    if names[folder] is None:
                        now = self._afresh(folder, above, ignore_files.get(folder, b""))
                    else:
                        now = replace(
                            old,
                            files={**old.files},
                            subfolders={**old.subfolders},
                            unread={**old.unread},
                        )
                    afresh |= self._update(folder, now, listing, names[folder] or ())
                elif folder in listings:  # a folder that cannot be read has not been deleted
                    self._now[folder] = replace(old, unread={folder or ".": "it cannot be read"})
                below |= self._now[folder].subfolders
            level = below
        return self._fetch()

    def _old(self, folder: str) -> Folder:
        return self.before.folders.get(folder) or Folder(self.before.originals.get(folder, {}))

    def _ask(self, folder: str, names: Collection[str] | None) -> Asked:
        if names is not None:
            return Asked(dict.fromkeys(names, b""), only=True)
        start = len(folder) + bool(folder)
        signatures = {
            path[start:]: b"" if self.thorough or path in self.anew else known.signature
            for path, known in self._old(folder).files.items()
        }
        if self._known_names is None:
            return Asked(signatures, only=False)
        return Asked(dict.fromkeys(self._known_names[folder], b"") | signatures, only=True)

    def _ignore_files(self, listings: dict[str, Listing | None]) -> dict[str, bytes]:
        """Each folder's .gitignore as it is now, even one that ignores itself."""
        found, changed = {}, []
        for folder, listing in listings.items():
            known = self._old(folder).files.get(path := join(folder, ".gitignore"))
            if listing is None or ".gitignore" in listing.gone:
                continue
            if ".gitignore" in listing.files:
                changed.append(path)
            elif known and known.entry.mode != LINK:
                pieces = itertools.islice(self.content.pieces(known.entry), 8)
                found[folder] = self._rules.charge(b"".join(pieces)[:MAX_IGNORE_FILE])
        for path, text in self.scanner.heads(changed, MAX_IGNORE_FILE):
            found[parent(path)] = self._rules.charge(text)
        return found

    def _afresh(self, folder: str, above: Place, ignore_file: bytes) -> Folder:
        """Only the files that it had, judged again, as the ignore files may have changed."""
        place = self._rules.enter(above, folder, self.baseline.scopes.get(folder), ignore_file)
        old = self._old(folder)
        files = {**old.files}
        for path in old.files if self.settings.artifacts else files.keys() - old.original:
            if any(roles := self._roles(place, path)):
                files[path] = Known(files[path].entry, files[path].signature, *roles)
            else:
                del files[path]
        return Folder(old.original, files, place)

    def _update(self, folder: str, now: Folder, listing: Listing, names: Iterable[str]) -> set[str]:
        """Take in a listing, and forget what was known of `names`. Returns the subfolders in it."""
        for name in [*names, *listing.files]:
            now.unread.pop(path := join(folder, name), None)
            for subfolder in [_HOOKS, _REFS] if path == ".git" else [path]:
                now.subfolders.pop(subfolder, None)
        for name in [*listing.gone, *listing.folders]:
            now.files.pop(join(folder, name), None)
        for name, size in listing.files.items():
            if too_long(path := join(folder, name)):
                now.unread[path] = "its path is too long"
            elif path == _STASH:
                now.unread[path] = "work that `git stash` has put aside stays in the sandbox"
            elif path != ".git" and any(roles := self._roles(now.place, path)):
                self._stale[path] = size, *roles
        found = {}
        for name in listing.folders:
            place = self._place(now.place, path := join(folder, name), True)
            if path == ".git":
                found[_HOOKS] = self._rules.enter(Place(), _HOOKS, None, b"*.sample")
                found[_REFS] = Place(excluded=True)
            elif too_long(path):
                now.unread[path] = "its path is too long"
            elif path in self.baseline.scopes and not place.excluded:
                found[path] = Place(included=place.included, artifact=place.artifact)
            elif (
                self._rules.may_hold_wanted(place, path)
                or self._rules.may_hold_artifacts(place, path)
                or path in self.baseline.parents
            ):
                found[path] = place
        now.subfolders.update(found)
        self._now[folder] = now
        return set(found)

    def _roles(self, above: Place, path: str) -> tuple[bool, bool]:
        """Whether a file is part of the workspace, and whether it is an artifact."""
        went_in = path in self.baseline.files
        if went_in and not self.settings.artifacts:
            return True, False
        place = self._place(above, path, False)
        return went_in or place.wanted, place.artifact

    def _place(self, above: Place, path: str, is_folder: bool) -> Place:
        if (now := time.monotonic()) > self._check_at:  # the sandbox can write slow patterns
            self._check_at = now + _CHECK_SECONDS
            anyio.from_thread.check_cancelled()
        return self._rules.place(above, path, is_folder)

    def _fetch(self) -> Picture:
        """Read the stale files that there is room for: first those that went in, then new ones."""
        went_in, sizes = self.baseline.files, {path: each[0] for path, each in self._stale.items()}
        grown = {p: size for p, size in sizes.items() if p in went_in and size > self._size_had(p)}
        edits = [size for p, size in self._sizes().items() if p in went_in and p not in grown]
        refused = room.refused(grown, edits, self.settings)
        self._read(path for path in sizes if path in went_in and path not in refused)

        kept = self._sizes()
        edits = [size for path, size in kept.items() if path in went_in]
        new = {path: size for path, size in (kept | sizes).items() if path not in went_in}
        refused |= room.refused(new, edits, self.settings)
        self._read(path for path in sizes if path not in went_in and path not in refused)
        for folder, names in _by_folder(refused).items():
            now = self._now[folder]
            files = {p: known for p, known in now.files.items() if p in went_in or p not in refused}
            for path in now.original.keys() & (join(folder, name) for name in names):
                files.setdefault(path, Known(went_in[path]))  # or it would count as deleted
            self._now[folder] = replace(now, files=files)
        no_room = room.in_brief(refused, self.baseline.parents)
        return Picture(self.before.originals, self._now, no_room)

    def _size_had(self, path: str) -> int:
        known = self._now[parent(path)].files.get(path)
        return known.entry.size if known else 0

    def _sizes(self) -> dict[str, int]:
        """Of the files that count towards the limits so far."""
        busy = set(map(parent, self._stale))  # these folders are not finished: cache nothing there
        brought: dict[str, Known] = {}
        for path, folder in self._now.items():
            brought |= (replace(folder) if path in busy else folder).brought
        return {path: known.entry.size for path, known in brought.items()}

    def _read(self, paths: Iterable[str]) -> None:
        if not (folders := {path: self._now[parent(path)] for path in sorted(paths)}):
            return
        had = {p: None if p in self.anew else each.files.get(p) for p, each in folders.items()}
        found, unread = self.scanner.fetch(
            {p: k.entry if k else None for p, k in had.items()}, self.shelf
        )
        for path, folder in folders.items():
            if path in unread:
                folder.unread[path] = unread[path]
            elif path in found:
                (entry, signature), original = found[path], folder.original.get(path)
                entry = original if original and same(original, entry) else entry
                folder.files[path] = Known(entry, signature, *self._stale[path][1:])
            else:
                folder.files.pop(path, None)


def _by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for folder, _, name in (path.rpartition("/") for path in paths):
        found[folder].add(name)
    return found
