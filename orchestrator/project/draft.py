"""Writes a project's recipes as a config for its user to read."""

import logging
import posixpath
import shlex
import textwrap
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path

import tomlkit
from pydantic import ValidationError
from tomlkit.items import Item, Table

from orchestrator.config import SandboxConfig
from orchestrator.config.sources import MAX_FILE_BYTES, explain
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.errors import ConfigError
from orchestrator.guard.files.tree import ancestors, join
from orchestrator.project import cargo, go, indexes, node, python
from orchestrator.project.indexes import Access
from orchestrator.project.manifests import Manifests, bounded, literal
from orchestrator.project.recipe import Recipe, Step
from orchestrator.text import one_line, some
from orchestrator.workspace.inbound.selection import Selection
from orchestrator.workspace.nofollow import open_folder

log = logging.getLogger(__name__)

# In this order: Cargo's step copies all that is there, and Python's build may need the others.
_ECOSYSTEMS = {
    "cargo": (cargo.MARKS, cargo.recipe),
    "go": (go.MARKS, go.recipe),
    "npm": (node.MARKS, node.recipe),
    "pip": (python.MARKS, python.recipe),
}
_ASIDE = {"doc", "docs", "example", "examples", "test", "tests", "testdata", "fixtures", "vendor"}
_ASIDE |= {"third_party", "benchmarks", "samples", "templates", "fuzz", "requirements"}
_MOST_FOLDERS = _MOST_WARNINGS = 8
_WIDTH = 100


def draft(workspace: Path, settings: WorkspaceSettings) -> str:
    """The config's text. What the user may have to mend is in it, and is logged too."""
    with open_folder(workspace) as root:
        selection = Selection(root, workspace.resolve(), settings)
        selection.walk()
        files = Manifests(root, frozenset(filter(str.isprintable, selection.files)))
        return bounded(lambda: _text(files))


def _text(files: Manifests) -> str:
    whole, steps, checks = Recipe(), tomlkit.aot(), []
    notes = ["Made from the project's manifests and this host's indexes. Read it before use."]
    warnings: list[str] = []
    for ecosystem, (marks, recipe) in _ECOSYSTEMS.items():
        if not (folders := _folders(files, marks, warnings)):
            continue
        access = indexes.find(ecosystem)
        for folder in folders:
            made = recipe(files.inside(folder), access)
            for step in made.steps:
                steps.append(_step(step, folder, access))
            whole.packages += made.packages
            whole.variables |= made.variables
            whole.setup += [_within(folder, command) for command in made.setup]
            warnings += [*dict.fromkeys(made.warnings)][:_MOST_WARNINGS]
            warnings += access.warnings if made.steps else []
            checks += [_within(folder, made.check)] if made.check else []
        notes += access.hints
    if not (steps or checks):
        raise ConfigError(
            "Found no manifest of pip, uv, Poetry, npm, pnpm, Yarn, Go or Cargo in the workspace; "
            "links and ignored files do not count. "
            "Name the project's folder, or use plain `orchestrator init FILE`."
        )
    if not checks:
        notes.append("Found no tests. Set task.check to the command that runs them.")
    for warning in dict.fromkeys(warnings):
        log.warning("%s", one_line(warning))
    comments = "".join(f"# {line}\n" for line in _lines([*notes, *warnings]))
    text = comments + tomlkit.dumps(_document(whole, checks, steps))
    try:
        if len(text.encode()) <= MAX_FILE_BYTES:
            SandboxConfig.model_validate(tomllib.loads(text))
            return text
        problem = "it is over 1 MiB"
    except ValidationError as error:
        problem = one_line(explain(error), 200)
    raise ConfigError(f"The manifests give no usable config: {problem}. Write the steps by hand.")


def _folders(files: Manifests, marks: tuple[str, ...], warnings: list[str]) -> list[str]:
    """The top if it has a manifest, and else the highest folders that do, such as `backend`."""
    if files.matching(*marks):
        return [""]
    below = files.matching(*(f"{start}/{mark}" for mark in marks for start in ("*", "*/*")))
    found = {posixpath.dirname(path).removesuffix("/requirements") for path in below}
    highest = [
        folder
        for folder in sorted(found)
        if found.isdisjoint(ancestors(folder))
        if not any(name in _ASIDE or name.startswith(".") for name in folder.split("/"))
    ]
    if more := highest[_MOST_FOLDERS:]:
        warnings.append(f"There are no steps for {some(more)}. Copy those of another folder.")
    return highest[:_MOST_FOLDERS]


def _within(folder: str, command: str) -> str:
    return f"(cd {shlex.quote(f'./{folder}')} && {command})" if folder else command


def _document(whole: Recipe, checks: list[str], steps: Item) -> tomlkit.TOMLDocument:
    document, task, environment = tomlkit.document(), tomlkit.table(), tomlkit.table()
    if whole.setup:
        task.add(tomlkit.comment("These scripts need the source, so they run each time, offline."))
        task["setup"] = " && ".join(whole.setup)
    if checks:
        task["check"] = " && ".join(checks)
    if whole.packages:
        environment["packages"] = _list(whole.packages)
    if whole.variables:
        environment["variables"] = whole.variables
    environment["setup"] = steps
    document["version"] = 1
    document.update({"task": task} if task else {})
    document["environment"] = environment
    return document


def _step(step: Step, folder: str, access: Access) -> Table:
    table = tomlkit.table()
    table.add(tomlkit.comment(f"{step.purpose}."))
    enter = [f"cd {shlex.quote(f'./{folder}')}"] if folder else []
    run = " &&\n".join([*enter, *access.commands, *step.commands])
    plain = "\n" in run and "'''" not in run and run.replace("\n", "").isprintable()
    table["run"] = tomlkit.value(f"'''\n{run}\n'''") if plain else run
    table["inputs"] = _list(join(literal(folder), glob) for glob in step.inputs)
    if access.allow or not access.rules:
        table["allow"] = _list(access.allow)
    for name, value in (access.variables | step.variables).items():
        table.add(tomlkit.key(["variables", name]), value)
    if access.rules:
        table["rules"] = [_rule(rule) for rule in access.rules]
    return table


def _rule(rule: Mapping[str, object]) -> dict[str, object]:
    if not isinstance(credential := rule.get("credential"), dict):
        return dict(rule)
    inline = tomlkit.inline_table()
    inline.update(credential)
    return {**rule, "credential": inline}


def _list(items: Iterable[str]) -> Item:
    array = tomlkit.array()
    array.extend(dict.fromkeys(items))
    return array.multiline(len(array.as_string()) > _WIDTH - len("packages = "))


def _lines(notes: Iterable[str]) -> list[str]:
    unique = map(one_line, dict.fromkeys(notes))
    return [
        line for note in unique for line in textwrap.wrap(note, _WIDTH - 2, subsequent_indent="  ")
    ]
