"""Matches paths against gitignore patterns, in time linear in the path whatever the pattern.

pathspec translates each pattern and RE2 runs them, on bytes as git does. A pattern matches one
entry and not what lies below it: whoever walks the tree carries a folder's fate down.
"""

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

import re2
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from orchestrator.config.spelling import path_readings
from orchestrator.errors import LimitError
from orchestrator.guard.files.tree import encode

_AND_ALL_BELOW = "(?:(?P<ps_d>/)|$)"  # how pathspec ends an expression


class Patterns:
    def __init__(self, text: bytes) -> None:
        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1  # type: ignore[attr-defined]
        options.dot_nl, options.log_errors = True, False
        options.max_mem = 2**20 + 192 * len(text)  # one short pattern can be made to fill it all
        self._set = re2.Set.SearchSet(options)
        self._rules: list[tuple[bool, bool]] = []  # what a match means; is it for folders only
        lines = text.removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n")
        for line in reversed(dict.fromkeys(reversed(lines))):  # of equal lines, the last counts
            with suppress(ValueError, re2.error):  # git too passes over a malformed pattern
                self._add(line.removesuffix("\r"))
        self._may_name_files = not all(folders_only for _, folders_only in self._rules)
        try:
            self._set.Compile()
        except re2.error:
            raise LimitError("An ignore file has too many patterns. Shorten it.") from None

    def _add(self, line: str) -> None:
        if not line.endswith("\\ "):
            line = line.rstrip(" ")
        folders_only = line.endswith("/")
        line = line.removesuffix("/")
        if line.endswith("/**"):
            line += "/*"
        elif line[-1:].isspace() and line[-1] != " ":  # the last byte of "à" looks like a space
            line = f"{line[:-1]}[{line[-1]}]"
        expression, meaning = GitIgnoreSpecPattern.pattern_to_regex(line)
        if expression is not None and meaning is not None:
            self._set.Add(expression.replace(_AND_ALL_BELOW, "$").encode("latin-1"))
            self._rules.append((meaning, folders_only))

    def match(self, path: bytes, is_folder: bool) -> bool | None:
        """True or, for a `!` pattern, False, by the last pattern that matches; None if none."""
        may_match = self._rules if is_folder else self._may_name_files
        if may_match and (found := cast("list[int] | None", self._set.Match(path))):
            for index in sorted(found, reverse=True):
                meaning, folders_only = self._rules[index]
                if is_folder or not folders_only:
                    return meaning
        return None


_SHORT, _KEPT_SHORT, _KEPT_LONG = 2**13, 64, 4
_short, _long = (functools.lru_cache(count)(Patterns) for count in (_KEPT_SHORT, _KEPT_LONG))


def compiled(text: bytes) -> Patterns:
    """Ask anew for each path: the caches bound memory only if nothing else keeps the result."""
    return _short(text) if len(text) <= _SHORT else _long(text)


def stay_compiled(texts: set[bytes]) -> bool:
    """Whether the caches hold all of these at once. If not, each path would compile them anew."""
    long = sum(len(text) > _SHORT for text in texts)
    return long <= _KEPT_LONG and len(texts) - long <= _KEPT_SHORT


def readings(glob: str) -> list[str]:
    """What a glob from the configuration plainly stands for."""
    return [each.removeprefix("./") for each in path_readings(glob)]


class Globs:
    """Patterns from the configuration, which all start at the top of the workspace."""

    def __init__(self, globs: Iterable[str]) -> None:
        meant = dict.fromkeys(each for glob in globs for each in (glob, *readings(glob)))
        whole = [b"/" + encode(glob).lstrip(b"/") for glob in meant]
        parts = [glob.rstrip(b"/").split(b"/") for glob in whole]
        leading = [
            b"/".join(names[:end])
            for names in parts
            for end in range(2, len(names) + (names[-1] == b"**"))
        ]
        self._whole = compiled(b"\n".join(whole)) if whole else None
        self._leading = compiled(b"\n".join(leading)) if leading else None

    def match(self, path: str, is_folder: bool) -> bool:
        return bool(self._whole and self._whole.match(encode(path), is_folder))

    def reach_into(self, folder: str) -> bool:
        """Whether something below this folder could match."""
        leading, path = self._leading, encode(folder)
        return bool(leading and (leading.match(path, True) or leading.match(path + b"/x", True)))
