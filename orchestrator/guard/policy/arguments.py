"""Matches one argument against a rule's patterns. Doubt counts against the call.

A rule that restricts asks `may_match`, which is true if any reading of the value matches.
A rule that allows asks `must_match`, which is true only if the match is beyond doubt.
`fnmatch` never backtracks over a `*`, so a match costs time in proportion to the value's length.
"""

import functools
import itertools
import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from orchestrator.config.spelling import choices, glob_for_regex, path_readings, paths_in, tidy
from orchestrator.config.tools import PATH_ARGUMENTS
from orchestrator.guard.verdict import Denied
from orchestrator.layout import HOME, WORKSPACE

MAX_SCANNED = 2**25  # characters of one argument, over all patterns: about half a second
COST_OF_A_TRY = 32  # in characters, so that a flood of short values counts too
HOME_VARIABLE = re.compile(r"^\$(?:HOME\b|\{HOME\})")
_SCRIPT_NAME = re.compile(r"\brun \S+:\*")  # npm run test:*

Test = Callable[["Argument"], bool]
Globs = tuple[tuple[str, str], ...]
"""Patterns, each with a clue: plain text that is in every value that it matches."""


@dataclass
class Argument:
    """A value, prepared once for all the rules that look at it."""

    text: str | None
    """None for a list, an object or null, which no pattern can describe."""
    readings: tuple[str, ...] = ()
    """The spellings of the text. The first one contains the others."""
    lines: str | None = None
    """Text of several lines, each one trimmed and with a newline on both sides."""
    untrimmed: "Argument | None" = None
    """A path with the spaces around it. Claude Code trims them, and a host tool may not."""
    scanned: int = 0

    @staticmethod
    def read(name: str, value: object, cwd: str) -> "Argument":
        text = spell(value)
        if text is None:
            return Argument(None)
        if name not in PATH_ARGUMENTS:
            return Argument(text, (text, text.strip()), _lines(text))
        path = read_path(text.strip(), cwd)
        if text != text.strip():
            path.untrimmed = read_path(text, cwd)
        return path

    @functools.cached_property
    def parts(self) -> list[str]:
        """More readings, for a rule that is read widely. Only a line of shell has any."""
        return []

    @functools.cached_property
    def all_text(self) -> str:
        return "\n".join([self.readings[0], *self.parts])

    def may_match(self, globs: Globs, widely: bool = False) -> bool:
        if self.text is None:
            return True
        text = self.all_text if widely else self.readings[0]
        for pattern, clue in globs:
            if clue in text and (
                any(self.match(reading, pattern) for reading in self.readings)
                or (widely and any(self.match(part, pattern) for part in self.parts))
                or (self.lines and self.match(self.lines, f"*\n{pattern}\n*"))
            ):
                return True
        return self.untrimmed is not None and self.untrimmed.may_match(globs)

    def must_match(self, globs: Globs) -> bool:
        text = self.text
        if self.untrimmed and not self.untrimmed.must_match(globs):
            return False
        if text is None or self.lines:  # no wildcard stands for a line break
            return any(pattern == text for pattern, _ in globs)
        return any(clue in text and self.match(text, pattern) for pattern, clue in globs)

    def match(self, text: str, pattern: str) -> bool:
        self.charge(len(text) + COST_OF_A_TRY)
        return fnmatchcase(text, pattern)

    def charge(self, characters: int) -> None:
        """Denies an argument that is both long and close to matching many patterns."""
        self.scanned += characters
        if self.scanned > MAX_SCANNED:
            raise Denied("An argument is too long to match against these rules.", "limit")


@functools.lru_cache(maxsize=2**15)
def for_globs(name: str, patterns: tuple[str, ...], restricts: bool, widely: bool) -> Test:
    """The test for an entry of a rule's `match`."""
    if not widely:
        globs = prepare(name, patterns)
        test = Argument.may_match if restricts else Argument.must_match
        return lambda argument: test(argument, globs)
    meant = [*patterns, *(each for pattern in patterns for each in also_meant(name, pattern))]
    if name in ("file_path", "notebook_path"):  # never a folder, so a folder's name means its files
        meant += [each.rstrip("/") + "/" for each in meant if "*" not in each.rpartition("/")[2]]
    globs = prepare(name, tuple(dict.fromkeys(meant)))
    return lambda argument: argument.may_match(globs, widely=True)


def also_meant(name: str, pattern: str) -> list[str]:
    """What a glob that is read widely stands for, apart from itself."""
    if pattern.startswith("^"):
        found = choices(glob_for_regex(pattern) or pattern)
    elif name in PATH_ARGUMENTS:
        paths = (each for part in paths_in(pattern) for each in path_readings(part))
        found = [HOME_VARIABLE.sub("~", each) for each in paths]
    else:
        found = [tidy(pattern), tidy(pattern.replace("\u2013", "--"))]
    if name == "command":
        found = [choice for each in found for choice in choices(each)]
        if found[0].endswith(":*") and not _SCRIPT_NAME.search(found[0]):
            found = [found[0][:-2] + " *", found[0][:-2]]
    return [each for each in dict.fromkeys(found) if each != pattern and each.strip("* ")]


def prepare(name: str, patterns: tuple[str, ...]) -> Globs:
    """Looking for a clue is far quicker than matching, and most rules get no further."""
    if name in PATH_ARGUMENTS:
        patterns = tuple(each for pattern in patterns for each in _anchored(pattern))
    return tuple(
        (pattern, max(re.split(r"[*?\n]", pattern.partition("[")[0]), key=len))
        for pattern in patterns
    )


def only_stars(pattern: str) -> str:
    """The glob in which nothing but `*` is special."""
    return re.sub(r"[?\[]", r"[\g<0>]", pattern)


def spell(value: object) -> str | None:
    """Text as it is, a number or truth value as JSON writes it, and None for anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, int | float) else None


def read_path(path: str, cwd: str) -> Argument:
    """With a final slash too, so that a rule on what is in a folder covers the folder."""
    path = normalise(path, cwd)
    return Argument(path, (path + "/", path), _lines(path))


def normalise(path: str, cwd: str) -> str:
    """The absolute path without `~`, `.`, `..` or doubled slashes. Links are not followed."""
    if path == "~" or path.startswith("~/"):
        path = HOME + path[1:]
    return posixpath.normpath("/" + posixpath.join(cwd, path).lstrip("/"))


def _anchored(pattern: str) -> list[str]:
    """A path's pattern in the form that `normalise` gives paths."""
    if pattern.endswith("/"):
        pattern += "*"
    if not pattern.startswith("*"):
        pattern = normalise(pattern, WORKSPACE)
    # As in .gitignore, each /**/ may stand for no folder at all.
    first, *rest = pattern.split("/**/")
    endings = itertools.product(*((f"/**/{part}", f"/{part}") for part in rest))
    return [first + "".join(ending) for ending in endings]


def _lines(text: str) -> str | None:
    lines = text.splitlines()
    return None if lines in ([], [text]) else "\n".join(["", *map(str.strip, lines), ""])
