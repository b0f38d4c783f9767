"""Turns what a rule says about an argument into a test of it. Pure.

A pattern that restricts also stands for whatever else its writer may have meant. One that allows
stands for one thing.
"""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase

import re2
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from orchestrator.config.spelling import choices, glob_for_regex, path_readings, paths_in, tidy
from orchestrator.config.tools import Entry
from orchestrator.guard.policy.arguments import PATH_ARGUMENTS, Argument, Globs, normalise, prepare
from orchestrator.guard.policy.shell import HOME_VARIABLE
from orchestrator.layout import HOME, WORKSPACE

Test = Callable[[Argument], bool]

# A URL that every parser reads alike.
_URL = re.compile(r"https?://([a-z0-9_.-]{1,254})(?::\d*)?(?:[/?#]|\Z)", re.IGNORECASE | re.ASCII)
_SCRIPT_NAME = re.compile(r"\brun \S+:\*")  # npm run test:*


def readings(name: str, pattern: str) -> list[str]:
    """What a glob in `match` stands for, apart from itself."""
    if pattern.startswith("^"):
        found = choices(glob_for_regex(pattern) or pattern)
    elif name in PATH_ARGUMENTS:
        paths = (each for part in paths_in(pattern) for each in path_readings(part))
        found = [HOME_VARIABLE.sub("~", each) for each in paths]
    else:
        found = [tidy(pattern), tidy(pattern.replace("\u2013", "--"))]
    if name == "command":
        found = [choice for each in found for choice in choices(each)]
        if found[0].endswith(":*") and not _SCRIPT_NAME.search(found[0]):
            found = [found[0][:-2] + " *", found[0][:-2]]
    return [each for each in dict.fromkeys(found) if each != pattern and each.strip("* ")]


@functools.lru_cache(maxsize=2**15)
def for_globs(name: str, patterns: tuple[str, ...], restricts: bool, widely: bool) -> Test:
    """An entry of `match`."""
    if not widely:
        globs = prepare(name, patterns)
        test = Argument.may_match if restricts else Argument.must_match
        return lambda argument: test(argument, globs)
    meant = [*patterns, *(each for pattern in patterns for each in readings(name, pattern))]
    if name in ("file_path", "notebook_path"):  # never a folder, so a folder's name means its files
        meant += [each.rstrip("/") + "/" for each in meant if "*" not in each.rpartition("/")[2]]
    globs = prepare(name, tuple(dict.fromkeys(meant)))
    return lambda argument: argument.may_match(globs, split=True)


@functools.lru_cache(maxsize=2**15)
def for_entry(entry: Entry, restricts: bool) -> Test:
    """The inside of `Tool(...)`, as Claude Code reads it. Commands that allow are `for_chain`'s."""
    kind, pattern = entry.argument if entry.is_about_subject else "", entry.pattern
    if kind == "command":
        globs = command_globs(pattern, restricts)
        return lambda argument: argument.may_run(globs)
    if kind in PATH_ARGUMENTS:
        return _for_path(pattern, restricts)
    if kind == "url":
        return functools.partial(_is_at, pattern, restricts)
    if kind:  # the name of a skill or of a subagent
        name = re.sub(r"^/|[ :]\*$", "", pattern)
        names = [_only_stars(each) for each in (name, pattern.removeprefix("/"))]
        if restricts:
            return lambda given: any(
                fnmatchcase((given.text or "").lower().strip("/ "), each.lower()) for each in names
            )
        return for_globs(kind, tuple(names), False, False)
    return for_globs(entry.argument, (_only_stars(pattern),), restricts, restricts)


def for_chain(written: str, allowed: Globs) -> Test:
    """This rule allows a command of the chain, and every command is allowed by some rule."""
    own = command_globs(written, False)
    return lambda argument: (
        (argument.text == written and "*" not in written)
        or (
            any(argument.fits(command, own) for command in argument.chain)
            and all(argument.fits(command, allowed) for command in argument.chain)
        )
    )


@functools.lru_cache(maxsize=2**15)
def command_globs(pattern: str, restricts: bool) -> Globs:
    """`git push:*` is `git push *`, which also stands for `git push`."""
    spaced = re.sub(r"\s*:\*$", " *", pattern)
    found = [spaced]
    if spaced.endswith(" *") and (restricts or spaced.count("*") == 1):
        found.append(spaced[:-2])
    if restricts:
        found += [pattern, *(" ".join(each.split()) for each in found)]
    return prepare("command", tuple(dict.fromkeys(map(_only_stars, found))))


def stays_inside(glob: Argument) -> bool:
    """Whether Glob's pattern keeps to the folder that is searched."""
    return glob.text is not None and not re.search(r"(?:^|[{,])\s*+[/~]|\.\.", glob.text)


def _only_stars(pattern: str) -> str:
    return re.sub(r"[?\[]", r"[\g<0>]", pattern)


def _is_at(domain: str, restricts: bool, url: Argument) -> bool:
    """A leading `*` is any number of labels, and any other stays within one."""
    if not (found := _URL.match(url.text or "")):
        return restricts
    labels, wanted = found[1].lower().removesuffix(".").split("."), domain.split(".")
    if wanted[0] == "*":
        labels = labels[-len(wanted) :]
    return len(labels) == len(wanted) and all(map(fnmatchcase, labels, wanted))


def _for_path(pattern: str, restricts: bool) -> Test:
    written = [pattern]
    if restricts:
        prefix = re.sub(r":\*$", "*", pattern)  # by analogy with Bash(ls:*)
        written += [prefix, *readings("path", prefix)]
    lines = {line for each in written for line in _anchored(each, restricts)}
    lines |= {line[:-3] for line in lines if re.search(r"/[^/*?\[]+/\*\*$", line)}  # the folder too
    searches = [_expression(line).search for line in lines]
    return lambda argument: any(argument.is_path_in(each, restricts) for each in searches)


def _anchored(pattern: str, restricts: bool) -> list[str]:
    """The pattern as lines of a .gitignore in the root folder."""
    if pattern.startswith(("//", "~/", f"{WORKSPACE}/", f"{HOME}/")) or pattern in ("~", WORKSPACE):
        paths = [pattern]
    elif pattern.startswith("/"):  # from the project's top, though many mean the machine's
        paths = [WORKSPACE + pattern, pattern][: 1 + restricts]
    else:
        name = pattern.removeprefix("./").removesuffix("/**") if restricts else pattern
        anywhere = "/" not in name.rstrip("/") and name not in (".", "..")
        paths = [f"**/{pattern}" if anywhere else pattern]
    return [normalise(path, WORKSPACE) + "/" * pattern.endswith("/") for path in paths]


def _expression(line: str) -> "re2._Regexp[bytes]":
    """What the line names, and all below it. A line that is no pattern names that very path."""
    options = re2.Options()
    options.dot_nl, options.log_errors = True, False
    with suppress(ValueError, re2.error):
        if expression := GitIgnoreSpecPattern.pattern_to_regex("**" if line == "//" else line)[0]:
            return re2.compile(expression.encode(), options)
    return re2.compile(f"^{re2.escape(line[1:])}(?:/|$)".encode(), options)
