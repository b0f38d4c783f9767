"""Names that differ here but are one file on macOS or Windows, where changes may end up."""

import re
import unicodedata

STAGING_PREFIX = ".orchestrator-apply-"
"""Of the folder where an apply sets the user's files aside. It never goes in, and is held."""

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
