"""The step for a Node project, with npm, pnpm or Yarn. The last two come from the host's index."""

import posixpath
import re
import shlex

from orchestrator.project.indexes import Access
from orchestrator.project.manifests import Manifests, dig, literal, version
from orchestrator.project.recipe import Recipe, Step

MARKS = ("package.json",)

_LOCKS = {
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "package-lock.json": "npm",
    "npm-shrinkwrap.json": "npm",
    "pnpm-workspace.yaml": "pnpm",
}
_ON_INSTALL = ("preinstall", "install", "postinstall", "prepublish", "prepare")
_NEEDLESS = re.compile(
    r"husky|lefthook|simple-git-hooks|only-allow|core\.hooksPath|^\s*(true|exit 0|is-ci)?\s*$"
)
_GLOBAL = "npm install --global --prefix ~/.local"


def recipe(files: Manifests, access: Access) -> Recipe:
    package = files.json("package.json")
    pinned = re.match(
        r"(npm|pnpm|yarn)@(\d+\.\d+\.\d+(-[\w.]+)?)", dig(str, package, "packageManager")
    )
    tool = pinned[1] if pinned else next((t for f, t in _LOCKS.items() if f in files), "npm")
    step = Step("Node dependencies", [], ["package.json"], {"npm_config_cache": "/tmp/npm"})
    step.inputs += files.present(".npmrc", *(lock for lock in _LOCKS if _LOCKS[lock] == tool))
    made = Recipe([step], ["nodejs", "npm"])
    for path in _members(files, package, step):
        _prepare(files, path, tool, made)
    if re.search(r"(?m)^[ \t]*(@[\w.-]+:)?registry[ \t]*=", files.text(".npmrc")):
        made.reaches_out(".npmrc")
    if tool == "pnpm":
        _pnpm(files, made, pinned[2] if pinned else None)
    elif tool == "yarn":
        _yarn(files, made, pinned[2] if pinned else None, access)
    else:
        locked = files.present("package-lock.json", "npm-shrinkwrap.json")
        install = "ci" if locked else "install --no-package-lock"
        step.commands.append(f"npm {install} --no-audit --no-fund")
    if (test := dig(str, package, "scripts", "test")) and "no test specified" not in test:
        made.check = f"{tool} test"
    for wanted in (
        dig(str, package, "engines", "node"),
        *map(files.text, (".nvmrc", ".node-version")),
    ):
        made.needs("Node", wanted, "18.20")
    return made


def _members(files: Manifests, package: object, step: Step) -> list[str]:
    """The package.json of the project, and those of its workspaces."""
    listed = re.search(r"(?m)^packages:(.*(?:\n(?:[ #-].*)?)*)", files.text("pnpm-workspace.yaml"))
    globs = [
        *dig(list, package, "workspaces"),
        *dig(list, package, "workspaces", "packages"),
        *re.findall(r"[!\w.*@/][\w.*@/-]*", re.sub("#.*", "", listed[1]) if listed else ""),
    ]
    globs = [posixpath.normpath(f"{glob}/package.json") for glob in globs if isinstance(glob, str)]
    excluded = files.matching(
        *(g[1:] for g in globs if re.match(r"![\w*@]", g) and g.isprintable())
    )
    globs = files.present(
        *(g for g in globs if g.isprintable() and not g.startswith(("!", "..", "/")))
    )
    step.inputs += globs
    return list(dict.fromkeys(["package.json", *sorted({*files.matching(*globs)} - {*excluded})]))


def _prepare(files: Manifests, path: str, tool: str, made: Recipe) -> None:
    """Give the step what this package.json names, and keep its own scripts from running there."""
    package, folder, step = files.json(path), posixpath.dirname(path), made.steps[0]
    for kind in ("dependencies", "devDependencies", "optionalDependencies"):
        for wanted in map(str, dig(dict, package, kind).values()):
            if named := re.fullmatch(r"(?:file:|link:|portal:|(?=\.\.?/))(.+)", wanted):
                if (place := files.local(named[1], folder)) not in (None, "."):
                    step.inputs.append(literal(str(place)))
            elif re.match(r"(git|github|https?)[:+@]|[\w-]+/", wanted):
                made.reaches_out(path)
    if folder:  # a workspace's command is linked only if its file is there
        commands = [dig(str, package, "bin"), *map(str, dig(dict, package, "bin").values())]
        places = (posixpath.normpath(posixpath.join(folder, each)) for each in commands)
        step.inputs += [literal(place) for place in places if place in files]
    scripts = {name: text for name in _ON_INSTALL if (text := dig(str, package, "scripts", name))}
    if scripts:  # what a step changes in its inputs is dropped
        edit = "npm pkg delete " + " ".join(f"scripts.{name}" for name in scripts)
        step.commands.append(f"(cd {shlex.quote(f'./{folder}')} && {edit})" if folder else edit)
    needed = [
        name
        for name, text in scripts.items()
        if name != "prepublish" and not all(map(_NEEDLESS.search, re.split(r"&&|\|\||;", text)))
    ]
    if not folder:
        made.setup += [f"{tool} run {name}" for name in needed]
    elif needed:
        made.warnings.append(
            "The workspaces' own install scripts need their source, so set-up skips them. "
            "If the tests need them, run them in task.setup."
        )


def _pnpm(files: Manifests, made: Recipe, pinned: str | None) -> None:
    step, lock = made.steps[0], version(files.text("pnpm-lock.yaml")[:80])
    release = pinned or ("10" if not lock or lock >= (7,) else "8" if lock >= (6,) else "7")
    frozen = "--frozen-lockfile" if "pnpm-lock.yaml" in files else "--no-lockfile"
    step.commands += [f"{_GLOBAL} pnpm@{release}", f"pnpm install {frozen} --store-dir /tmp/pnpm"]
    step.inputs += files.present(".pnpmfile.?js", "patches")
    step.variables["XDG_CACHE_HOME"] = "/tmp/cache"
    if version(release) >= (11,):  # which reads only variables of its own
        made.variables["pnpm_config_verify_deps_before_run"] = "false"
        step.commands[-1] += ' --registry "$(npm config get registry)"'
        made.needs("Node", "22", "18.20")


def _yarn(files: Manifests, made: Recipe, pinned: str | None, access: Access) -> None:
    step, registry = made.steps[0], access.variables.get("npm_config_registry")
    lock = re.search(r"__metadata:\n +version: (\d{1,3})", files.text("yarn.lock"))
    release = pinned or ("1" if not lock else "4" if int(lock[1]) > 6 else "3")
    step.inputs += files.present(".yarnrc*", ".yarn/releases", ".yarn/plugins", ".yarn/patches")
    if version(release) < (2,):
        step.commands.append(f"{_GLOBAL} yarn@{release}")
        step.variables["YARN_CACHE_FOLDER"] = "/tmp/yarn"
        if registry:
            step.variables["YARN_REGISTRY"] = registry
        if registry and "yarn.lock" in files:  # which holds whole URLs on a public index
            ours = "${YARN_REGISTRY%/}/"
            step.commands.append(
                f'sed -Ei "s,https://registry[.][a-z]+[.][a-z]+/,{ours}," yarn.lock'
            )
        step.commands.append("yarn install --frozen-lockfile --non-interactive")
        return
    # The first Yarn hands over to a release that the project has checked in.
    own = "yarnPath" in files.text(".yarnrc.yml")
    step.commands.append(f"{_GLOBAL} " + ("yarn@1" if own else f"@yarnpkg/cli-dist@{release}"))
    step.commands += [
        shlex.join(["yarn", "config", "set", "-H", f"npmScopes.{scope[1:]}.npmRegistryServer", url])
        for scope, url in access.scopes.items()
    ]
    step.commands.append("yarn install" + (" --immutable" if "yarn.lock" in files else ""))
    if re.search(r"nodeLinker: *\W?(node-modules|pnpm)", files.text(".yarnrc.yml")):
        step.commands.append("rm -rf ~/.yarn/berry")  # only Plug'n'Play runs from the cache
    step.inputs += files.present(".yarn/cache")
    step.variables |= {"YARN_HTTP_PROXY": "$HTTP_PROXY", "YARN_HTTPS_PROXY": "$HTTPS_PROXY"}
    if registry:
        step.variables["YARN_NPM_REGISTRY_SERVER"] = registry
    if any(url.startswith("http:") for url in [registry or "", *access.scopes.values()]):
        step.variables["YARN_UNSAFE_HTTP_WHITELIST"] = "*"  # the proxy has the real list
    made.variables["YARN_ENABLE_TELEMETRY"] = "0"
