"""The steps for a Python project: its dependencies by pip, uv or Poetry, and then itself."""

import posixpath
import re
import shlex
from collections.abc import Iterable

from orchestrator.layout import WORKSPACE
from orchestrator.project import editable
from orchestrator.project.indexes import Access
from orchestrator.project.manifests import Manifests, dig, literal
from orchestrator.project.recipe import Recipe, Step

MARKS = ("pyproject.toml", "setup.py", "requirements*.txt", "requirements/*.txt")

_VENV = f"{WORKSPACE}/.venv"
_QUIET = {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
_FOR_TESTS = r"(?:dev|develop|development|test|tests|testing)"
_REQUIREMENTS = re.compile(
    rf"(?:{_FOR_TESTS}[-_/])?requirements\.txt|requirements[-_./](?:base|{_FOR_TESTS})\.txt"
)
_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)")
_ITSELF = r"(-e\s*|--editable[ =])?(file:)?[.][/]?(\[|#|\s|$)"  # for sed too
_LOCAL = re.compile(r"(?:(?:-[ef]|--editable|--find-links)[ =]*|(?=\.|\w[\w-]*/))([^\[;]+)")


def recipe(files: Manifests, access: Access) -> Recipe:
    project = files.toml("pyproject.toml")
    made = Recipe(variables={"VIRTUAL_ENV": _VENV, "PATH": f"{_VENV}/bin:$PATH"})
    venv = f"python3 -m venv {_VENV}"  # first, or the shell would remember another `pip`
    step = Step("Python dependencies", [venv], files.present("pyproject.toml"), dict(_QUIET))
    own = ["."] if editable.is_package(files) else []
    extras = _for_tests(editable.extras(files))
    poetry = dig(dict, project, "tool", "poetry")
    if "uv.lock" in files:
        own = _uv(files, made, step, extras)
    elif "poetry.lock" in files or poetry.keys() & {"dependencies", "group"}:
        _poetry(files, made, step, extras, access)
    elif _pip(files, made, step, extras, access):
        own = ["."]
    declared = [*files.matching(*step.inputs), "setup.py", "setup.cfg"]
    settings = map(files.text, [*declared, "tox.ini", "noxfile.py"])
    if files.matching("pytest.ini", "**/conftest.py") or any("pytest" in t for t in settings):
        made.check = "pytest" if own else "python -m pytest"
        step.commands.append("pip install pytest")  # which changes nothing if it is there
    made.steps.append(step)
    if own:
        locked = any(name in files for name in ("uv.lock", "poetry.lock"))
        made.steps.append(editable.step(files, made, own, None if locked else extras))
        made.steps[-1].variables |= _QUIET
    wanted = dig(str, project, "project", "requires-python")
    made.needs("Python", wanted or dig(str, poetry, "dependencies", "python"), "3.11")
    return made


def _uv(files: Manifests, made: Recipe, step: Step, extras: list[str]) -> list[str]:
    """Returns the folders to install. `uv sync` would use the lock's URLs, not the host's index."""
    sources = [dig(dict, p, "source") for p in dig(list, files.toml("uv.lock"), "package")]

    def named(*kinds: str) -> list[str]:
        paths = {dig(str, source, kind) for source in sources for kind in kinds} - {""}
        if any(not files.local(path) for path in paths):
            made.warnings.append("uv.lock names a path outside the project, which is left out.")
        return sorted(filter(None, map(files.local, paths)))

    own, archives = named("editable", "directory"), named("path")
    groups = _for_tests(dig(dict, files.toml("pyproject.toml"), "dependency-groups"))
    options = [*_each("--extra", extras), *_each("--group", groups)]
    export = ["uv", "export", "--frozen", "--all-packages", "--no-emit-local", *options]
    if any(source.keys() & {"git", "url"} for source in sources):
        export.append("--no-hashes")  # pip wants them for all or for none
        made.reaches_out("uv.lock")
    step.commands += [
        "pip install --target ~/.local/uv uv",
        "mkdir -p ~/.local/bin && ln -sf ../uv/bin/uv ~/.local/bin/",
        f"{shlex.join(export)} > /tmp/locked.txt",
        "pip install --no-deps -r /tmp/locked.txt",
    ]
    if archives:
        step.commands.append(
            shlex.join(["pip", "install", "--no-deps", *(f"./{a}" for a in archives)])
        )
    members = [f"{f}/pyproject.toml" for f in [*own, *named("virtual")] if f != "."]
    step.inputs += ["uv.lock", *files.present(*map(literal, [*members, *archives]))]
    made.variables["UV_NO_SYNC"] = "1"
    return own


def _poetry(files: Manifests, made: Recipe, step: Step, extras: list[str], access: Access) -> None:
    """`poetry install` would not use the host's index, so pip installs what Poetry has locked."""
    project = files.toml("pyproject.toml")
    poetry = dig(dict, project, "tool", "poetry")
    names = [*dig(dict, poetry, "group"), *dig(dict, project, "dependency-groups")]
    names += ["dev"] if "dev-dependencies" in poetry else []
    names = [name for name in names if re.fullmatch(r"[\w.-]+", name)]
    groups = [n for n in names if _for_tests([n]) or not dig(bool, poetry, "group", n, "optional")]
    export = [
        "poetry",
        "export",
        "--without-urls",
        *_each("--with", groups),
        *_each("--extras", extras),
    ]
    sources = [dig(dict, p, "source") for p in dig(list, files.toml("poetry.lock"), "package")]
    kinds = {dig(str, source, "type") for source in sources}
    if kinds & {"git", "url"}:
        made.reaches_out("poetry.lock")
    if kinds & {"git", "directory"}:
        export.append("--without-hashes")  # pip wants them for all or for none
    for source in sources:
        if source.get("type") in ("directory", "file"):
            _take_whole(files.local(dig(str, source, "url")), made, step)
    step.commands += [
        "python3 -m venv ~/.local/poetry",
        "~/.local/poetry/bin/pip install poetry poetry-plugin-export",
        "mkdir -p ~/.local/bin && ln -sf ../poetry/bin/poetry ~/.local/bin/",
    ]
    if "poetry.lock" not in files and "PIP_INDEX_URL" in access.variables:
        step.commands.append('poetry source add host "$PIP_INDEX_URL"')
    step.commands += [
        f"{shlex.join(export)} -o /tmp/locked.txt",
        "pip install --no-deps -r /tmp/locked.txt",
    ]
    step.inputs += files.present("poetry.lock")
    step.variables["POETRY_CACHE_DIR"] = "/tmp/poetry"


def _pip(files: Manifests, made: Recipe, step: Step, extras: list[str], access: Access) -> bool:
    """Returns whether a requirements file asks for the project itself, and adds its extras."""
    project = files.toml("pyproject.toml")
    lists = sorted(filter(_REQUIREMENTS.fullmatch, files.paths))
    lists = lists or files.matching("requirements*.txt", "requirements/*.txt")[:1]
    step.inputs = []
    itself = _follow(files, made, step, lists)
    for path, line in itself.items():  # that is for the next step; this change is dropped
        step.commands.append(
            shlex.join(["sed", "-Ei", rf"/^(\xef\xbb\xbf)?\s*{_ITSELF}/d", f"./{path}"])
        )
        extras += re.findall(r"\w[\w.-]*", line.partition("[")[2].partition("]")[0])
    if lists:
        step.commands.append(shlex.join(["pip", "install", *(w for p in lists for w in ("-r", p))]))
    options = _each("--group", _for_tests(dig(dict, project, "dependency-groups")))
    stated = dig(dict, project, "project")
    static = not any(key in dig(list, stated, "dynamic") for key in editable.DEPENDENCY_KEYS)
    if static and (stated.get("dependencies") or extras) and stated:
        options = ["-r", "pyproject.toml", *_each("--extra", extras), *options]
    if options:  # pip cannot read these without building the project
        step.inputs.append("pyproject.toml")
        step.commands += [
            "pip install --target /tmp/uv uv",
            f"/tmp/uv/bin/uv pip install --no-cache --no-sources --compile {shlex.join(options)}",
        ]
        for ours, pips in (
            ("UV_DEFAULT_INDEX", "PIP_INDEX_URL"),
            ("UV_INDEX", "PIP_EXTRA_INDEX_URL"),
        ):
            if pips in access.variables:
                step.variables[ours] = access.variables[pips]
    return bool(itself)


def _follow(files: Manifests, made: Recipe, step: Step, lists: list[str]) -> dict[str, str]:
    """Make inputs of these files and all that they name. Returns their lines such as `-e .`."""
    itself = {}
    queue = list(lists)
    for path in queue:
        step.inputs.append(literal(path))
        for line in files.text(path).replace("\\\n", "").splitlines():
            line = re.split(r"(?:^|\s)#", line)[0].strip()
            if "://" in line:
                made.reaches_out(path)
            elif include := _INCLUDE.fullmatch(line):
                other = files.local(
                    include[1].strip("\"'").replace("\\", "/"), posixpath.dirname(path)
                )
                if not other or other not in files:
                    made.warnings.append(
                        f"{path} includes a file that no sandbox gets: {line[:80]}"
                    )
                elif other not in queue:
                    queue.append(other)
            elif re.match(_ITSELF, line):
                itself[path] = line
            elif local := _LOCAL.match(line):
                _take_whole(files.local(local[1].strip()), made, step)
    return itself


def _take_whole(path: str | None, made: Recipe, step: Step) -> None:
    if path and path != ".":
        step.inputs.append(literal(path))
        made.warnings.append(f"{path} is a dependency, so any change in it installs all again.")
    else:
        made.warnings.append("A dependency is a path outside the project, which no sandbox gets.")


def _for_tests(names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(_FOR_TESTS, name)]


def _each(option: str, names: Iterable[str]) -> list[str]:
    return [f"{option}={name}" for name in dict.fromkeys(names)]
