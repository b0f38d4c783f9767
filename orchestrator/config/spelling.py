"""Text as people type and paste it: what it plainly stands for, and what it comes close to.

A setting that cannot match is refused. One that only may not match is kept, with a warning.
"""

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

from orchestrator.text import one_line

_TYPESET = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
    | {"\u2014": "--"}
)
_QUOTED = re.compile(r"""(["'`])([^"'`]+)\1""")
_ITEM = re.compile(r"(?:\\[\[{\\]|\{[^{}]*\}|\[[^\[\]]*\]|[^,])+")
_CHOICE = re.compile(r"(?<!\$)\{([^{}]*,[^{}]*)\}")
_MAX_CHOICES = 64
_ROUTE = re.compile(r"(?<![^/])\[(?=[\w.]+\](?:[/.]|$))")  # app/[id]/page.tsx
# In double quotes, TOML and Python take the backslash of "secrets\tokens" for an escape.
_UNESCAPED = str.maketrans({"\b": "/b", "\t": "/t", "\n": "/n", "\f": "/f", "\r": "/r", "\a": "/a"})
_REGEX = re.compile(r"^\^|[\w*)]\$$|\\[sdw][+*]|\\\.|\x08|\.\+|\([\w -]+\|[\w |-]+\)|^\.\*.*\.\*$")
SLASHED = re.compile(r"/(.*[\\\[{+*].*)/([gimsu]*)")  # as JavaScript writes an expression

_listeners: list[Callable[[str], object]] = []


def tidy(text: str) -> str:
    """Without invisible characters, padding or quotes around it, and with plain punctuation."""
    if not text.isascii():
        kinds = zip(text, map(unicodedata.category, text), strict=True)
        text = "".join(" " if kind == "Zs" else c for c, kind in kinds if kind != "Cf")
    text = text.translate(_TYPESET).strip()
    return found[2].strip() if (found := _QUOTED.fullmatch(text)) else text


def fold(name: str) -> str:
    """Equal for `file_path`, `filePath` and `File-Path`."""
    return re.sub(r"[\s_-]", "", tidy(name)).casefold()


def items(text: str) -> list[str]:
    """The parts between commas. A comma in {braces} or [brackets] belongs to a pattern."""
    return [item.strip() for item in _ITEM.findall(text) if item.strip()]


def choices(pattern: str) -> list[str]:
    """`*.{pem,key}` as `*.pem` and `*.key`."""
    found = _CHOICE.search(pattern)
    if not found:
        return [pattern]
    head, tails = pattern[: found.start()], choices(pattern[found.end() :])
    return [head + one + tail for one in found[1].split(",") for tail in tails][:_MAX_CHOICES]


def paths_in(pattern: str) -> list[str]:
    """The globs in `*.pem, *.key`. A guess, since a name may hold a comma or a bar."""
    parts = items(re.sub(r"(?<!\\)\|", ",", pattern.strip("\r\n").translate(_UNESCAPED)))
    return parts if parts and all(part.strip("*/") for part in parts) else [pattern]  # "*,v"


def path_readings(pattern: str) -> list[str]:
    """The globs meant by one with padding, Windows' slashes or braces."""
    plain = tidy(pattern.strip("\r\n").translate(_UNESCAPED))
    slashed = re.sub(r"\\(?![?\[\] !#])\\?", "/", plain)
    found = [choice for choice in choices(slashed) if choice.strip("/.")]
    return list(dict.fromkeys([*found, *(_ROUTE.sub("[[]", each) for each in found)]))


def glob_for_regex(pattern: str) -> str | None:
    """The nearest glob, if the pattern has the marks of a regular expression."""
    if not _REGEX.search(pattern):
        return None
    glob = ("" if pattern.startswith("^") else "*") + pattern.removeprefix("^")
    glob = glob.removesuffix("$") if glob.endswith("$") else glob + "*"
    glob = re.sub(r"\\b|\x08", "", re.sub(r"\\s[+*]?", " ", glob))
    glob = re.sub(r"\(([^()]*\|[^()]*)\)", lambda found: f"{{{found[1]}}}".replace("|", ","), glob)
    return re.sub(r"\*+", "*", re.sub(r"(?:\\[dwS]|(?<!\\)\.)[+*]", "*", glob)).replace("\\", "")


def regex_meant(pattern: str) -> str:
    """Without what pasting, double quotes or JavaScript's `/…/i` have done to it."""
    meant = pattern.removesuffix("\n") if pattern.isascii() else tidy(pattern)
    meant = meant.replace("\b", r"\b")  # in double quotes, \b is a backspace
    if (slashed := SLASHED.fullmatch(meant)) and slashed[2]:
        return "".join(f"(?{flag})" for flag in slashed[2] if flag in "ims") + slashed[1]
    return meant


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_fold = {fold(name): name for name in known}
    near = difflib.get_close_matches(fold(word), by_fold, n=1, cutoff=cutoff)
    return by_fold[near[0]] if near else None


def is_slip(one: str, other: str) -> bool:
    """Whether they differ only by a letter more or less, or by two letters that changed places."""
    shorter, longer = sorted((one, other), key=len)
    return one != other and any(
        letter.isalpha()
        and shorter
        in (longer[:n] + (rest := longer[n + 1 :]), longer[:n] + rest[:1] + letter + rest[1:])
        for n, letter in enumerate(longer)
    )


@functools.lru_cache(maxsize=1024)
def warn(message: str) -> None:
    """Say it once, however many runs share the settings."""
    for listener in _listeners:
        listener(one_line(message))


def on_warning(listener: Callable[[str], object]) -> None:
    """The package hands in its log here, which the models that warn must not import."""
    _listeners.append(listener)
