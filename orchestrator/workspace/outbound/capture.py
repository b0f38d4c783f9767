"""Takes a new picture of the sandbox's workspace, asking only about what may have changed.

The host leads the walk, level by level, so ignored folders are never even listed. The result is a
real tree whatever the sandbox says: a file is kept only if it was seen in a folder that was seen.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.rules import MAX_IGNORE_FILE, Place, Rules
from orchestrator.guard.files.tree import LINK, Entry, folders_above, join, parent, same, too_long
from orchestrator.store.baseline import Baseline
from orchestrator.store.packer import LARGE, Packer
from orchestrator.store.store import Content, Shelf
from orchestrator.workspace.outbound import room
from orchestrator.workspace.outbound.picture import Folder, Known, Picture
from orchestrator.workspace.outbound.scanner import Asked, Listing, Scanner

# Of the sandbox's own repository only the hooks come back, so that screening can report them.
_HOOKS, _REFS, _STASH = ".git/hooks", ".git/refs", ".git/refs/stash"


class _Stale(NamedTuple):
    """A file that is to be read."""

    size: int
    wanted: bool
    artifact: bool


class Capture:
    """One look.

    With `thorough` no signature is believed, and every file is read. With `repack` the changed
    files are fetched again, even where the host has them.
    """

    def __init__(
        self,
        scanner: Scanner,
        baseline: Baseline,
        before: Picture,
        content: Content,
        settings: WorkspaceSettings,
        *,
        thorough: bool,
        repack: bool,
    ) -> None:
        self._baseline, self._before, self._content = baseline, before, content
        self._scanner, self._settings, self._thorough = scanner, settings, thorough
        self._rules = Rules(settings)
        self._anew = before.brought if repack else {}
        self._now: dict[str, Folder] = {}
        self._stale: dict[str, _Stale] = {}
        self._known_names: dict[str, set[str]] | None = None

    def whole(self, shelf: Shelf) -> Picture:
        self._walk(None)
        return self._fetch(shelf)

    def touched(self, paths: Collection[str], shelf: Shelf) -> Picture:
        """Look at these paths, and at all that is below them."""
        if not paths:
            return self._before
        if self._before.no_room:  # something that was left out may fit now
            return self.whole(shelf)
        self._walk(_by_folder(paths))
        return self._fetch(shelf)

    def known(self, shelf: Shelf) -> Picture:
        """Look only at what the host has, for when there are too many names to list."""
        paths = [*self._baseline.files, *self._before.brought]
        self._known_names = _by_folder([*paths, *folders_above(paths)])
        picture = self.whole(shelf)
        flood = {"new files": "too many to list, far past workspace.max_files"}
        return replace(picture, no_room=picture.no_room | flood)

    def _walk(self, touched: Mapping[str, set[str]] | None) -> None:
        level, afresh = {"": Place()}, {""} if touched is None else set()
        while level:
            parts = {f: touched[f] for f in level if touched and f in touched and f not in afresh}
            afresh |= {folder for folder, names in parts.items() if ".gitignore" in names}
            asked = {f: self._ask(f, names) for f, names in parts.items() if f not in afresh}
            asked |= {folder: self._ask(folder, None) for folder in afresh}
            listings = self._scanner.list(asked)
            ignore_files = self._ignore_files({folder: listings[folder] for folder in afresh})
            below: dict[str, Place] = {}
            found = set()
            for folder, above in level.items():
                if (listing := listings.get(folder)) is not None:
                    place = self._old(folder).place
                    if folder in afresh:
                        outer, own = (
                            self._baseline.scopes.get(folder),
                            ignore_files.get(folder, b""),
                        )
                        place = self._rules.enter(above, folder, outer, own)
                    names = None if folder in afresh else parts[folder]
                    found |= self._update(folder, place, listing, names)
                elif folder in asked:  # a folder that cannot be read has not been deleted
                    unread = {folder or ".": "it cannot be read"}
                    self._now[folder] = replace(self._old(folder), unread=unread)
                else:
                    self._now[folder] = self._old(folder)
                below |= self._now[folder].subfolders
            level, afresh = below, found

    def _old(self, folder: str) -> Folder:
        return self._before.folders.get(folder) or Folder(self._before.originals.get(folder, {}))

    def _ask(self, folder: str, names: Collection[str] | None) -> Asked:
        if names is not None:
            return Asked(dict.fromkeys(names, b""), only=True)
        start = len(folder) + bool(folder)
        signatures = {
            path[start:]: b"" if self._thorough or path in self._anew else known.signature
            for path, known in self._old(folder).files.items()
        }
        if self._known_names is None:
            return Asked(signatures, only=False)
        return Asked(dict.fromkeys(self._known_names[folder], b"") | signatures, only=True)

    def _ignore_files(self, listings: dict[str, Listing | None]) -> dict[str, bytes]:
        """Each folder's .gitignore as it is now, even one that ignores itself."""
        found, wanted = {}, {}
        for folder, listing in listings.items():
            path = join(folder, ".gitignore")
            known = self._old(folder).files.get(path)
            if listing is None or ".gitignore" in listing.gone:
                continue
            if ".gitignore" in listing.files:
                wanted[path] = folder
            elif known and known.entry.mode != LINK:
                pieces = itertools.islice(self._content.pieces(known.entry), 8)
                found[folder] = self._rules.charge(b"".join(pieces)[:MAX_IGNORE_FILE])
        for path, reply in self._scanner.read(dict.fromkeys(wanted)):
            if reply.outcome == "content":
                text = self._scanner.talk.take(min(reply.size, MAX_IGNORE_FILE))
                for start in range(len(text), reply.size, LARGE):
                    self._scanner.talk.take(min(LARGE, reply.size - start))
                if self._scanner.intact() and reply.mode != LINK:
                    found[wanted[path]] = self._rules.charge(text)
        return found

    def _update(
        self, folder: str, place: Place, listing: Listing, names: Collection[str] | None
    ) -> set[str]:
        """Take in the listing of these names, or of all. Returns the subfolders in it."""
        old = self._old(folder)
        now = self._now[folder] = Folder(old.original, dict(old.files), place)
        if names is None:
            self._judge_again(now)
        else:
            now.subfolders.update(old.subfolders)
            now.unread.update(old.unread)
        for name in [*(names or ()), *listing.files]:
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
            elif path != ".git" and any(roles := self._roles(place, path)):
                self._stale[path] = _Stale(size, *roles)
        found = self._subfolders(folder, listing, now)
        now.subfolders.update(found)
        return set(found)

    def _judge_again(self, folder: Folder) -> None:
        """The ignore files may have changed."""
        files = folder.files
        for path in [*files] if self._settings.artifacts else files.keys() - folder.original:
            if any(roles := self._roles(folder.place, path)):
                files[path] = Known(files[path].entry, files[path].signature, *roles)
            else:
                del files[path]

    def _roles(self, place: Place, path: str) -> tuple[bool, bool]:
        """Whether a file is part of the workspace, and whether it is an artifact."""
        went_in = path in self._baseline.files
        if went_in and not self._settings.artifacts:
            return True, False
        standing = self._judge(place, path, False)
        return went_in or standing.wanted, standing.artifact

    def _subfolders(self, folder: str, listing: Listing, now: Folder) -> dict[str, Place]:
        found = {}
        for name in listing.folders:
            path = join(folder, name)
            place = self._judge(now.place, path, True)
            if path == ".git":
                found[_HOOKS] = self._rules.enter(Place(), _HOOKS, None, b"*.sample")
                found[_REFS] = Place(excluded=True)
            elif too_long(path):
                now.unread[path] = "its path is too long"
            elif path in self._baseline.scopes and not place.excluded:
                found[path] = Place(included=place.included, artifact=place.artifact)
            elif (
                self._rules.may_hold_wanted(place, path)
                or self._rules.may_hold_artifacts(place, path)
                or path in self._baseline.parents
            ):
                found[path] = place
        return found

    def _judge(self, above: Place, path: str, is_folder: bool) -> Place:
        self._scanner.talk.check()  # the sandbox writes the patterns, and can make them slow
        return self._rules.judge(above, path, is_folder)

    def _fetch(self, shelf: Shelf) -> Picture:
        """Read the stale files that there is room for: first those that went in, then new ones."""
        went_in, stale = self._baseline.files, self._stale
        sizes = {path: each.size for path, each in stale.items()}
        grown = {p: size for p, size in sizes.items() if p in went_in and size > self._held(p)}
        edits = [
            size for path, size in self._sizes().items() if path in went_in and path not in grown
        ]
        refused = room.Room(self._settings, edits).refused(grown)
        self._read([path for path in stale if path in went_in and path not in refused], shelf)

        kept = self._sizes()
        edits = [size for path, size in kept.items() if path in went_in]
        new = {path: size for path, size in (kept | sizes).items() if path not in went_in}
        refused |= room.Room(self._settings, edits).refused(new)
        self._read([path for path in stale if path not in went_in and path not in refused], shelf)
        for folder, names in _by_folder(refused).items():
            now = self._now[folder]
            files = {p: known for p, known in now.files.items() if p in went_in or p not in refused}
            for path in now.original.keys() & (join(folder, name) for name in names):
                files.setdefault(path, Known(went_in[path]))  # or it would count as deleted
            self._now[folder] = replace(now, files=files)
        no_room = room.in_brief(refused, self._baseline.parents)
        return Picture(self._before.originals, self._now, no_room)

    def _held(self, path: str) -> int:
        known = self._now[parent(path)].files.get(path)
        return known.entry.size if known else 0

    def _sizes(self) -> dict[str, int]:
        """Of the files that count towards the limits so far."""
        busy = set(map(parent, self._stale))  # these folders are not finished: cache nothing there
        folders = (replace(each) if path in busy else each for path, each in self._now.items())
        return {path: known.entry.size for each in folders for path, known in each.brought.items()}

    def _read(self, paths: list[str], shelf: Shelf) -> None:
        packer, scanner = Packer(shelf), self._scanner
        known = {path: self._now[parent(path)].files.get(path) for path in sorted(paths)}
        versions = {
            p: each.entry if each and p not in self._anew else None for p, each in known.items()
        }
        found: dict[str, Entry] = {}
        signatures = {}
        for path in known:
            if sent := scanner.ahead.get(path):
                packer.add(path, sent[0].mode, sent[1])
                signatures[path] = sent[0].signature
                del versions[path]
        for path, reply in scanner.read(versions):
            folder, signatures[path] = self._now[parent(path)], reply.signature
            if reply.outcome == "content":
                if reply.size > LARGE:
                    packer.add_large(path, reply.mode, scanner.talk.replies, reply.size)
                else:
                    packer.add(path, reply.mode, scanner.content(reply))
                if not scanner.intact():
                    folder.unread[path] = "it shrank while it was read"
            elif reply.outcome == "same" and (entry := versions[path]):
                found[path] = entry
            elif reply.outcome == "unreadable":
                folder.unread[path] = "it cannot be read"
            else:
                folder.files.pop(path, None)
        for path, entry in (found | packer.finish()).items():
            folder, (_, wanted, artifact) = self._now[parent(path)], self._stale[path]
            original = folder.original.get(path)
            if path not in folder.unread:
                entry = original if original and same(original, entry) else entry
                folder.files[path] = Known(entry, signatures[path], wanted, artifact)


def _by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for folder, _, name in (path.rpartition("/") for path in paths):
        found[folder].add(name)
    return found
