"""Matches a request's path against a rule's patterns.

The proxy cannot know how a server will read a path. So one that servers are known to read in
different ways matches nothing, and the rest are sent on exactly as they came.
"""

import re
import unicodedata
from fnmatch import fnmatchcase
from urllib.parse import unquote

MAX_PATH = 8 * 1024  # what Apache and nginx take by default

_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2}|u)")
_ENCODED_SLASH = re.compile(r"%(?=2[Ff])")
# To some servers a backslash is a slash, and the others end the path or a segment's name.
_DELIMITER = re.compile(r"[\x00-\x1f\x7f\\;?#]")


def ambiguity(path: str) -> str | None:
    """What gives this path, without its query, more than one reading. None if nothing does."""
    if len(path) > MAX_PATH:
        return f"more than {MAX_PATH} characters"
    if _STRAY_PERCENT.search(path):
        return "a broken percent-encoding"
    try:
        decoded = unquote(path, errors="strict")
    except UnicodeDecodeError:
        return "bytes that are not UTF-8"
    folded = unicodedata.normalize("NFKC", decoded)  # a full-width dot becomes a dot
    if _ESCAPE.search(folded):
        return "a double percent-encoding"
    if _DELIMITER.search(folded) or folded.count("/") != decoded.count("/"):
        return "a backslash, semicolon, control character or disguised delimiter"
    if "//" in folded:
        return "an empty segment"
    if any(segment and not segment.strip(". ") for segment in folded.split("/")):
        return "a dot segment"
    return None


def matches(pattern: str, resource: str) -> bool:
    """Whether the pattern allows this path and query, as they were sent."""
    path, _, query = resource.partition("?")
    glob, names_query, wanted = pattern.partition("?")
    if (names_query and query != wanted) or ambiguity(path):
        return False
    # npm and GitLab put %2F inside a segment, and other servers split on it: both must fit.
    readings = (unquote(path), unquote(_ENCODED_SLASH.sub("%25", path)))
    return all(fnmatchcase(reading, glob.replace("[", "[[]")) for reading in readings)
