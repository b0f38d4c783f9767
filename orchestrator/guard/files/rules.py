"""Decides which paths belong to the workspace. The same rules hold going in and coming back."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import LimitError
from orchestrator.guard.files.patterns import Globs, compiled, stay_compiled
from orchestrator.text import one_line

MAX_IGNORE_FILE = 2**18  # the longest templates in common use are a tenth of this
_MAX_IGNORE_TOTAL = 2**22


class Outer(NamedTuple):
    """Ignore patterns from outside a folder, such as .git/info/exclude or a parent's."""

    prefix: str
    """The way from where the patterns are rooted down to the folder: empty, or like "src/"."""
    text: str


class _Level(NamedTuple):
    patterns: bytes
    prefix: bytes
    skip: int


@dataclass(frozen=True)
class Place:
    """What a folder hands down to its entries."""

    levels: tuple[_Level, ...] = ()
    """The ignore files in force, strongest first."""
    ignored: bool = False
    included: bool = False
    excluded: bool = False
    artifact: bool = False

    @property
    def wanted(self) -> bool:
        return not self.excluded and (self.included or not self.ignored)

    def _under(self, folder: str, outer: Outer) -> Self:
        skip = len(os.fsencode(folder)) + bool(folder)
        level = _Level(os.fsencode(outer.text), os.fsencode(outer.prefix), skip)
        return replace(self, levels=(level, *self.levels))


class Rules:
    """For one walk."""

    def __init__(self, settings: WorkspaceSettings) -> None:
        self._include = Globs(settings.include)
        self._exclude = Globs(settings.exclude)
        self._artifacts = Globs(settings.artifacts)
        self._allowance = _MAX_IGNORE_TOTAL

    def charge(self, ignore_file: bytes) -> bytes:
        """Count an ignore file towards what one walk may compile."""
        self._allowance -= len(ignore_file)
        if self._allowance < 0:
            raise LimitError(
                f"The workspace's ignore files come to more than {_MAX_IGNORE_TOTAL:,} bytes. "
                "Shorten them, or leave their folders out with workspace.exclude."
            )
        return ignore_file

    def enter(self, place: Place, folder: str, outer: list[Outer] | None, own: bytes) -> Place:
        """Add a folder's own .gitignore. With `outer`, it is a repository and starts afresh."""
        if outer is not None:
            place = replace(place, levels=())
        for patterns in [*(outer or []), Outer("", os.fsdecode(own))]:
            if patterns.text:
                place = place._under(folder, patterns)
                if not stay_compiled([level.patterns for level in place.levels]):
                    raise LimitError(
                        f"Too many ignore files apply to {one_line(folder or '.', 80)}. "
                        "Shorten or merge them, or leave the folder out with workspace.exclude."
                    )
        return place

    def judge(self, place: Place, text: str, is_folder: bool) -> Place:
        """The standing of one entry of the folder that `place` describes."""
        path = os.fsencode(text)
        flags = (
            place.ignored or _ignored(place, path, is_folder),
            place.included or self._include.match(path, is_folder),
            place.excluded or self._exclude.match(path, is_folder),
            place.artifact or self._artifacts.match(path, is_folder),
        )
        return Place(place.levels, *flags) if any(flags) else place

    def names(self, path: str) -> bool:
        """Whether `include` matches this very file, and not only a folder above it."""
        return self._include.match(os.fsencode(path), False)

    def may_hold_wanted(self, place: Place, folder: str) -> bool:
        return place.wanted or (
            not place.excluded and self._include.reach_into(os.fsencode(folder))
        )

    def may_hold_artifacts(self, place: Place, folder: str) -> bool:
        return place.artifact or self._artifacts.reach_into(os.fsencode(folder))


def _ignored(place: Place, path: bytes, is_folder: bool) -> bool:
    for patterns, prefix, skip in place.levels:
        if (meaning := compiled(patterns).match(prefix + path[skip:], is_folder)) is not None:
            return meaning
    return False
