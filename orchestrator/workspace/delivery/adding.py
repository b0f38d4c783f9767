"""Turns both sides of a run's changes into trees, as the user's own `git add` would.

A checkout is not its commit: filters, line endings, encodings and modes come between. Git does the
converting, in a scratch working tree that holds only the changed files and the rules above them.
"""

import os
import posixpath
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from orchestrator.guard.files.filters import TRUST
from orchestrator.guard.files.tree import LINK, Change, Entry, ancestors, folders_above, join
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save
from orchestrator.text import some
from orchestrator.workspace.checkout.git import Git, GitFailed, Scratch
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.repository import Staged
from orchestrator.workspace.delivery import attributes, fidelity
from orchestrator.workspace.delivery.attributes import ATTRIBUTES, IGNORES, among, having
from orchestrator.workspace.delivery.filters import filtering, no_branch
from orchestrator.workspace.delivery.versions import FileVersion

_OLD, _NEW = 0, 1
_UPDATE = ("update-index", "--add", "--replace", "-z")


class Adding:
    def __init__(
        self,
        scratch: Scratch,
        settings: GitSettings,
        save: Save,
        changes: Mapping[str, Change],
        folder: Path,
    ) -> None:
        repository = settings.repository
        self._settings, self._save, self._content = settings, save, save.content
        self._way, self._index = repository.way_to(folder), repository.index()
        self._baseline = Baseline.stored(save.baseline) if save.baseline else Baseline()
        self._git = git = attributes.imitating(scratch, settings)
        self.start = start = save.head or repository.head()
        """The commit that was checked out when the files went in, if any."""
        self.start_tree = git.line(*("rev-parse", f"{start}^{{tree}}") if start else ("mktree",))
        self._committed = self._entries(self.start_tree)
        # What the user has staged counts for as long as they are on that commit.
        self._staged = self._index if start == repository.head() else self._committed

        on_disk = [self._way + path for path in changes]
        rules = attributes.rule_files(repository.top, on_disk, ATTRIBUTES, IGNORES)
        self._spell = self._speller(without=())
        self.paths = {path: self._spell(self._way + path) for path in changes}
        """Each changed path, with the name that git has for it."""
        self._changes = {self.paths[path]: change for path, change in changes.items()}
        self._rules = {self._spell(path): file for path, file in rules.items()}
        self._require_addable()
        self.filtered = self._filters()

    def trees(self, trust_filters: bool) -> tuple[str, str]:
        """The starting commit's tree with the files as they went in, and as they came back."""
        with filtering(self._git, self.filtered, self._settings, trust_filters) as git:
            after, ignored = self._tree(git, _NEW, self._changes)
            stored = self._entries(after)
            self._require_no_new_links(stored)
            self._require_filtered_once(stored)
            before, _ = self._tree(git, _OLD, self._changes.keys() - ignored)
        if self.filtered and not trust_filters:
            self._require_filters_worked(self._entries(before))
        return before, after

    def unlike_start(self) -> list[str]:
        """The files that went in otherwise than the starting commit has them, or not at all."""
        found = fidelity.unlike_baseline(self._baseline, self._way, self._committed, self._content)
        converted = set(attributes.rewritten(self._settings.repository, found))
        return [path for path in found if path not in converted or path not in self._committed]

    def altered_in(self, tree: str) -> list[str]:
        """The changes that git has left out of this tree, or has stored as something else."""
        wanted = {path: new for path, (_, new) in self._changes.items()}
        return fidelity.unlike(wanted, self._entries(tree), self._content)

    def since_start(self) -> dict[str, Change]:
        """The changes as the repository sees them: a file that it never had is all new."""
        return {
            path: Change(old if path in self._committed else None, new)
            for path, (old, new) in self._changes.items()
        }

    def _speller(self, without: Collection[str]) -> "Speller":
        return Speller(
            [path for path in [*self._committed, *self._index] if path not in without],
            ignore_case=self._settings.is_on("core.ignorecase"),
            precompose=sys.platform == "darwin" and self._settings.is_on("core.precomposeunicode"),
        )

    def _require_addable(self) -> None:
        if "attr.tree" in self._settings.values or "GIT_ATTR_SOURCE" in os.environ:
            raise no_branch("attr.tree or GIT_ATTR_SOURCE takes git's attributes from elsewhere")
        uses = Counter(self.paths.values())
        gone = {path for path, (_, new) in self._changes.items() if new is None}
        spell_after = self._speller(without=gone)
        if renamed := [
            path
            for path, name in self.paths.items()
            if uses[name] > 1 or (name not in gone and spell_after(self._way + path) != name)
        ]:
            raise no_branch(f"core.ignoreCase is on, and {some(renamed)} changes a name's case")
        hidden = {path for path, entry in self._index.items() if entry.hidden}
        if found := [p for p in self._changes if not hidden.isdisjoint([p, *ancestors(p)])]:
            raise no_branch(
                f"git is told to leave {some(found)} alone, by a sparse checkout, skip-worktree "
                "or assume-unchanged"
            )

    def _filters(self) -> dict[str, str]:
        """Each file's filter. No version of the rules may dispute it."""
        self._git.run("read-tree", self.start_tree)

        def under(rules: Mapping[str, FileVersion]) -> dict[str, str]:
            with among(self._git, rules) as git:
                return having(git, self._files(self._changes), "filter")

        # The checkout may be on another branch by now, or have the sandbox's rules applied.
        went_in = dict(self._rules)
        for path in {*self._baseline.files, *self._save.changes}:
            if posixpath.basename(path) == ATTRIBUTES:
                went_in.pop(name := self._spell(self._way + path), None)
                if (entry := self._baseline.files.get(path)) and _is_file(entry):
                    went_in[name] = FileVersion.stored(entry, self._content)
        now = under(self._rules)
        _require_same(now, under(went_in), "has changed since the run began")
        _require_same(now, now | under({}), "is not the one in the commit that it would start at")
        return now

    def _tree(self, git: Git, side: int, paths: Collection[str]) -> tuple[str, set[str]]:
        """The tree, and the files that git ignores. Both sides start from the same index."""
        entries = {path: entry for path in sorted(paths) if (entry := self._changes[path][side])}
        above = folders_above(entries) | {""}
        files = {
            path: file
            for path, file in self._rules.items()
            if posixpath.dirname(path) in above and path not in above and path not in self._changes
        }
        files |= {path: FileVersion.stored(entry, self._content) for path, entry in entries.items()}
        git.run("read-tree", self.start_tree)
        self._put({path: self._staged.get(path) if path in entries else None for path in paths})
        with among(git, files) as working:
            listed = working.rows("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
            ignored = entries.keys() & listed
            added = [p for p in entries if p not in ignored and (side or not self._untouched(p))]
            self._add(working, added, side)
        self._put({path: self._committed.get(path) for path in entries.keys() - added})
        return git.line("write-tree", "--missing-ok"), ignored

    def _put(self, entries: Mapping[str, Staged | None]) -> None:
        """Mode 0 removes a path, and sorts first."""
        rows = sorted(
            f"{entry.mode:o} {entry.oid}\t{path}" if entry else f"0 {'0' * 40}\t{path}"
            for path, entry in entries.items()
        )
        if rows:
            self._git.rows(*_UPDATE, "--index-info", given=rows)

    def _untouched(self, path: str) -> bool:
        """The committed bytes are no edit, even if git would store them differently today."""
        old, committed = self._changes[path].old, self._committed.get(path)
        if old is None or committed is None or self._staged.get(path, committed) != committed:
            return False
        modes_count = self._settings.is_on("core.filemode", default="true")
        same_mode = old.mode == committed.mode or (not modes_count and old.mode != LINK)
        return same_mode and old.oid == committed.oid

    def _add(self, git: Git, paths: list[str], side: int) -> None:
        if not paths:
            return
        files = self._files(paths)
        expected = {path: self.filtered[path] for path in files if path in self.filtered}
        why = f"would be changed by the run's own {ATTRIBUTES}"
        _require_same(expected, having(git, files, "filter"), why)
        # The run may be what mends the line endings.
        lenient = ("-c", "core.safecrlf=false") if side == _OLD else ()
        try:
            git.rows(*lenient, *_UPDATE, "--stdin", given=paths)
        except GitFailed as error:
            raise no_branch(f"git cannot add the files: {error.reason}") from None
        # Git falls back on the index for rules, and there even a link's target would count.
        _require_same(expected, having(git, files, "filter"), why)

    def _require_no_new_links(self, stored: Mapping[str, Staged]) -> None:
        """Without core.symlinks a link is a file on disk, and screening took it for one."""
        files = [path for path, (_, new) in self._changes.items() if _is_file(new)]
        links = [path for path in files if path in stored and stored[path].mode == LINK]
        if moved := [path for path in links if stored[path] != self._committed.get(path)]:
            raise no_branch(f"core.symlinks is off, so git would store {some(moved)} as a link")

    def _require_filtered_once(self, stored: Mapping[str, Staged]) -> None:
        """With the history, the sandbox can check out a file's stored form, such as cipher text."""
        converted = {
            new.oid: path
            for path in self.filtered
            if (new := self._changes[path].new) and new.size and path in stored
            if stored[path].oid != new.oid
        }
        if converted and self.start and self._baseline.has_history:
            question = os.fsencode("\n".join([self.start, "--", *converted.values(), ""]))
            listing = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any")
            literal = self._git.using(GIT_LITERAL_PATHSPECS="1")
            history = literal.run(*listing, "--stdin", stdin=question)
            if twice := [converted[oid] for oid in history.decode().split() if oid in converted]:
                raise no_branch(
                    f"the sandbox took {some(twice)} from the history, in the form that a git "
                    "filter stores",
                    "Restore it with your own git instead.",
                )

    def _require_filters_worked(self, before: Mapping[str, Staged]) -> None:
        """Away from the repository, a filter that finds no key may pass clear text through."""
        if idle := [
            path
            for path, name in self.filtered.items()
            if self._settings.values.get(f"filter.{name}.smudge", "cat") != "cat"
            if (old := self._changes[path].old) and old.size and _is_file(old)
            if path in before and before[path].oid == old.oid
            if path not in self._committed or self._committed[path].oid != old.oid
        ]:
            why = f"a git filter left {some(idle)} as it is"
            raise no_branch(f"{why}, and may need a key or a setting from the repository", TRUST)

    def _files(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if any(map(_is_file, self._changes[path]))]

    def _entries(self, tree: str) -> dict[str, Staged]:
        found = {}
        for row in self._git.rows("ls-tree", "-r", "-z", tree):
            facts, _, path = row.partition("\t")
            mode, _, oid = facts.split()
            found[path] = Staged(int(mode, 8), oid, hidden=False)
        return found


class Speller:
    """Gives the name that git stores for a path, by core.ignoreCase and core.precomposeUnicode."""

    def __init__(self, tracked: Iterable[str], *, ignore_case: bool, precompose: bool) -> None:
        self._ignore_case, self._precompose = ignore_case, precompose
        self._first: dict[bytes, str] = {}
        self._tracked = dict.fromkeys(tracked if ignore_case else ())
        for path in self._tracked:
            self._as_first_seen(path)

    def __call__(self, path: str) -> str:
        if self._precompose:
            path = unicodedata.normalize("NFC", path)
        return (
            self._as_first_seen(path) if self._ignore_case and path not in self._tracked else path
        )

    def _as_first_seen(self, path: str) -> str:
        spelt = ""
        for name in path.split("/"):
            spelt = join(spelt, name)
            spelt = self._first.setdefault(os.fsencode(spelt).lower(), spelt)  # ASCII, as in git
        return spelt


def _is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.mode != LINK


def _require_same(one: Mapping[str, str], other: Mapping[str, str], why: str) -> None:
    if disputed := {path for path, _ in one.items() ^ other.items()}:
        raise no_branch(f"the git filter for {some(disputed)} {why}")
