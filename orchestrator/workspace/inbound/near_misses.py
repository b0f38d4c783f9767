"""Compares `exclude` and `include` with the files that are really there, before any is read.

An exclusion that names nothing is taken for a slip if it would name something in another case, as
several globs, or as a path from outside the workspace. Those files stay out: once in, a secret
cannot be called back. Globs start at the top, so a like name further down gets only a warning.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from orchestrator.config.spelling import glob_for_regex, is_slip, paths_in, warn
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.names import fold
from orchestrator.guard.files.patterns import Globs, readings
from orchestrator.layout import WORKSPACE
from orchestrator.text import some
from orchestrator.workspace.inbound.selection import Selection

_HOST_PATH = re.compile(r"~/|\$\{?(HOME|PWD)\b|[A-Za-z]:/|/(Users|home)/")


def find(chosen: Selection, settings: WorkspaceSettings) -> set[str]:
    """The near misses of `exclude`. It warns of those, and of every other doubt."""
    if not (settings.exclude or settings.include):
        return set()
    # Each path with whether it may be a folder.
    inside = dict.fromkeys(chosen.files + chosen.links, False) | dict.fromkeys(chosen.folders, True)
    outside = dict.fromkeys([*chosen.ignored, *chosen.withheld], True)
    meant = {glob: _meant(glob, chosen.top) for glob in (*settings.exclude, *settings.include)}
    missed: set[str] = set()
    suspects = _named([each for glob in settings.exclude for each in _deeper(meant[glob])], inside)
    for glob in settings.exclude:
        where, works = f"workspace.exclude has {glob!r}", _matches(glob, outside)
        slips = {} if works else _named(meant[glob], suspects)
        if slips:
            missed.update(slips)
            warn(
                f"{where}, which names nothing, so what comes close stays out: "
                f"{some(list(slips))}. {_mend(glob, meant[glob], slips)}"
            )
        near = _named(wider := _deeper(meant[glob]), suspects)
        if others := {path: near[path] for path in near if path not in slips}:
            warn(
                f"{where}, which does not name {some(list(others))}, so that goes in. "
                + _mend(glob, wider, others)
            )
        for doubt in () if near or works else _of_idle(glob, inside):
            warn(f"{where}, which names nothing in the workspace. {doubt}")
    for glob in settings.include:
        wider = _deeper(meant[glob])
        if (near := _named(wider, outside)) and not _matches(glob, inside | outside):
            warn(
                f"workspace.include has {glob!r}, which does not name {some(list(near))}. "
                + _mend(glob, wider, near)
            )
    return missed


def _meant(glob: str, top: Path) -> list[str]:
    """The globs that are in this one, each without the way that leads to the workspace."""
    found = []
    for reading in (each for part in paths_in(glob) for each in readings(part)):
        ways = [f"{top}/", f"{WORKSPACE}/", f"{top.name}/"]
        if _HOST_PATH.match(reading):
            ways.append("".join(reading.partition(f"/{top.name}/")[:2]))
        way = next((each for each in ways if reading.startswith(each) and each != reading), "")
        found.append(
            reading if os.path.exists(top / way.lstrip("/")) else reading.removeprefix(way)
        )
    return found


def _deeper(globs: list[str]) -> list[str]:
    """As .gitignore would read them."""
    return [glob if "/" in glob.rstrip("/") or glob == "**" else f"**/{glob}" for glob in globs]


def _matches(glob: str, paths: dict[str, bool]) -> bool:
    globs = Globs([glob])
    return any(globs.match(path, folder) for path, folder in paths.items())


def _named(wider: list[str], paths: dict[str, bool]) -> dict[str, bool]:
    """The paths that these globs name, whatever their case and however accents are composed."""
    globs = Globs(map(fold, wider))
    return {p: folder for p, folder in paths.items() if globs.match(fold(p), folder)}


def _mend(glob: str, wider: list[str], near: dict[str, bool]) -> str:
    meant = [each for each in wider if _matches(each, near)] or [min(near)]
    top_only = f", or {'/' + glob!r} for the top folder alone" if meant == [f"**/{glob}"] else ""
    return f"Write {', '.join(map(repr, meant))}{top_only}."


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
