"""Reads a hostile project's files: only those that a sandbox would get, and through no link."""

import json
import posixpath
import re
import resource
import signal
import sys
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from orchestrator.config.base import GIB, MIB
from orchestrator.errors import ConfigError, LimitError
from orchestrator.guard.files.patterns import Globs
from orchestrator.guard.files.tree import folders_above, join
from orchestrator.text import one_line
from orchestrator.workspace.nofollow import Root

MAX_BYTES = 16 * MIB  # the lock file of a large monorepo
MAX_SECONDS, MAX_MEMORY = 60, 1 * GIB

T = TypeVar("T")


@dataclass(frozen=True)
class Manifests:
    """One folder of the workspace. All paths start there."""

    root: Root
    paths: frozenset[str]
    folder: str = ""

    def __contains__(self, path: str) -> bool:
        return path in self.paths

    def inside(self, folder: str) -> "Manifests":
        below = (p.removeprefix(f"{folder}/") for p in self.paths if p.startswith(f"{folder}/"))
        return Manifests(self.root, frozenset(below), folder) if folder else self

    def matching(self, *globs: str) -> list[str]:
        wanted = Globs(globs)
        return sorted(path for path in self.paths if wanted.match(path, False))

    def present(self, *globs: str) -> list[str]:
        """Those of the globs that name a file, or a folder with one in it."""
        return [glob for glob in dict.fromkeys(globs) if self.matching(glob, f"{glob}/**")]

    def local(self, path: str, start: str = "") -> str | None:
        """The file or folder that a manifest in `start` means, if it is in this folder."""
        path = posixpath.normpath(posixpath.join(start, path))
        return path if path in self._places else None

    @cached_property
    def _places(self) -> set[str]:
        return {".", *self.paths, *folders_above(self.paths)} - {""}

    def text(self, path: str) -> str:
        """Empty if there is no such file."""
        data = self.root.peek(join(self.folder, path), MAX_BYTES + 1) if path in self else b""
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{self._name(path)} is over 16 MiB. Write its step by hand.")
        return data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n")

    def toml(self, path: str) -> object:
        return self._parsed(path, tomllib.loads, "TOML")

    def json(self, path: str) -> object:
        return self._parsed(path, json.loads, "JSON")

    def _parsed(self, path: str, parse: Callable[[str], object], language: str) -> object:
        try:
            return parse(self.text(path))
        except (ValueError, RecursionError) as error:
            why = one_line(str(error), 120)
            raise ConfigError(f"{self._name(path)} is not {language}: {why}. Mend it.") from None

    def _name(self, path: str) -> str:
        return one_line(join(self.folder, path), 120)


def bounded(read: Callable[[], T]) -> T:
    """For the main thread. Size is no bound: tomllib makes gigabytes of one key of 100 kB."""

    def memory() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def check(*_: object) -> None:
        if time.process_time() > deadline or memory() > most:
            raise too_much

    too_much = LimitError("The manifests take too much to read. Write the steps by hand.")
    deadline, most = time.process_time() + MAX_SECONDS, memory() + MAX_MEMORY
    before = signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, 0.05, 0.05)
    try:
        return read()
    except RecursionError:
        raise too_much from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def dig(kind: type[T], data: object, *keys: str) -> T:
    """The value under these keys, or an empty one if it is missing or of another kind."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, kind) else kind()


def literal(path: str) -> str:
    """A glob for this one path."""
    return re.sub(r"^[! ]| $|[\\*?\[]", r"\\\g<0>", path)


def version(text: str) -> tuple[int, ...]:
    """The first version in a text, which is the lowest of a range as people write them."""
    found = re.search(r"(?<![<\d.])(?<!<=)(\d{1,4})(?:\.(\d{1,4}))?", text.replace(" ", ""))
    return (int(found[1]), int(found[2] or 0)) if found else ()
