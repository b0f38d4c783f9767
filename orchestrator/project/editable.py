"""The step that installs a Python project itself, from the fewest files that can build it."""

import posixpath
import re
import shlex

from orchestrator.project.manifests import Manifests, dig, literal
from orchestrator.project.recipe import Recipe, Step

DEPENDENCY_KEYS = ("dependencies", "optional-dependencies")

_METADATA = ("pyproject.toml", "setup.py", "setup.cfg", "README*", "LICEN[CS]E*", "COPYING*")
_VERSIONS = ("_version.py", "version.py", "__version__.py", "__about__.py")
_NOT_SHIPPED = {"test", "tests", "testing", "docs", "examples", "benchmarks", "scripts"}
_COMPILED = re.compile(r"maturin|mesonpy|scikit.build|ext.modules|setuptools.rust|cffi_modules")
_VERSION_FROM_GIT = {
    r"setuptools.scm|hatch.vcs|flit.scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"source *= *.scm": "PDM_BUILD_SCM_VERSION",
    r"poetry.dynamic.versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv.dynamic.versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
}


def is_package(files: Manifests) -> bool:
    project = files.toml("pyproject.toml")
    if dig(dict, project, "tool", "poetry").get("package-mode") is False:
        return False
    built = dig(dict, project, "build-system") or files.matching("src/*/__init__.py")
    return "setup.py" in files or bool(built and (_name(project) or "setup.cfg" in files))


def extras(files: Manifests) -> list[str]:
    project = files.toml("pyproject.toml")
    stated = dig(dict, project, "project", "optional-dependencies")
    section = files.text("setup.cfg").partition("[options.extras_require]")[2].partition("\n[")[0]
    argument = files.text("setup.py").partition("extras_require")[2].partition("}")[0]
    return [
        *(stated or dig(dict, project, "tool", "poetry", "extras")),
        *re.findall(r"(?m)^(\w+) *=", section),
        *re.findall(r"""["'](\w+)["'] *:""", argument),
    ]


def step(files: Manifests, made: Recipe, folders: list[str], wanted: list[str] | None) -> Step:
    """`wanted` are the extras to install with it; None if a lock file has settled everything."""
    words = ["pip", "install", *(["--no-deps"] if wanted is None else [])]
    result = Step("The project itself, editable. If its build reads more files, list them", [], [])
    for folder in folders:
        suffix = f"[{','.join(dict.fromkeys(wanted))}]" if wanted else ""
        words += ["-e", ("." if folder == "." else f"./{folder}") + suffix]
        result.variables |= _without_git(files, made, folder)
        if _COMPILED.search(_build_settings(files, folder)):
            result.inputs.append("*" if folder == "." else literal(folder))
            made.packages += ["build-essential", "python3-dev"]
            made.warnings.append("The project compiles code, so any change builds it again.")
        else:
            result.inputs += _inputs(files, folder)
    result.commands.append(shlex.join(words))
    return result


def _inputs(files: Manifests, folder: str) -> list[str]:
    """The metadata, each file that it names, and what shows a build where the code is."""
    own = files.inside("" if folder == "." else folder)
    project = own.toml("pyproject.toml")
    tool = dig(dict, project, "tool")
    building = [tool.get(name) for name in ("hatch", "setuptools", "pdm", "poetry")]
    texts = (
        f"{dig(dict, project, 'project')} {building} {own.text('setup.py')} {own.text('setup.cfg')}"
    )
    words = {word.removeprefix("./") for word in re.findall(r"[\w./-]+", texts)}
    named = [
        path
        for path in sorted(words & own.paths)
        if "/" in path or not path.startswith(".")
        if path.partition("/")[0] not in _NOT_SHIPPED or not path.endswith(".py")
    ]
    packages = [
        posixpath.dirname(path)
        for path in own.matching("*/__init__.py", "*/*/__init__.py", "src/*/*/__init__.py")
    ]
    tops = [
        package
        for package in packages
        if posixpath.dirname(package) not in packages and not _NOT_SHIPPED & {*package.split("/")}
    ]
    name = re.sub(r"[-.]", "_", _name(project)).lower()
    modules = [f"{start}{word}.py" for word in sorted({name, *words}) for start in ("", "src/")]
    code = [f"{top}/{file}" for top in tops for file in ("__init__.py", *_VERSIONS)]
    code += [path for path in modules if not tops or path.removeprefix("src/") == f"{name}.py"]
    covered = {*own.matching(*_METADATA)}
    exact = [path for path in [*named, *code] if path in own and path not in covered]
    start = "" if folder == "." else f"{literal(folder)}/"
    return [start + glob for glob in [*own.present(*_METADATA), *map(literal, exact)]]


def _without_git(files: Manifests, made: Recipe, folder: str) -> dict[str, str]:
    settings = _build_settings(files, folder)
    found = {name: "0.0.0" for mark, name in _VERSION_FROM_GIT.items() if re.search(mark, settings)}
    if found:
        made.warnings.append(
            "Set-up has no .git to take the project's version from, so it is 0.0.0."
        )
    return found


def _build_settings(files: Manifests, folder: str) -> str:
    paths = (posixpath.normpath(f"{folder}/{name}") for name in ("pyproject.toml", "setup.py"))
    return "\n".join(map(files.text, paths))


def _name(project: object) -> str:
    return dig(str, project, "project", "name") or dig(str, project, "tool", "poetry", "name")
