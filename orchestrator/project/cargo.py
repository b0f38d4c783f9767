"""The step for a Cargo package or workspace."""

import posixpath
import shlex

from orchestrator.errors import ConfigError
from orchestrator.project.indexes import Access
from orchestrator.project.manifests import Manifests, dig
from orchestrator.project.recipe import Recipe, Step

MARKS = ("Cargo.toml",)

_TARGETS = {"bin": "src/bin", "bench": "benches", "example": "examples", "test": "tests"}


def recipe(files: Manifests, access: Access) -> Recipe:
    manifest = files.toml("Cargo.toml")
    # Debian's plain `cargo` is too old to read an index over HTTP.
    made = Recipe(packages=["cargo-web", "gcc", "libc6-dev"], check="cargo test --workspace")
    made.variables["CARGO_NET_OFFLINE"] = "true"
    wanted = dig(str, manifest, "workspace", "package", "rust-version")
    made.needs("Rust", wanted or dig(str, manifest, "package", "rust-version"), "1.96")
    if 'source = "git+' in files.text("Cargo.lock"):
        made.reaches_out("Cargo.lock")
    # Cargo reads no manifest whose targets are missing, so a copy gets empty ones.
    commands = [
        "project=$PWD",
        'cd "$(mktemp -d)"',
        'cp -r "$project/." .',
        "find . -name Cargo.toml -execdir install -D /dev/null src/lib.rs ';'",
    ]
    if targets := _unplaced_targets(files):
        commands.append(f'for f in {shlex.join(targets)}; do install -D /dev/null "$f"; done')
    if "Cargo.lock" in files:
        commands.append("cargo fetch --locked")
    else:
        commands += ["cargo fetch", 'cp Cargo.lock "$project"']
    commands.append("rm -rf ~/.cargo/registry/src")
    inputs = files.present("**/Cargo.toml", "Cargo.lock")
    made.steps.append(Step("Rust crates", commands, inputs, {"CARGO_NET_OFFLINE": "false"}))
    return made


def _unplaced_targets(files: Manifests) -> list[str]:
    """Where Cargo looks for each target that has a name and no path."""
    found = []
    for path in files.matching("**/Cargo.toml"):
        try:
            manifest = files.toml(path)
        except ConfigError:  # a template, or a test's
            continue
        for kind, folder in _TARGETS.items():
            for target in dig(list, manifest, kind):
                name = dig(str, target, "name")
                if name.replace("-", "_").isidentifier() and not dig(str, target, "path"):
                    found.append(posixpath.join(".", posixpath.dirname(path), folder, f"{name}.rs"))
    return found
