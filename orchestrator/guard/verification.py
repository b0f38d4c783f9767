"""What a verification is given of a run's changes, and what a run's verifications add up to.

A protected path has the baseline's content, however it is reached: by its name, through a link of
the baseline's, or because a change has taken the place of a folder above it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from orchestrator.guard.files import links, screening
from orchestrator.guard.files.patterns import Globs, readings
from orchestrator.guard.files.tree import LINK, Change, ancestors


def covered(globs: Globs, path: str) -> bool:
    """A file counts as a folder too, since it could stand where one is meant."""
    return any(globs.match(each, is_folder=True) for each in (path, *ancestors(path)))


def protected(
    protect: Sequence[str], changes: Mapping[str, Change], old_links: Mapping[str, str]
) -> set[str]:
    """The changes that a verification goes without. `old_links` are the baseline's targets."""
    globs = Globs(protect)
    # The folders that the globs lead through. What a leading `**` finds behind a link, it also
    # finds under the file's own path.
    ways = (way for glob in protect for each in readings(glob) for way in ancestors(each))
    folders = Globs(way for way in ways if way.strip("/") != "**")

    def leads_there(link: str) -> bool:
        return covered(globs, link) or folders.match(link, is_folder=True)

    relinked = [
        path for path, sides in changes.items() if any(each and each.mode == LINK for each in sides)
    ]
    found = {path for path in changes if covered(globs, path)}
    found.update(filter(globs.reach_into, relinked))
    before = links.LinkMap(old_links, set(), leads_there)
    found.update(dict(links.behind_held_names(before, relinked, {}, changes)))
    return found.union(dict(screening.entangled(changes, found)))


def idle(protect: Iterable[str], files: Collection[str]) -> list[str]:
    """The globs that cover none of these files."""
    pairs = ((glob, Globs([glob])) for glob in protect)
    return [glob for glob, one in pairs if not any(covered(one, path) for path in files)]


class Standing(NamedTuple):
    state: Literal["passed", "failed", "stale", "none"]
    """It is "stale" if the files changed after the last verification."""
    checks: list[Mapping[str, Any]]
    """The last verification of this patch by each command."""


def standing(ended: Sequence[Mapping[str, Any]], patch_sha256: str) -> Standing:
    """`ended` has the data of a run's `verify.ended` events, in order."""
    of_patch = [each for each in ended if each.get("patch_sha256") == patch_sha256]
    last = [*{repr((each.get("argv"), each.get("protect"))): each for each in of_patch}.values()]
    if not last:
        return Standing("stale" if ended else "none", [])
    passed = all(each.get("passed") is True for each in last)
    return Standing("passed" if passed else "failed", last)
