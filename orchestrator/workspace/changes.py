"""What a run changed. It is read from the host's disk, so it outlives the sandbox."""

import functools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Self

from orchestrator.errors import ConfigError
from orchestrator.guard.files.tree import Change
from orchestrator.store import disk
from orchestrator.store.artifacts import artifacts_of, check_copies
from orchestrator.store.saves import Save
from orchestrator.workspace.delivery.applied import Applied, require_kept
from orchestrator.workspace.delivery.patch import hash_patch, patch_file
from orchestrator.workspace.delivery.sealed import checked_save, save_of

if TYPE_CHECKING:
    from orchestrator.records.lookup import RunRecord


def changes_of(run: "RunRecord", *, unverified: bool = False) -> "Changes":
    """As `Changes.load`, with the trail checked against the run store too."""
    return Changes(save_of(run, unverified=unverified), stored=True, unverified=unverified)


def save_behind(changes: "Changes") -> Save:
    """For this package alone. A live run keeps its content only while `changes` lives."""
    return changes._save


class Changes:
    """The difference between the files that went into a sandbox and those at one save."""

    def __init__(self, save: Save, *, stored: bool = False, unverified: bool = False) -> None:
        self._save = save
        self._stored = stored  # read back from the disk, where its copies may have been damaged
        self._unverified = unverified

    @classmethod
    def load(cls, run_folder: str | os.PathLike[str], *, unverified: bool = False) -> Self:
        """The last save of a run. There are no changes if it never saved.

        Raises SandboxError if the save is lost or, unless `unverified`, if the run's audit trail
        does not verify or sealed other changes.
        """
        save = checked_save(Path(run_folder).absolute(), unverified=unverified)
        return cls(save, stored=True, unverified=unverified)

    @functools.cached_property
    def files(self) -> list[str]:
        """Every path that was added, changed or deleted, held ones too, in order."""
        return list(self._save.changes)

    @property
    def held(self) -> Mapping[str, str]:
        """The paths that `patch` and `apply` leave out, each with the reason."""
        return MappingProxyType(self._save.held)

    @property
    def left_out(self) -> Mapping[str, str]:
        """Work in the sandbox that could not be saved, each with the reason."""
        return MappingProxyType(self._save.left_out)

    @functools.cached_property
    def patch(self) -> str:
        """A patch for `git apply`. Bytes that are not UTF-8 appear as surrogate escapes."""
        with patch_file(self._chosen(False), self._save.content) as file:
            return file.read().decode(errors="surrogateescape")

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the bytes of `patch`."""
        return hash_patch(self._chosen(False), self._save.content)

    @property
    def artifacts(self) -> dict[str, Path]:
        """The files that `workspace.artifacts` matched, each with its copy on the host."""
        if self._stored:
            with disk.storing():
                check_copies(self._save.run_folder, self._save.artifacts, self._save.content)
        return {path: artifacts_of(self._save.run_folder) / path for path in self._save.artifacts}

    @property
    def applied(self) -> bool:
        """Whether `apply` has succeeded for this run."""
        applied = Applied.read(self._save.run_folder, unverified=self._unverified)
        return bool(applied.folders or applied.branches)

    def write_patch(self, file: IO[bytes], *, include_held: bool = False) -> None:
        """Write the patch's exact bytes, without holding them all in memory."""
        with patch_file(self._chosen(include_held), self._save.content) as patch:
            shutil.copyfileobj(patch, file)

    def apply(
        self,
        *,
        include_held: bool = False,
        branch: str | None = None,
        to: str | os.PathLike[str] | None = None,
        trust_filters: bool = False,
        message: str | None = None,
    ) -> list[str]:
        """Make the changes in the workspace, or in the folder `to`. Returns the paths written.

        Edits made there since are merged. If one conflicts, nothing changes and the error names
        it. With `branch`, the changes are committed to that branch and no file is touched. It
        is a new one, or one that this run or a run that it resumes has made. `message` replaces the
        agent's words, and `trust_filters` lets the repository's own git filters run.
        """
        from orchestrator.workspace.delivery.apply import apply_to_folder  # `diff` needs neither
        from orchestrator.workspace.delivery.branch import commit_to_branch

        if message is not None and branch is None:
            raise ConfigError("A message is for a commit. Name its branch with --branch.")
        chosen = self._chosen(include_held)
        folder = self._save.folder if to is None else Path(os.path.realpath(to))
        if folder is None:
            if not chosen:
                return []
            raise ConfigError(
                "This run had no workspace, or one from a URL. Say where its files go with "
                "`--to DIR`."
            )
        for run_folder in () if self._unverified else self._save.lineage:
            require_kept(run_folder)
        if branch is not None:
            return commit_to_branch(self._save, chosen, folder, branch, trust_filters, message)
        return apply_to_folder(self._save, chosen, folder, include_held)

    def __repr__(self) -> str:
        return f"<Changes: {len(self.files)} files, {len(self.held)} held>"

    def _chosen(self, include_held: bool) -> dict[str, Change]:
        changes = self._save.changes.items()
        return {path: each for path, each in changes if include_held or path not in self.held}
