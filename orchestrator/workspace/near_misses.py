"""Compares `exclude` and `include` with the files that are really there, before any is read.

An exclusion that names nothing is taken for a slip if it would name something in another case, in
a deeper folder, or from the workspace's own folder on. Those files stay out: once in, a secret
cannot be called back. An exclusion that names something means just that.
"""

import os
import re
from collections.abc import Collection, Iterator

from orchestrator.config.spelling import glob_for_regex, is_slip, warn
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.workspace.listing import some
from orchestrator.workspace.names import fold
from orchestrator.workspace.patterns import Globs, readings
from orchestrator.workspace.selection import Selection
from orchestrator.workspace.tree import ancestors

_HOST_PATH = re.compile(r"~/|\$\{?(HOME|PWD)\b|[A-Za-z]:/|/(Users|home)/")


def settle(chosen: Selection, settings: WorkspaceSettings) -> None:
    """Take the near misses of `exclude` out of `chosen`, and warn of every doubt."""
    if not (settings.exclude or settings.include):
        return
    # Each path with whether it may be a folder.
    inside = dict.fromkeys(chosen.files + chosen.links, False) | dict.fromkeys(chosen.folders, True)
    outside = dict.fromkeys([*chosen.ignored, *chosen.withheld], True)
    missed: set[str] = set()
    suspects = _named([each for glob in settings.exclude for each in _wider(glob, chosen)], inside)
    for glob in settings.exclude:
        where, wider = f"workspace.exclude has {glob!r}", _wider(glob, chosen)
        near, works = _named(wider, suspects), _matches(glob, outside)
        if near and not works:
            missed.update(near)
            warn(
                f"{where}, which names nothing, so what comes close stays out: {some(list(near))}. "
                + _mend(glob, wider, near)
            )
        elif near:
            warn(
                f"{where}, which does not name {some(list(near))}, so that goes in. "
                + _mend(glob, wider, near)
            )
        elif not works:
            for doubt in _of_idle(glob, inside):
                warn(f"{where}, which names nothing in the workspace. {doubt}")
    for glob in settings.include:
        wider = _wider(glob, chosen)
        if (near := _named(wider, outside)) and not _matches(glob, inside | outside):
            warn(
                f"workspace.include has {glob!r}, which does not name {some(list(near))}. "
                + _mend(glob, wider, near)
            )
    if missed:
        for paths in (chosen.files, chosen.links, chosen.folders):
            paths[:] = [path for path in paths if missed.isdisjoint([path, *ancestors(path)])]
        chosen.ignored += sorted(missed)


def _wider(glob: str, chosen: Selection) -> list[str]:
    """The glob as .gitignore would read it, or without the host's way to the workspace."""
    found = []
    for reading in readings(glob):
        _, through, rest = f"/{reading}".partition(f"/{chosen.top.name}/")
        below = reading.removeprefix(f"{chosen.top}/")
        if below != reading or (through and rest and _HOST_PATH.match(reading)):
            found.append(below if below != reading else rest)
        elif (
            rest
            and reading.startswith(f"{chosen.top.name}/")
            and not (chosen.top / chosen.top.name).exists()
        ):
            found.append(rest)
        else:
            found.append(
                reading if "/" in reading.rstrip("/") or reading == "**" else f"**/{reading}"
            )
    return [each for each in found if each]


def _matches(glob: str, paths: dict[str, bool]) -> bool:
    globs = Globs([glob])
    return any(globs.match(os.fsencode(path), folder) for path, folder in paths.items())


def _named(wider: list[str], paths: dict[str, bool]) -> dict[str, bool]:
    """The paths that these globs name, whatever their case and however accents are composed."""
    globs = Globs(map(fold, wider))
    return {p: folder for p, folder in paths.items() if globs.match(os.fsencode(fold(p)), folder)}


def _mend(glob: str, wider: list[str], near: dict[str, bool]) -> str:
    meant = next((each for each in wider if _matches(each, near)), min(near))
    top_only = f", or {'/' + glob!r} for the top folder alone" if meant.startswith("**/") else ""
    return f"Write {meant!r}{top_only}."


def _of_idle(glob: str, inside: Collection[str]) -> Iterator[str]:
    """A list may serve many projects, so a glob that is merely unused gets no word."""
    plain = glob.strip("/*")
    if meant := glob_for_regex(glob):
        meant = re.sub(r"^[*]", "**/*", meant)
        yield f"It is a glob and no regular expression. Did you mean {meant!r}?"
    elif any(map(_HOST_PATH.match, readings(glob))):
        yield "Write it from the top of the workspace, not as a path of the host."
    else:
        alike = (path for path in inside if abs(len(path) - len(plain)) <= 1)
        if slip := next((path for path in alike if is_slip(path, plain)), None):
            yield f"Did you mean {glob.replace(plain, slip)!r}?"
