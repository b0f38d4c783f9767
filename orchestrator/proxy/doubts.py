"""Finds network rules that load but will hardly do what they say. Pure.

Rules allow, so none is read more widely than it is written.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from http import HTTPMethod
from urllib.parse import quote

from orchestrator.config.hosts import HostPattern
from orchestrator.config.network import Network, NetworkRule
from orchestrator.config.spelling import choices, is_slip, items, tidy
from orchestrator.guard.network import paths

_WILDCARD = re.compile(r"(?<=/)(?:\.[*+]|:\w+|\{\w+\}|<\w+>|\[\^/\][+*]|\\[dw]\+)")


def doubts(network: Network) -> Iterator[str]:
    ruled = {HostPattern.parse(rule.host).host for rule in network.rules}
    unruled = {HostPattern.parse(text).host for text in network.allow} - ruled
    for index, rule in enumerate(network.rules):
        where, host = f"network.rules[{index}]", HostPattern.parse(rule.host).host
        for other in sorted(unruled):
            if is_slip(host, other) or host == f"*.{other}":
                yield (
                    f"{where} is for {host}, so it does not limit {other}, which is in "
                    f"network.allow. If it should, write host = {other!r}."
                )
        for method in set(rule.methods or ()) - set(HTTPMethod):
            for known in HTTPMethod:
                if is_slip(method, known):
                    yield f"{where} has the method {method}. Did you mean {known}?"
        for pattern in rule.paths or ():
            if doubt := _of_path(pattern):
                yield f"{where} has the path {pattern!a}, {doubt}"
        for before, earlier in enumerate(network.rules[:index]):
            if _covers(earlier, rule):
                yield (
                    f"{where} never applies, as network.rules[{before}] comes first and allows all "
                    "that it does. Narrow that rule, or put this one before it."
                )
                break


def _of_path(pattern: str) -> str | None:
    glob = pattern.partition("?")[0]
    parts = items(glob) if re.search(r",\s*/", glob) else [glob]
    meant = [
        re.sub(r"[/\\]+", "/", _WILDCARD.sub("*", choice)).removesuffix("$")
        for part in parts
        for choice in choices(tidy(part))
    ]
    if meant != [glob]:
        return f"in which only * is special. Did you mean paths = {meant!r}?"
    if flaw := paths.ambiguity(quote(glob, errors="replace")):
        return f"which no request can match, as it has {flaw}. Take that out."
    return None


def _covers(wide: NetworkRule, narrow: NetworkRule) -> bool:
    outer, inner = HostPattern.parse(wide.host), HostPattern.parse(narrow.host)
    if outer.host != inner.host or not set(inner.ports) <= set(outer.ports):
        return False
    if wide.methods and not (narrow.methods and set(narrow.methods) <= set(wide.methods)):
        return False
    globs = [glob.replace("[", "[[]") for glob in wide.paths or ["*"] if "?" not in glob]
    return all(
        any(fnmatchcase(path.partition("?")[0], glob) for glob in globs)
        for path in narrow.paths or ["/*"]
    )
