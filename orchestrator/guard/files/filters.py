"""Decides which of git's clean filters may run on the host, on content that the sandbox wrote.

One that the user set up may. One that the repository's own settings define waits for their word.
"""

import re
from collections.abc import Mapping

from orchestrator.guard.verdict import ALLOW, Verdict
from orchestrator.text import one_line

BY_HAND = "Apply the run without --branch, and commit it yourself."
TRUST = "If you trust the repository's own git settings, add --trust-filters."

_LFS_PROGRAMS_AND_PLACES = ("lfs.extension.", "lfs.storage")
_PLAIN_PATH = re.compile(r"[\w./+,@=-]+")


def may_run(
    filtered: Mapping[str, str], settings: Mapping[str, str], untrusted: Mapping[str, str]
) -> Verdict:
    """On each path's filter. `untrusted` are the settings that the user has not vouched for."""
    for path, name in filtered.items():
        needs = f"{one_line(path)} needs the git filter {name!r}, which"
        kind, command = command_of(name, settings)
        keys = [key for key in settings if key.startswith(f"filter.{name}.")]
        if not command and keys != [f"filter.{name}.smudge"]:
            why = f"{needs} is not set up here, so it would be stored unfiltered"
            return Verdict("deny", why, "missing", BY_HAND)
        if kind == "clean" and "%f" in command and _could_act(path, command):
            why = f"{needs} could take that name for an option or a command"
            return Verdict("deny", why, "name", "Have the file renamed.")
        if _defining({name}, untrusted):
            # The flag covers them all, so none may be left out or cut short.
            own = _defining(set(filtered.values()), untrusted)
            shown = [key for key in own if not key.endswith(".smudge")] or own
            listed = one_line(", ".join(f"{key} ({untrusted[key]})" for key in shown))
            why = f"{needs} this repository's own settings define: {listed}"
            return Verdict("ask", why, "untrusted", TRUST)
    return ALLOW


def command_of(name: str, settings: Mapping[str, str]) -> tuple[str, str]:
    """Which of a filter's settings git would run, and its value."""
    kind = "process" if f"filter.{name}.process" in settings else "clean"
    return kind, settings.get(f"filter.{name}.{kind}", "")


def _could_act(path: str, command: str) -> bool:
    """Git quotes the name that it puts for %f, and quotes in the command can undo that."""
    word = path if "'" in command else path.replace(" ", "")  # after a ', a space splits it
    open_to_shell = re.search("[\"'`]", command) and not _PLAIN_PATH.fullmatch(word)
    return path.startswith("-") or bool(open_to_shell)


def _defining(names: set[str], settings: Mapping[str, str]) -> list[str]:
    lfs = _LFS_PROGRAMS_AND_PLACES if "lfs" in names else ()
    starts = (*(f"filter.{name}." for name in names), *lfs)
    return [key for key in settings if key.startswith(starts)]
