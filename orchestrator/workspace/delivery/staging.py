"""Turns both sides of a run's changes into trees, as the user's own `git add` would.

A checkout is not its commit: filters, line endings, encodings and modes come between. Git does the
converting, in a scratch working tree that holds only the changed files and the rules above them.
"""

import os
import posixpath
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.files import names
from orchestrator.guard.files.tree import LINK, Change, Entry, ancestors, folders_above
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save
from orchestrator.text import some
from orchestrator.workspace.checkout.git import GitFailed, Scratch, as_variables, fields, terminated
from orchestrator.workspace.checkout.git_settings import GitSettings
from orchestrator.workspace.checkout.repository import Staged
from orchestrator.workspace.delivery import attributes, filters
from orchestrator.workspace.delivery.attributes import ATTRIBUTES, IGNORES, Files

_OLD, _NEW = 0, 1


class Staging:
    def __init__(
        self,
        git: Scratch,
        settings: GitSettings,
        save: Save,
        changes: Mapping[str, Change],
        folder: Path,
        start: str | None,
    ) -> None:
        self._git, self._settings, self._save, self._start = git, settings, save, start
        repository = settings.repository
        self._way, self._index = repository.way_to(folder), repository.index()
        self._baseline = Baseline.stored(save.baseline) if save.baseline else Baseline()
        attributes.imitate(git, settings)
        self.start_tree = self._ask(*("rev-parse", f"{start}^{{tree}}") if start else ("mktree",))
        self._committed = self._entries(self.start_tree)
        # What the user has staged counts for as long as they are on that commit.
        self._staged = self._index if start == repository.head() else self._committed

        on_disk = [self._way + path for path in changes]
        rules = attributes.rule_files(repository.top, on_disk, ATTRIBUTES, IGNORES)
        self._spell = self._speller(without=())
        self.paths = {path: self._spell(self._way + path) for path in changes}
        """Each changed path, with the name that git has for it."""
        self._changes = {self.paths[path]: change for path, change in changes.items()}
        self._rules: Files = {self._spell(path): file for path, file in rules.items()}

    def trees(self, trust_filters: bool) -> tuple[str, str]:
        """The starting commit's tree with the files as they went in, and as they came back."""
        self._require_addable()
        filtered = self._filtered()
        with filters.prepared(filtered, self._settings, trust_filters) as (drivers, variables):
            self._git.variables |= variables | as_variables(self._settings.storage() | drivers)
            after, ignored = self._tree(_NEW, self._changes, filtered)
            stored = self._entries(after)
            self._require_no_new_links(stored)
            self._require_filtered_once(filtered, stored)
            before, _ = self._tree(_OLD, self._changes.keys() - ignored, filtered)
        if filtered and not trust_filters:
            self._require_filters_worked(filtered, self._entries(before))
        return before, after

    def _speller(self, without: Collection[str]) -> names.Speller:
        return names.Speller(
            [path for path in [*self._committed, *self._index] if path not in without],
            ignore_case=self._settings.is_on("core.ignorecase"),
            precompose=sys.platform == "darwin" and self._settings.is_on("core.precomposeunicode"),
        )

    def _require_addable(self) -> None:
        if "attr.tree" in self._settings.values or "GIT_ATTR_SOURCE" in os.environ:
            raise _refused("attr.tree or GIT_ATTR_SOURCE takes git's attributes from elsewhere")
        uses = Counter(self.paths.values())
        gone = {path for path, (_, new) in self._changes.items() if new is None}
        spell_after = self._speller(without=gone)
        if renamed := [
            path
            for path, name in self.paths.items()
            if uses[name] > 1 or (name not in gone and spell_after(self._way + path) != name)
        ]:
            raise _refused(f"core.ignoreCase is on, and {some(renamed)} changes a name's case")
        hidden = {path for path, entry in self._index.items() if entry.hidden}
        if found := [p for p in self._changes if not hidden.isdisjoint([p, *ancestors(p)])]:
            raise _refused(
                f"git is told to leave {some(found)} alone, by a sparse checkout, skip-worktree "
                "or assume-unchanged"
            )

    def _filtered(self) -> dict[str, str]:
        """Each file's filter. No version of the rules may dispute it."""
        paths = [path for path, change in self._changes.items() if any(map(_is_file, change))]
        self._git.run("read-tree", self.start_tree)

        def under(rules: Files) -> dict[str, str]:
            with attributes.working_tree(self._git, rules):
                return attributes.having(self._git, paths, "filter")

        # The checkout may be on another branch by now, or have the sandbox's rules applied.
        went_in = dict(self._rules)
        for path in {*self._baseline.files, *self._save.changes}:
            if posixpath.basename(path) == ATTRIBUTES:
                went_in.pop(name := self._spell(self._way + path), None)
                if (entry := self._baseline.files.get(path)) and _is_file(entry):
                    went_in[name] = (entry.mode, self._save.content.pieces(entry))
        now = under(self._rules)
        _require_same(now, under(went_in), "has changed since the run began")
        _require_same(now, now | under({}), "is not the one in the commit that it would start at")
        return now

    def _tree(
        self, side: int, paths: Collection[str], filtered: Mapping[str, str]
    ) -> tuple[str, set[str]]:
        """The tree, and the files that git ignores. Both sides start from the same index."""
        git, content = self._git, self._save.content
        entries = {path: entry for path in sorted(paths) if (entry := self._changes[path][side])}
        above = folders_above(entries) | {""}
        rules = {
            path: file
            for path, file in self._rules.items()
            if posixpath.dirname(path) in above and path not in above and path not in self._changes
        }
        files = {path: (entry.mode, content.pieces(entry)) for path, entry in entries.items()}
        git.run("read-tree", self.start_tree)
        self._put({path: self._staged.get(path) if path in entries else None for path in paths})
        with attributes.working_tree(git, {**rules, **files}):
            listed = git.run("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
            ignored = entries.keys() & fields(listed)
            added = [p for p in entries if p not in ignored and (side or not self._untouched(p))]
            self._add(added, filtered, side)
        self._put({path: self._committed.get(path) for path in entries.keys() - added})
        return self._ask("write-tree", "--missing-ok"), ignored

    def _put(self, entries: Mapping[str, Staged | None]) -> None:
        """Mode 0 removes a path, and sorts first."""
        rows = sorted(
            f"{entry.mode:o} {entry.oid}\t{path}" if entry else f"0 {'0' * 40}\t{path}"
            for path, entry in entries.items()
        )
        command = ("update-index", "--add", "--replace", "-z", "--index-info")
        self._git.run(*command, stdin=terminated(rows))

    def _untouched(self, path: str) -> bool:
        """The committed bytes are no edit, even if git would store them differently today."""
        old, committed = self._changes[path].old, self._committed.get(path)
        if old is None or committed is None or self._staged.get(path, committed) != committed:
            return False
        modes_count = self._settings.is_on("core.filemode", default="true")
        same_mode = old.mode == committed.mode or (not modes_count and old.mode != LINK)
        return same_mode and old.oid == committed.oid

    def _add(self, paths: list[str], filtered: Mapping[str, str], side: int) -> None:
        files = [path for path in paths if any(map(_is_file, self._changes[path]))]
        expected = {path: filtered[path] for path in files if path in filtered}
        why = f"would be changed by the run's own {ATTRIBUTES}"
        _require_same(expected, attributes.having(self._git, files, "filter"), why)
        # The run may be what mends the line endings.
        lenient = ("-c", "core.safecrlf=false") if side == _OLD else ()
        command = (*lenient, "update-index", "--add", "--replace", "-z", "--stdin")
        try:
            self._git.run(*command, stdin=terminated(paths))
        except GitFailed as error:
            raise _refused(f"git cannot add the files: {error.reason}") from None
        # Git falls back on the index for rules, and there even a link's target would count.
        _require_same(expected, attributes.having(self._git, files, "filter"), why)

    def _require_no_new_links(self, stored: Mapping[str, Staged]) -> None:
        """Without core.symlinks a link is a file on disk, and screening took it for one."""
        files = [path for path, (_, new) in self._changes.items() if _is_file(new)]
        links = [path for path in files if path in stored and stored[path].mode == LINK]
        if moved := [path for path in links if stored[path] != self._committed.get(path)]:
            raise _refused(f"core.symlinks is off, so git would store {some(moved)} as a link")

    def _require_filtered_once(
        self, filtered: Collection[str], stored: Mapping[str, Staged]
    ) -> None:
        """With the history, the sandbox can check out a file's stored form, such as cipher text."""
        if not (filtered and self._start and self._baseline.has_history):
            return
        converted = {
            new.oid: path
            for path in filtered
            if (new := self._changes[path].new) and new.size and path in stored
            if stored[path].oid != new.oid
        }
        if converted:
            question = "\n".join([self._start, "--", *converted.values(), ""])
            command = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any")
            history = self._git.run(
                *command, "--stdin", stdin=os.fsencode(question), GIT_LITERAL_PATHSPECS="1"
            )
            if twice := [converted[oid] for oid in history.decode().split() if oid in converted]:
                raise ConfigError(
                    f"No branch was made: the sandbox took {some(twice)} from the history, in the "
                    "form that a git filter stores. Restore it with your own git instead."
                )

    def _require_filters_worked(
        self, filtered: Mapping[str, str], before: Mapping[str, Staged]
    ) -> None:
        """Away from the repository, a filter that finds no key may pass clear text through."""
        idle = [
            path
            for path, name in filtered.items()
            if self._settings.values.get(f"filter.{name}.smudge", "cat") != "cat"
            if (old := self._changes[path].old) and old.size and _is_file(old)
            if path in before and before[path].oid == old.oid
            if path not in self._committed or self._committed[path].oid != old.oid
        ]
        if idle:
            raise ConfigError(
                f"No branch was made: a git filter left {some(idle)} as it is, and may need a key "
                f"or a setting from the repository. {filters.TRUST}"
            )

    def _entries(self, tree: str) -> dict[str, Staged]:
        found = {}
        for row in fields(self._git.run("ls-tree", "-r", "-z", tree)):
            facts, _, path = row.partition("\t")
            mode, _, oid = facts.split()
            found[path] = Staged(int(mode, 8), oid, hidden=False)
        return found

    def _ask(self, *arguments: str) -> str:
        return self._git.run(*arguments).decode().strip()


def _is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.mode != LINK


def _require_same(one: Mapping[str, str], other: Mapping[str, str], why: str) -> None:
    if disputed := {path for path, _ in one.items() ^ other.items()}:
        raise _refused(f"the git filter for {some(disputed)} {why}")


def _refused(why: str) -> ConfigError:
    return ConfigError(f"No branch was made: {why}. {filters.BY_HAND}")
