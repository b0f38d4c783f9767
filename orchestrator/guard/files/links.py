"""Works out where links would lead on the host, without touching it.

A link is judged by the whole way that it takes, since one harmless link can carry another out:
with `a -> .`, the target `a/..` is the parent of the workspace. Names are compared folded, as
they would be on macOS.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from orchestrator.guard.files.names import fold
from orchestrator.guard.files.tree import ancestors, join, parent, too_long
from orchestrator.text import one_line

_MAX_STEPS = 128  # names in one resolution; ends loops, and bounds the work for each link
_ROUNDS = 4
MAX_LINKS = 10_000  # changed in one run; each target may take 4 KiB here, and all those steps

Reasons = Iterator[tuple[str, str]]
"""Changed paths, each with why it is held. A path's first reason counts."""


class LinkWay(NamedTuple):
    end: str | None  # folded; None if it leaves the workspace, or cannot be told
    through: set[str]  # every folded path on the way


class LinkMap:
    """The links of a tree, the folded paths that the sandbox never saw, and the names to avoid."""

    def __init__(
        self, targets: Mapping[str, str], unseen: set[str], steers: Callable[[str], bool]
    ) -> None:
        self.targets, self.unseen, self.steers = targets, unseen, steers
        self._folded: dict[str, str | None] = {}
        for path, spelt in targets.items():
            key, target = fold(path), fold(spelt)
            self._folded[key] = target if self._folded.get(key, target) == target else None

    def way_of(self, link: str) -> LinkWay:
        way = self.follow(parent(link), self.targets[link])
        way.through.add(fold(link))
        return way

    def follow(self, folder: str, path: str) -> LinkWay:
        here, ahead, strange = fold(folder), _steps(fold(path)), False
        through: set[str] = set()
        for _ in range(_MAX_STEPS):
            if not ahead:
                return LinkWay(here, through)
            name = ahead.pop()
            if name == "/" or (name == ".." and (strange or not here)) or too_long(here):
                break
            if name == "..":
                here = parent(here)
            elif name not in ("", "."):
                through.add(here := join(here, name))
                strange |= here in self.unseen  # it may be a link that we have not seen
                if here in self._folded:
                    if (target := self._folded[here]) is None:
                        break
                    here = parent(here)
                    ahead += _steps(target)
        return LinkWay(None, through)

    def danger(self, way: LinkWay) -> str:
        """Where it leads, if no link should."""
        if way.end is None:
            return "outside the workspace, or in a loop"
        if not self.unseen.isdisjoint(way.through):
            return "to a file that the sandbox was not given"
        return "to files that are held" if self.steers(way.end) else ""


def leading_astray(
    before: LinkMap, relinked: list[str], new: Mapping[str, str], held: Collection[str]
) -> Reasons:
    """Holding one link changes where others lead, so look again until nothing more is held."""
    taken = set(relinked).difference(held)
    for _ in range(_ROUNDS if 0 < len(relinked) <= MAX_LINKS else 0):
        kept = {path: target for path, target in before.targets.items() if path not in taken}
        made = {path: new[path] for path in sorted(taken) if path in new}
        after = LinkMap(kept | made, before.unseen, before.steers)
        found, by_fold = {}, {fold(path): path for path in sorted(taken)}
        for link in after.targets:
            danger = after.danger(way := after.way_of(link))
            if danger and link in taken:
                found[link] = f"it is a link that leads {danger}"
            elif link in taken and _doubles_back(new[link]):
                found[link] = "it is a link that goes into a folder and out again"
            elif danger and not before.danger(before.way_of(link)):
                for key in filter(by_fold.__contains__, way.through):
                    found.setdefault(by_fold[key], f"it makes {one_line(link, 80)} lead {danger}")
        if not found:
            return
        yield from found.items()
        taken -= found.keys()
    yield from ((path, "it is one of a tangle of links") for path in relinked)


def behind_held_names(
    before: LinkMap, relinked: list[str], pointers: Mapping[str, str], changed: Collection[str]
) -> Reasons:
    """With `.claude -> config/claude`, a change under config/claude is one under .claude."""
    ways = [(link, before.way_of(link)) for link in filter(before.steers, before.targets)]
    ways += [(name, before.follow("", path)) for name, path in pointers.items()]
    below = defaultdict(list)
    for link in before.targets if ways else ():
        for folder in ancestors(fold(link)):
            below[folder].append(link)
    stand_ins: dict[str, str] = {}
    followed: set[str] = set()
    moved = set(map(fold, relinked))
    while ways:
        name, way = ways.pop()
        stand_ins |= dict.fromkeys(way.through & moved, name)
        if way.end is not None:
            stand_ins[way.end] = name
            further = [each for each in below.pop(way.end, ()) if each not in followed]
            followed.update(further)
            ways += [(name, before.way_of(each)) for each in further]
    for path in changed if stand_ins else ():
        for key in filter(stand_ins.__contains__, [fold(path), *ancestors(fold(path)), ""]):
            yield path, f"{one_line(stand_ins[key], 80)} leads to it"


def _steps(target: str) -> list[str]:
    """The names in a target, last first. A "/" stands for a start outside the workspace."""
    if target.startswith("/") or "\\" in target or target[1:2] == ":":
        return ["/"]
    return target.split("/", _MAX_STEPS)[::-1]


def _doubles_back(target: str) -> bool:
    """Where "a/.." leads depends on what `a` is by then, which another run may decide."""
    return ".." in itertools.dropwhile(lambda name: name in ("", ".", ".."), target.split("/"))
