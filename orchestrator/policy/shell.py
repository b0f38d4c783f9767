"""Finds the commands in a line of shell, in time linear in its length. Pure.

`possible` errs towards more commands, for rules that restrict. `certain` gives up at anything but
a plain chain, for rules that allow. Neither follows what a program goes on to run.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\."""
_COMMAND = re.compile(rf"(?:{_QUOTED}|[<>]&|&>|[^;&|()`\n])++", re.DOTALL)
_SUBSTITUTION = re.compile(r"""'[^']*+'|"((?:[^"\\]|\\.)*+)"|\\.""", re.DOTALL)
_INNER = re.compile(r"\$\(([^()]*+)|`([^`]*+)`")
_WORD = rf"(?:{_QUOTED}|\S)"
_LEADER = re.compile(
    rf"(?:\w++={_WORD}*+\s++)++|(?:if|then|elif|else|while|until|do|[!{{])\s++|(?:/usr)?(?:/local)?/s?bin/"
    r"|(?:sudo|env|exec|command(?!\s+-[vV])|builtin|time|timeout|nice|nohup|stdbuf|xargs)\s++"
    r"(?:-[usI]\s++\S++\s++|[-\d]\S*+\s++)*+",
    re.DOTALL,
)
_MAX_LEADERS = 8
_REDIRECTION = re.compile(r" [\d&]?[<>]{1,3}&? ?\S++")
_TOKEN = re.compile(rf"[<>]++|(?:{_QUOTED}|[^\s<>])++", re.DOTALL)
# The operands of a program before this one are no files.
_FIRST_FILE = {"cat": 0, "head": 0, "tail": 0, "tee": 0, "awk": 1, "grep": 1, "rg": 1, "sed": 1}
_NO_FILE = re.compile(r"&|/dev/(?:null|stdout|stderr)$")
HOME_VARIABLE = re.compile(r"^\$(?:HOME\b|\{HOME\})")
_TEXT_FOLLOWS = re.compile(r"""<<-?\s*+(['"])(\w++)\1""")
_SHELL = re.compile(r"\b(?:ba|da|z)?sh(?:\s|$)(?<!\.sh\s)(?<!\.sh)")

_HARMLESS = r" (?:2>&1|[12&]?> ?/dev/null)(?![^ \t\n;&|])"
_PLAIN = re.compile(
    rf"""((?:{_HARMLESS}|'[^']*+'|"(?:[^"\\`$]|\\.|\$\w)*+"|\\.|\$\w|[^;&|()<>`$#'"\\\n])++)"""
    r"(?:&&|\|\||[;|\n]|\Z)"
)


def possible(text: str) -> list[str]:
    """Each command, with and without what leads up to its program, its quotes and redirections."""
    found: dict[str, None] = {}
    for command in _commands(text):
        words = " ".join(_unquoted(command).split())
        found.update(dict.fromkeys([command, words, _REDIRECTION.sub("", words)]))
    return list(found)


def files(text: str) -> set[tuple[str, bool]]:
    """The files that redirections and everyday programs name, each with whether it is written."""
    found = set()
    for command in _commands(text):
        program, *words = _TOKEN.findall(command) or [""]
        operands = []
        for before, word in pairwise([program, *words]):
            if before in ("<", ">", ">>"):
                found.add((_unquoted(word), before != "<"))
            elif not word.startswith(("-", "<", ">")):
                operands.append(_unquoted(word))
        if program in _FIRST_FILE:
            writes = program == "tee" or (program == "sed" and "-i" in words)
            found.update((path, writes) for path in operands[_FIRST_FILE[program] :])
    return {
        (HOME_VARIABLE.sub("~", path), writes) for path, writes in found if not _NO_FILE.match(path)
    }


def certain(text: str) -> list[str]:
    """The commands of a chain. Empty if it substitutes, redirects, groups or is cut short."""
    text, commands, position = text.strip(" \t\n"), [], 0
    while position < len(text):
        if not (found := _PLAIN.match(text, position)):
            return []
        commands.append(found[1].strip(" \t"))
        position = found.end()
    return commands


def _commands(text: str) -> Iterator[str]:
    lines = list(_without_documents(text.replace("\\\n", " ")))
    # Line by line too, where an apostrophe in a comment cannot pair with a later one.
    scripts = dict.fromkeys(["\n".join(lines), *lines])
    for script in [each for each in scripts if "$(" in each or "`" in each]:
        for quoted in _SUBSTITUTION.findall(script):
            scripts.update(dict.fromkeys(map("".join, _INNER.findall(quoted))))
    for found in dict.fromkeys(each for script in scripts for each in _COMMAND.findall(script)):
        command = found.strip()
        for _ in range(_MAX_LEADERS):
            yield command
            if not (leader := _LEADER.match(command)):
                break
            command = command[leader.end() :]


def _unquoted(text: str) -> str:
    return text.replace("'", "").replace('"', "").replace("\\", "")


def _without_documents(text: str) -> Iterator[str]:
    """The lines, but for those of a <<'DOCUMENT' that no shell is given: they are only text."""
    end = None
    held: list[str] = []
    for line in text.split("\n"):
        if end is None:
            yield line
            if (start := _TEXT_FOLLOWS.search(line)) and not _SHELL.search(line):
                end = start[2]
        elif line.strip() == end:
            end, held = None, []
        else:
            held.append(line)
    yield from held
