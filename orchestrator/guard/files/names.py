"""Names that differ here but are one file on macOS or Windows, where changes may end up."""

import os
import re
import unicodedata
from collections.abc import Iterable

from orchestrator.guard.files.tree import join

# HFS+ leaves these out when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
# NTFS drops a stream's name, and then dots and spaces, from the end of a name.
_NTFS_TAIL = re.compile(r":[^/]*")
_SHORT_GIT = re.compile(r"(?<![^/])git~1(?![^/])")


def fold(path: str) -> str:
    """Equal for paths that a case-insensitive, normalising file system takes for the same."""
    if path.isascii():
        return path.lower()
    if _INVISIBLE.search(path):
        path = "/".join(map(_visible, path.split("/")))
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())


def _visible(name: str) -> str:
    """A real name must not turn into "", "." or "..", which would change where a path leads."""
    visible = _INVISIBLE.sub("", name)
    return name if visible in ("", ".", "..") else visible


def plain(path: str) -> str:
    """The name that a path could stand for on any system, for comparing with known names."""
    names = _NTFS_TAIL.sub("", fold(path).replace("\\", "/")).split("/")
    return _SHORT_GIT.sub(".git", "/".join(name.rstrip(". ") for name in names))


def is_git(name: str) -> bool:
    """Whether git would take this name for its own folder, and so refuse to track it."""
    return (not name.isascii() or "git" in name.lower()) and ".git" in plain(name).split("/")


class Speller:
    """Gives the name that git stores for a path, by core.ignoreCase and core.precomposeUnicode."""

    def __init__(self, tracked: Iterable[str], *, ignore_case: bool, precompose: bool) -> None:
        self._ignore_case, self._precompose = ignore_case, precompose
        self._first: dict[bytes, str] = {}
        self._tracked = dict.fromkeys(tracked if ignore_case else ())
        for path in self._tracked:
            self._as_first_seen(path)

    def __call__(self, path: str) -> str:
        if self._precompose:
            path = unicodedata.normalize("NFC", path)
        return (
            self._as_first_seen(path) if self._ignore_case and path not in self._tracked else path
        )

    def _as_first_seen(self, path: str) -> str:
        spelt = ""
        for name in path.split("/"):
            spelt = join(spelt, name)
            spelt = self._first.setdefault(os.fsencode(spelt).lower(), spelt)  # ASCII, as in git
        return spelt
