"""The step for a Go module or workspace."""

import posixpath
import re
import shlex

from orchestrator.project.indexes import Access
from orchestrator.project.manifests import Manifests
from orchestrator.project.recipe import Recipe, Step

MARKS = ("go.mod", "go.work")


def recipe(files: Manifests, access: Access) -> Recipe:
    made = Recipe(packages=["golang-go"], variables={"GOPROXY": "off"}, check="go test ./...")
    settings = files.text("go.work") or files.text("go.mod")
    wanted = re.search(r"(?m)^go +(\S+)", settings)
    made.needs("Go", wanted[1] if wanted else "", "1.19")
    if "go.work" in files:  # where ./... stops at each module's edge
        used = {posixpath.normpath(word) for word in settings.split() if word.startswith(".")}
        modules = [f for f in sorted(used) if posixpath.normpath(f"{f}/go.mod") in files]
        patterns = ["./..." if folder == "." else f"./{folder}/..." for folder in modules]
        made.check = shlex.join(["go", "test", *patterns])
    if "vendor/modules.txt" not in files:
        several = "go.work" in files or re.search(r"=> *\.", settings)
        own = ("**/go.mod", "**/go.sum") if several else ("go.mod", "go.sum")
        # An empty GOPROXY is Go's own default. Each module is kept unpacked, so its zip can go.
        variables = {"GOPROXY": access.variables.get("GOPROXY", ""), "GOFLAGS": "-modcacherw"}
        zips = "find \"$(go env GOMODCACHE)\" -path '*/@v/*.zip' -delete"
        commands = ["go mod download", *([zips] if files.present(own[1]) else [])]
        made.steps.append(Step("Go modules", commands, files.present(*own, "go.work*"), variables))
    return made
