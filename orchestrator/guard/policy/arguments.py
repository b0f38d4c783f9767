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
from typing import Self

from orchestrator.guard.policy import shell
from orchestrator.layout import HOME, WORKSPACE

PATH_ARGUMENTS = frozenset({"file_path", "notebook_path", "path"})
MAX_SCANNED = 2**25  # characters of one argument, over all patterns: about half a second
_COST_OF_A_TRY = 32  # in characters, so that a flood of short commands counts too
_COST_OF_A_PATH = 512
_COST_OF_A_STEP = 128  # in splitting a line of shell
_COST_OF_A_CHARACTER = 16  # of its commands. A here-document's text costs nothing

Globs = tuple[tuple[str, str], ...]
"""Patterns, each with a clue: plain text that is in every value that it matches."""


class TooMuchWork(Exception):
    """The argument is both long and close to matching many patterns."""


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
    shell_in: str | None = None
    """For a line of shell, the folder that it starts in."""
    scanned: int = 0

    @classmethod
    def read(cls, name: str, value: object, cwd: str) -> Self:
        text = spell(value)
        if text is None:
            return cls(None)
        if name not in PATH_ARGUMENTS:
            return cls._of(text, (text, text.strip()))
        path = cls._of_path(text.strip(), cwd)
        if text != text.strip():
            path.untrimmed = cls._of_path(text, cwd)
        return path

    @classmethod
    def _of_path(cls, path: str, cwd: str) -> Self:
        path = normalise(path, cwd)
        return cls._of(path, (path + "/", path))  # a rule on what is in a folder covers the folder

    @classmethod
    def _of(cls, text: str, readings: tuple[str, ...]) -> Self:
        lines = text.splitlines()
        if lines in ([], [text]):
            return cls(text, readings)
        return cls(text, readings, "\n".join(["", *map(str.strip, lines), ""]))

    def may_match(self, globs: Globs, split: bool = False) -> bool:
        """With `split`, each command in a line of shell is a reading too."""
        if self.text is None:
            return True
        text = self._all_text if split else self.readings[0]
        for pattern, clue in globs:
            if clue in text and (
                any(self._match(reading, pattern) for reading in self.readings)
                or (split and any(self._match(command, pattern) for command in self._commands))
                or (self.lines and self._match(self.lines, f"*\n{pattern}\n*"))
            ):
                return True
        return self.untrimmed is not None and self.untrimmed.may_match(globs)

    def must_match(self, globs: Globs) -> bool:
        text = self.text
        if self.untrimmed and not self.untrimmed.must_match(globs):
            return False
        if text is None or self.lines:  # no wildcard stands for a line break
            return any(pattern == text for pattern, _ in globs)
        return any(clue in text and self._match(text, pattern) for pattern, clue in globs)

    def may_run(self, globs: Globs) -> bool:
        """Whether a line of shell matches, or a command in it does. A mere line is none."""
        return self.text is None or any(
            self._match(command, pattern)
            for pattern, clue in globs
            if clue in self._all_text
            for command in (self.readings[1], *self._commands)
        )

    @functools.cached_property
    def chain(self) -> list[str]:
        """The commands of a line of shell, if they are beyond doubt."""
        return list(dict.fromkeys(shell.certain(self.text or "")))

    def fits(self, command: str, globs: Globs) -> bool:
        """In `ls=1 rm a` the program is rm, so `ls*` does not stand for it."""
        self._charge("", len(globs) * _COST_OF_A_TRY)
        return any(
            clue in command
            and self._match(command, pattern)
            and (shell.ASSIGNMENT.match(pattern) or not shell.ASSIGNMENT.match(command))
            for pattern, clue in globs
        )

    def is_path_in(self, search: Callable[[bytes], object], restricts: bool) -> bool:
        """Whether an expression for paths from the root finds this one."""
        if self.text is None:
            return restricts
        paths = [self, self.untrimmed or self]
        texts = {each.readings[0 if restricts else 1] for each in paths}
        self._charge(self.text)
        found = (search(text[1:].encode(errors="replace")) for text in texts)
        return any(found) if restricts else all(found)

    def may_open(self, path_test: Callable[["Argument"], bool], writing: bool) -> bool:
        """Whether a line of shell plainly names such a path: to write to it, or else at all."""
        for path, written in self._files:
            self._charge(path.readings[0], _COST_OF_A_PATH)
            if (written or not writing) and path_test(path):
                return True
        return False

    @functools.cached_property
    def _split(self) -> list[str]:
        if self.shell_in is None or self.text is None:
            return []
        found = shell.possible(self.text, functools.partial(self._charge, "", _COST_OF_A_STEP))
        self._charge("", sum(map(len, found)) * _COST_OF_A_CHARACTER)
        return found

    @functools.cached_property
    def _files(self) -> list[tuple["Argument", bool]]:
        cwd = self.shell_in or WORKSPACE
        named = dict.fromkeys(shell.files(self._split))
        self._charge("", len(named) * (len(cwd) + _COST_OF_A_PATH))
        return [(self._of_path(path, cwd), written) for path, written in named]

    @functools.cached_property
    def _commands(self) -> list[str]:
        return list(dict.fromkeys(each for one in self._split for each in shell.spellings(one)))

    @functools.cached_property
    def _all_text(self) -> str:
        """Where clues are looked for."""
        return "\n".join([self.readings[0], *self._commands])

    def _match(self, text: str, pattern: str) -> bool:
        self._charge(text)
        return fnmatchcase(text, pattern)

    def _charge(self, text: str, cost: int = _COST_OF_A_TRY) -> None:
        self.scanned += len(text) + cost
        if self.scanned > MAX_SCANNED:
            raise TooMuchWork


def prepare(name: str, patterns: tuple[str, ...]) -> Globs:
    """Looking for a clue is far quicker than matching, and most rules get no further."""
    if name in PATH_ARGUMENTS:
        patterns = _anchor(patterns)
    return tuple(
        (pattern, max(re.split(r"[*?\n]", pattern.partition("[")[0]), key=len))
        for pattern in patterns
    )


def spell(value: object) -> str | None:
    """Text as it is, a number or truth value as JSON writes it, and None for anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, int | float) else None


def normalise(path: str, cwd: str) -> str:
    """The absolute path without `~`, `.`, `..` or doubled slashes. Links are not followed."""
    if path == "~" or path.startswith("~/"):
        path = HOME + path[1:]
    return posixpath.normpath("/" + posixpath.join(cwd, path).lstrip("/"))


def _anchor(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Path patterns in the form that `normalise` gives paths."""
    anchored = []
    for pattern in patterns:
        if pattern.endswith("/"):
            pattern += "*"
        if not pattern.startswith("*"):
            pattern = normalise(pattern, WORKSPACE)
        # As in .gitignore, each /**/ may stand for no folder at all.
        first, *rest = pattern.split("/**/")
        for ends in itertools.product(*((f"/**/{part}", f"/{part}") for part in rest)):
            anchored.append(first + "".join(ends))
    return tuple(anchored)
