"""Gathers all that the build of a dev container's Dockerfile can see.

That is what a sandbox would get from the context's folder, less what .dockerignore lists and what
no COPY or ADD names. It is read from the store, so it cannot change once the user has agreed.
"""

import logging
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.backends.docker.dockerfile import Recipe
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.guard.devcontainer import Build, is_image
from orchestrator.guard.files.links import LinkMap
from orchestrator.guard.files.patterns import Patterns
from orchestrator.guard.files.tree import LINK, decode, encode, join
from orchestrator.project.devcontainer import content
from orchestrator.store import shelves
from orchestrator.text import one_line, some
from orchestrator.workspace.inbound.source import Source
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)

_ARGUMENT = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^}$]*))?\}")
_MAX_NAME = 512


@contextmanager
def recipe(root: Root, workspace: Path, build: Build, config: SandboxConfig) -> Iterator[Recipe]:
    dockerfile = content(root, build.dockerfile)
    if not root.is_folder(build.context):
        raise ConfigError(
            f"The build's context {one_line(build.context, 200)} is not a folder of the workspace, "
            "and links are not followed. Mend build.context in devcontainer.json."
        )
    lines = list(_instructions(dockerfile))
    images, stored = [*dict.fromkeys(_images(lines, build))], shelves.Content(shelves.shared())
    made = Recipe(dockerfile, build.arguments, build.target, images, stored.read)
    if not (sources := list(_sources(lines))):
        yield made
        return
    ignored = _patterns(_dockerignore(root, build))
    source = Source.scan(workspace, config)
    try:
        _fill(made, source, join(build.context, ""), sources, ignored)
        yield made
    finally:
        source.release()


def _fill(made: Recipe, source: Source, top: str, sources: list[str], ignored: Patterns) -> None:
    def within(paths: Iterable[str], wanted: Patterns | None = None) -> list[str]:
        below = (path.removeprefix(top) for path in paths if path.startswith(top))
        kept = (path for path in below if not ignored.match(encode(path), False))
        return [path for path in kept if not wanted or wanted.match(encode(path), False)]

    files = source.baseline.files
    links = within(path for path, entry in files.items() if entry.mode == LINK)
    targets = {path: decode(made.read(files[top + path])) for path in links}
    ways = LinkMap(targets, set(), lambda _: False)
    astray = {path: "a link that leads out" for path in links if ways.way_of(path).end is None}
    # Through a link, a source could be any file.
    wanted = _patterns(sources if len(astray) == len(links) else ["**"])
    made.files.update((p, files[top + p]) for p in within(files, wanted) if p not in astray)
    made.folders.extend(within(source.baseline.folders, wanted))
    reasons = source.baseline.withheld | {top + path: why for path, why in astray.items()}
    if kept_out := {path: reasons[top + path] for path in within(reasons, wanted)}:
        log.warning("Left out of the build: %s.", some(kept_out))


def _dockerignore(root: Root, build: Build) -> list[str]:
    places = [f"{build.dockerfile}.dockerignore", join(build.context, ".dockerignore")]
    path = next(filter(root.stat, places), None)
    text = content(root, path).decode("utf-8-sig", "surrogateescape") if path else ""
    return [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]


def _patterns(globs: Iterable[str]) -> Patterns:
    """Docker's start at the top and take in all below. docker-py's own matcher can backtrack."""
    lines = []
    for glob in globs:
        sign = "!" * glob.startswith("!")
        path = posixpath.normpath("/" + glob.removeprefix("!").strip().lstrip("/"))
        path = re.sub(r"\*\*(?=[^/*])", "**/*", path)
        lines += [sign + path, f"{sign}{path}/**"] if path != "/" else []
    return Patterns(encode("\n".join(lines)))


def _instructions(dockerfile: bytes) -> Iterator[tuple[str, list[str]]]:
    """Roughly, which is enough: a misreading can only leave a file or a login out."""
    lines = [line.rstrip() for line in dockerfile.decode("utf-8-sig", "replace").splitlines()]
    text = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
    for line in text.replace("\\\n", "").splitlines():
        if words := line.split():
            yield words[0].upper(), words[1:]


def _sources(lines: list[tuple[str, list[str]]]) -> Iterator[str]:
    """Globs that cover all that is copied from the context."""
    for instruction, words in lines:
        if instruction in ("COPY", "ADD") and not any(w.startswith("--from=") for w in words):
            paths = [word for word in words if not word.startswith("--")]
            for path in paths[:-1] or paths:
                plain = re.fullmatch(r"[\w./*?@+-]+", path) and posixpath.normpath(path).strip("./")
                yield path if plain else "**"


def _images(lines: list[tuple[str, list[str]]], build: Build) -> Iterator[str]:
    """The images that the stages start from or copy from, as far as the target."""
    values: dict[str, str] = {}
    stages: list[str] = []

    def filled(text: str) -> str:
        whole = _ARGUMENT.sub(
            lambda at: values.get(at[1] or at[2]) or at[3] or "", text[:_MAX_NAME]
        )
        return whole.replace('"', "").replace("'", "")[:_MAX_NAME]

    for instruction, words in lines:
        names = []
        if instruction == "ARG" and not stages:
            for name, _, default in (word.partition("=") for word in words):
                values[name] = filled(build.arguments.get(name, default))
        elif instruction == "COPY":
            names = [word.removeprefix("--from=") for word in words if word.startswith("--from=")]
        elif instruction == "FROM":
            if build.target and build.target.lower() in stages:
                return
            names = [word for word in words if not word.startswith("--")][:1]
        for name in map(filled, names):
            if is_image(name) and not name.isdigit() and name not in ("scratch", *stages):
                yield name
        if instruction == "FROM":
            stages.append(words[-1].lower() if "AS" in map(str.upper, words) else "")
