"""Works out where links would lead on the host, without touching it.

A link is judged by the whole way that it takes, since one harmless link can carry another out:
with `a -> .`, the target `a/..` is the parent of the workspace. Names are compared folded, as
they would be on macOS.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from orchestrator.guard.files import names
from orchestrator.guard.files.tree import LINK, Change, Entry, ancestors, join, parent, too_long
from orchestrator.store.baseline import Baseline
from orchestrator.text import one_line

_MAX_STEPS = 128  # names in one resolution; ends loops, and bounds the work for each link
_ROUNDS = 4
MAX_LINKS = 10_000  # changed in one run; each target may take 4 KiB here, and all those steps


@dataclass
class Route:
    end: str | None = None
    """The folded path where it ends. None if it leaves the workspace, or cannot be told."""
    through: set[str] = field(default_factory=set)
    """Every folded path on the way."""


class _Links:
    def __init__(self, targets: Mapping[str, str], unknown: set[str]) -> None:
        self.targets = targets
        self._unknown = unknown
        self._folded: dict[str, str | None] = {}
        for path, spelt in targets.items():
            key, target = names.fold(path), names.fold(spelt)
            self._folded[key] = target if self._folded.get(key, target) == target else None

    def route(self, link: str) -> Route:
        route = self.follow(parent(link), self.targets[link])
        route.through.add(names.fold(link))
        return route

    def follow(self, folder: str, path: str) -> Route:
        route, here, strange = Route(), names.fold(folder), False
        ahead = _steps(names.fold(path))
        for _ in range(_MAX_STEPS):
            if not ahead:
                route.end = here
                break
            name = ahead.pop()
            if name == "/" or (name == ".." and (strange or not here)) or too_long(here):
                break
            if name == "..":
                here = parent(here)
            elif name not in ("", "."):
                here = join(here, name)
                route.through.add(here)
                strange |= here in self._unknown  # it may be a link that we have not seen
                if here in self._folded:
                    if (target := self._folded[here]) is None:
                        break
                    here = parent(here)
                    ahead += _steps(target)
        return route


def _steps(target: str) -> list[str]:
    """The names in a target, last first. A "/" stands for a start outside the workspace."""
    if target.startswith("/") or "\\" in target or target[1:2] == ":":
        return ["/"]
    return target.split("/", _MAX_STEPS)[::-1]


def _doubles_back(target: str) -> bool:
    """Where "a/.." leads depends on what `a` is by then, which another run may decide."""
    return ".." in itertools.dropwhile(lambda name: name in ("", ".", ".."), target.split("/"))


def screen(
    baseline: Baseline,
    changes: Mapping[str, Change],
    already: Mapping[str, str],
    read: Callable[[Entry], bytes],
    left_out: set[str],
    steers: Callable[[str], bool],
) -> dict[str, str]:
    """The changes to hold on account of links, given those that are `already` held."""
    old = {path: os.fsdecode(read(entry)) for path, entry in baseline.links.items()}
    made = {path: entry for path, (_, entry) in changes.items() if entry and entry.mode == LINK}
    moved = [path for path in changes if path in old or path in made]
    rounds = _ROUNDS if 0 < len(moved) <= MAX_LINKS else 0
    new = {path: os.fsdecode(read(entry)) for path, entry in made.items() if rounds}
    before = _Links(old, left_out)
    held: dict[str, str] = {}

    def fault(links: _Links, link: str) -> tuple[str | None, Route]:
        route = links.route(link)
        if route.end is None:
            return "outside the workspace, or in a loop", route
        if not left_out.isdisjoint(route.through):
            return "to a file that the sandbox was not given", route
        return ("to files that are held" if steers(route.end) else None), route

    # Holding one link changes where others lead, so look again until nothing more is held.
    for _ in range(rounds):
        taken = {path for path in moved if path not in held and path not in already}
        kept = {path: target for path, target in old.items() if path not in taken}
        after = _Links(kept | {path: new[path] for path in taken if path in new}, left_out)
        found, by_fold = {}, {names.fold(path): path for path in taken}
        for link in after.targets:
            why, route = fault(after, link)
            if why and link in taken:
                found[link] = f"it is a link that leads {why}"
            elif link in taken and _doubles_back(new[link]):
                found[link] = "it is a link that goes into a folder and out again"
            elif why and not fault(before, link)[0]:
                for key in filter(by_fold.__contains__, route.through):
                    found.setdefault(by_fold[key], f"it makes {one_line(link, 80)} lead {why}")
        if not found:
            break
        held |= found
    else:
        held = dict.fromkeys(moved, "it is one of a tangle of links") | held

    # With `.claude -> config/claude`, a change under config/claude is one under .claude.
    stand_ins: dict[str, str] = {}
    relinked = set(map(names.fold, moved))
    routes = [(link, before.route(link)) for link in filter(steers, old)]
    routes += [(name, before.follow("", path)) for name, path in baseline.pointers.items()]
    below = defaultdict(list)
    for link in old if routes else ():
        for folder in ancestors(names.fold(link)):
            below[folder].append(link)
    followed: set[str] = set()
    while routes:
        link, route = routes.pop()
        stand_ins |= dict.fromkeys(route.through & relinked, link)
        if route.end is not None:
            stand_ins[route.end] = link
            further = [each for each in below.pop(route.end, ()) if each not in followed]
            followed.update(further)
            routes += [(link, before.route(each)) for each in further]
    for path in changes if stand_ins else ():
        folded = names.fold(path)
        for key in filter(stand_ins.__contains__, [folded, *ancestors(folded), ""]):
            held.setdefault(path, f"{one_line(stand_ins[key], 80)} leads to it")
    return held
