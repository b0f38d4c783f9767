"""Reads `Bash(git push *)`, `Read(.env)` and their kin as Claude Code does. Pure.

These rules steer an honest agent, and no promise rests on them: an attacker in the container runs
a built-in tool without asking. No call of a host tool comes here.
"""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import cast

import re2
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from orchestrator.config.policy import Rule
from orchestrator.config.tools import PATH_ARGUMENTS, SUBJECTS, ToolPattern
from orchestrator.guard.policy import arguments
from orchestrator.guard.policy.arguments import COST_OF_A_TRY, Argument, Globs, Test, only_stars
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.rules import Conditions, ToolRules
from orchestrator.guard.verdict import Decision
from orchestrator.layout import HOME, WORKSPACE
from orchestrator.policy import shell

_COST_OF_A_PATH = 512  # in characters scanned
_COST_OF_A_STEP = 128  # in splitting a line of shell
_COST_OF_A_CHARACTER = 16  # of its commands. A here-document's text costs nothing

# A URL that every parser reads alike.
_URL = re.compile(r"https?://([a-z0-9_.-]{1,254})(?::\d*)?(?:[/?#]|\Z)", re.IGNORECASE | re.ASCII)
# The other tools that `Tool(...)` speaks for.
_ALSO = {
    ("Edit", "allow"): ("Write", "NotebookEdit"),
    ("Edit", "ask"): ("Write", "NotebookEdit", "Bash"),
    ("Edit", "deny"): ("Write", "NotebookEdit", "Bash"),
    ("Read", "allow"): ("Grep", "Glob"),
    ("Read", "ask"): ("Grep", "Glob", "Bash"),
    ("Read", "deny"): ("Grep", "Glob", "Bash", "Edit", "Write"),
    ("Bash", "ask"): ("Monitor",),
    ("Bash", "deny"): ("Monitor",),
}


class BuiltInRules(ToolRules):
    def covers(self, entry: ToolPattern, decision: Decision) -> bool:
        others = _ALSO.get((entry.tool, decision), ()) if entry.is_about_subject else ()
        return self.tool in others or super().covers(entry, decision)

    def in_parentheses(self, rule: Rule, entry: ToolPattern, widely: bool) -> Conditions:
        subject = SUBJECTS.get(self.tool, "")
        if not entry.is_about_subject:
            return super().in_parentheses(rule, entry, widely)
        if subject != "command":
            found = [(subject, _for_subject(entry, widely))]
            confined = self.tool == "Glob" and not widely
            return [("pattern", _stays_inside), *found] if confined else found
        # `read` makes this argument a ShellLine.
        return [(subject, cast(Test, self._for_shell(rule, entry, widely)))]

    def read(self, call: ToolCall, cwd: str) -> dict[str, Argument]:
        found = super().read(call, cwd)
        if SUBJECTS.get(self.tool) == "command" and (line := found.get("command")):
            found["command"] = ShellLine(line.text, line.readings, line.lines, cwd=cwd)
        if self.tool == "Agent":
            found.setdefault("subagent_type", Argument.read("", "general-purpose", cwd))
        return found

    def _for_shell(
        self, rule: Rule, entry: ToolPattern, widely: bool
    ) -> "Callable[[ShellLine], bool]":
        if entry.argument != "command":
            path_test = _for_subject(entry, widely)
            return lambda line: line.may_open(path_test, writing=entry.tool == "Edit")
        own = _command_globs(entry.pattern, rule.restricts)
        if rule.restricts:
            return lambda line: line.may_run(own)
        allowed = own + self._allowed_commands if rule.match else self._allowed_commands
        exact = "*" not in entry.pattern
        return lambda line: (exact and line.text == entry.pattern) or line.runs_only(own, allowed)

    @functools.cached_property
    def _allowed_commands(self) -> Globs:
        return tuple(
            glob
            for _, rule, entry in self.chosen
            if entry.argument == "command" and entry.is_about_subject
            if not (rule.restricts or rule.match)
            for glob in _command_globs(entry.pattern, False)
        )


@dataclass
class ShellLine(Argument):
    cwd: str = WORKSPACE

    @functools.cached_property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(each for one in self._possible for each in shell.spellings(one)))

    def may_run(self, globs: Globs) -> bool:
        """Whether it matches, or a command in it does. A mere line of its text is none."""
        return self.text is None or any(
            self.match(command, pattern)
            for pattern, clue in globs
            if clue in self.all_text
            for command in (self.readings[1], *self.parts)
        )

    def runs_only(self, own: Globs, allowed: Globs) -> bool:
        """Whether this rule allows a command of the chain, and some rule allows each."""
        return any(self._fits(command, own) for command in self._certain) and all(
            self._fits(command, allowed) for command in self._certain
        )

    def may_open(self, path_test: Test, writing: bool) -> bool:
        """Whether it plainly names such a path: to write to it, or else at all."""
        for path, written in self._files:
            self.charge(len(path.readings[0]) + _COST_OF_A_PATH)
            if (written or not writing) and path_test(path):
                return True
        return False

    def _fits(self, command: str, globs: Globs) -> bool:
        """In `ls=1 rm a` the program is rm, so `ls*` does not stand for it."""
        self.charge(len(globs) * COST_OF_A_TRY)
        return any(
            clue in command
            and self.match(command, pattern)
            and (shell.ASSIGNMENT.match(pattern) or not shell.ASSIGNMENT.match(command))
            for pattern, clue in globs
        )

    @functools.cached_property
    def _certain(self) -> list[str]:
        return list(dict.fromkeys(shell.certain(self.text or "")))

    @functools.cached_property
    def _possible(self) -> list[str]:
        if self.text is None:
            return []
        found = shell.possible(self.text, functools.partial(self.charge, _COST_OF_A_STEP))
        self.charge(sum(map(len, found)) * _COST_OF_A_CHARACTER)
        return found

    @functools.cached_property
    def _files(self) -> list[tuple[Argument, bool]]:
        named = dict.fromkeys(shell.files(self._possible))
        self.charge(len(named) * (len(self.cwd) + _COST_OF_A_PATH))
        return [(arguments.read_path(path, self.cwd), written) for path, written in named]


@functools.lru_cache(maxsize=2**15)
def _command_globs(pattern: str, widely: bool) -> Globs:
    """`git push:*` is `git push *`, which also stands for `git push`."""
    spaced = re.sub(r"\s*:\*$", " *", pattern)
    found = [spaced]
    if spaced.endswith(" *") and (widely or spaced.count("*") == 1):
        found.append(spaced[:-2])
    if widely:
        found += [pattern, *(" ".join(each.split()) for each in found)]
    return arguments.prepare("command", tuple(dict.fromkeys(map(only_stars, found))))


@functools.lru_cache(maxsize=2**15)
def _for_subject(entry: ToolPattern, widely: bool) -> Test:
    """A path, a domain, or the name of a skill or of a subagent."""
    _, kind, pattern = entry
    if kind in PATH_ARGUMENTS:
        return _for_path(pattern, widely)
    if kind == "url":
        return functools.partial(_is_at, pattern, widely)
    name = re.sub(r"^/|[ :]\*$", "", pattern)
    names = (only_stars(name), only_stars(pattern.removeprefix("/")))
    if not widely:
        return arguments.for_globs(kind, names, False, False)
    return lambda given: any(
        fnmatchcase((given.text or "").lower().strip("/ "), each.lower()) for each in names
    )


def _stays_inside(glob: Argument) -> bool:
    """Whether Glob's pattern keeps to the folder that is searched."""
    return glob.text is not None and not re.search(r"(?:^|[{,])\s*+[/~]|\.\.", glob.text)


def _is_at(domain: str, widely: bool, url: Argument) -> bool:
    """A leading `*` is any number of labels, and any other stays within one."""
    if not (found := _URL.match(url.text or "")):
        return widely
    labels, wanted = found[1].lower().removesuffix(".").split("."), domain.split(".")
    if wanted[0] == "*":
        labels = labels[-len(wanted) :]
    return len(labels) == len(wanted) and all(map(fnmatchcase, labels, wanted))


def _for_path(pattern: str, widely: bool) -> Test:
    written = [pattern]
    if widely:
        prefix = re.sub(r":\*$", "*", pattern)  # by analogy with Bash(ls:*)
        written += [prefix, *arguments.also_meant("path", prefix)]
    lines = {line for each in written for line in _from_the_root(each, widely)}
    lines |= {line[:-3] for line in lines if re.search(r"/[^/*?\[]+/\*\*$", line)}  # the folder too
    searches = list(map(_search_for, lines))
    return lambda path: any(_finds(search, path, widely) for search in searches)


def _finds(search: Callable[[bytes], object], path: Argument, widely: bool) -> bool:
    if path.text is None:
        return widely
    texts = {each.readings[0 if widely else 1] for each in (path, path.untrimmed or path)}
    path.charge(len(path.text) + COST_OF_A_TRY)
    return (any if widely else all)(search(text[1:].encode(errors="replace")) for text in texts)


def _from_the_root(pattern: str, widely: bool) -> list[str]:
    """The pattern as lines of a .gitignore in the root folder."""
    if pattern.startswith(("//", "~/", f"{WORKSPACE}/", f"{HOME}/")) or pattern in ("~", WORKSPACE):
        paths = [pattern]
    elif pattern.startswith("/"):  # from the project's top, though many mean the machine's
        paths = [WORKSPACE + pattern, pattern][: 1 + widely]
    else:
        name = pattern.removeprefix("./").removesuffix("/**") if widely else pattern
        anywhere = "/" not in name.rstrip("/") and name not in (".", "..")
        paths = [f"**/{pattern}" if anywhere else pattern]
    return [arguments.normalise(path, WORKSPACE) + "/" * pattern.endswith("/") for path in paths]


def _search_for(line: str) -> Callable[[bytes], object]:
    """What the line names, and all below it. A line that is no pattern names that very path."""
    options = re2.Options()
    options.dot_nl, options.log_errors = True, False
    with suppress(ValueError, re2.error):
        if expression := GitIgnoreSpecPattern.pattern_to_regex("**" if line == "//" else line)[0]:
            return re2.compile(expression.encode(), options).search
    return re2.compile(f"^{re2.escape(line[1:])}(?:/|$)".encode(), options).search
