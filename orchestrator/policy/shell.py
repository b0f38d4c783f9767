"""Finds the commands in a line of shell, in time linear in its length. Pure.

`possible` errs towards more commands, for rules that restrict. `certain` gives up at anything but
a plain chain, for rules that allow. Neither follows what a program goes on to run.
`shlex` will not do: it sees neither a substitution in quotes nor a here-document.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from orchestrator.guard.policy.arguments import HOME_VARIABLE

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\."""
# The next piece outside double quotes, and inside them.
_CODE = re.compile(
    r"""(?P<comment>(?<![^\s;&|(])#[^\n]*+)"""
    r"""|<<-?[ \t]*+(?P<document>'[^'\n]++'|"[^"\n]++"|\\?[A-Za-z_][\w.-]*+)"""
    r"""|(?:'[^']*+'|\$'(?:[^'\\]|\\.)*+'|\\.#?|[<>]&|&>|<<<|[^;&|()`\n"'$<#])++|\$\(|.""",
    re.DOTALL,
)
_STRING = re.compile(r"""(?:\\.|[^"`$])++|\$\(|.""", re.DOTALL)
_SUBSTITUTION = re.compile(r"\\.|\$\(([^()]*+)|`([^`]*+)`")
_SHELL = re.compile(r"(?<![\w.-])(?:ba|da|z)?sh(?![\w./-])")
_LEADER = re.compile(
    rf"(?:\w++=(?:{_QUOTED}|\S)*+\s++)++"
    r"|(?:if|then|elif|else|while|until|do|[!{]|\$\(\)|``|[\d&]?[<>]++&?\s*+\S++)\s++"
    r"|(?:/usr)?(?:/local)?/s?bin/"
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
ASSIGNMENT = re.compile(r"\w++[=+\[]")

_HARMLESS = r" (?:2>&1|[12&]?> ?/dev/null)(?![^ \t\n;&|])"
# "$(cat <<'EOF' ... EOF)" is how Claude Code writes a commit's message. Nothing in it runs.
_MESSAGE = r""""\$\(cat <<'EOF'\n(?:(?!EOF)[^\n]*+(?<!\\)\n)*+EOF\n *+\)\""""
_PLAIN = re.compile(
    rf"""((?:{_HARMLESS}|{_MESSAGE}|'[^']*+'|"(?:[^"\\`$]|\\.|\$\w)*+"|\\.|\$\w"""
    r"""|[^;&|()<>`$#'"\\\n])++)(?:&&|\|\||[;|\n]|\Z)[ \t\n]*+""",
    re.DOTALL,
)


def possible(text: str, step: Callable[[], None]) -> list[str]:
    """Each command, with and without what leads up to its program. `step` may raise to stop."""
    found: dict[str, None] = {}
    for whole in dict.fromkeys(_split(text, step)):
        command = whole.replace("\\\n", "").strip()
        for _ in range(_MAX_LEADERS):
            step()
            found[command] = None
            if not (leader := _LEADER.match(command)):
                break
            command = command[leader.end() :]
    return list(filter(None, found))


def spellings(command: str) -> tuple[str, ...]:
    """The command as it is, without its quotes and extra spaces, and without redirections too."""
    words = " ".join(_unquoted(command).split())
    return command, words, _REDIRECTION.sub("", words)


def files(commands: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The files that redirections and everyday programs name, each with whether it is written."""
    for command in commands:
        program, *words = _TOKEN.findall(command) or [""]
        found, operands = [], []
        for before, word in pairwise([program, *words]):
            if before in ("<", ">", ">>"):
                found.append((word, before != "<"))
            elif not word.startswith(("-", "<", ">")) and not before.startswith("<<"):
                operands.append(word)
        if program in _FIRST_FILE:
            writes = program == "tee" or (program == "sed" and "-i" in words)
            found += [(word, writes) for word in operands[_FIRST_FILE[program] :]]
        for word, writes in dict.fromkeys(found):
            if not _NO_FILE.match(path := _unquoted(word)):
                yield HOME_VARIABLE.sub("~", path), writes


def certain(text: str) -> list[str]:
    """The commands of a chain. Empty if it substitutes, redirects, groups or is cut short."""
    text, commands, position = text.strip(" \t\n"), [], 0
    while position < len(text):
        if not (found := _PLAIN.match(text, position)):
            return []
        commands.append(found[1].replace("\\\n", "").strip(" \t"))
        position = found.end()
    return commands


def _split(text: str, step: Callable[[], None]) -> Iterator[str]:
    """The commands as bash reads them. In a command, a substitution is left empty."""
    command: list[str] = []
    opened: list[tuple[str, list[str]]] = []  # what will close it, and the command that goes on
    documents: list[str] = []
    position, line, lost = 0, 0, False
    while position < len(text) and not lost:
        step()
        closer = opened[-1][0] if opened else None
        found = (_STRING if closer == '"' else _CODE).match(text, position)
        assert found is not None
        piece, position = found[0], found.end()
        if piece == closer:
            if closer != '"':
                yield "".join(command)
            command = opened.pop()[1]
            command += [piece] if command else []
        elif piece == '"':
            command.append(piece)
            opened.append((piece, command))
        elif piece in ("$(", "`"):
            command.append(piece)
            opened.append(("`" if piece == "`" else ")", command))
            command = []
        elif closer == '"' or piece not in (";", "&", "|", "(", ")", "\n"):
            lost = piece == "'" and closer != '"'
            command += [] if found.lastgroup == "comment" else [piece]
            documents += [found["document"]] if found.lastgroup == "document" else []
        else:
            yield "".join(command)
            command = []
            opened += [(")", [])] if piece == "(" else []
            if piece == "\n":
                # What a shell is given is read on as commands. Any other document is only text.
                for name in () if documents and _SHELL.search(text, line, position) else documents:
                    body, end, position = _document(text, position, _unquoted(name))
                    lost = lost or not end
                    if name == _unquoted(name):  # with a bare name, its substitutions run
                        for inner in filter(None, map("".join, _SUBSTITUTION.findall(body))):
                            yield from _split(inner, step)
                documents, line = [], position
    yield "".join(command)
    if lost or opened:  # a quote or a document with no end: trust none of them
        yield from re.split(r"[;&|()`\n]", text)


def _document(text: str, start: int, name: str) -> tuple[str, bool, int]:
    """A here-document's text, whether it has its last line, and where the commands go on."""
    position = start
    while (end := text.find("\n", position)) >= 0 and text[position:end].strip() != name:
        position = end + 1
    end = end if end >= 0 else len(text)
    return text[start:position], text[position:end].strip() == name, end + 1


def _unquoted(text: str) -> str:
    return text.replace("'", "").replace('"', "").replace("\\", "")
