"""`init --workspace` writes steps that see the manifests and nothing else."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from orchestrator import SandboxConfig
from orchestrator.config.paths import user_config_file
from orchestrator.guard.files.patterns import Globs
from orchestrator.project import manifests
from tests.cli.in_process import command
from tests.project.host import bare_host, write

PACKAGE = """
[build-system]
requires = ["hatchling", "hatch-vcs"]
[project]
name = "shop"
readme = "docs/intro.md"
requires-python = ">=3.12,<4"
dependencies = ["six"]
optional-dependencies = { test = ["pytest"], gpu = ["torch"] }
[dependency-groups]
dev = ["ruff"]
docs = ["sphinx"]
"""
SOURCE = dict.fromkeys(["src/shop/__init__.py", "src/shop/cart.py", "docs/intro.md"], "")


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(bare_host(tmp_path, monkeypatch))
    monkeypatch.setenv("PIP_INDEX_URL", "https://pip.example.com/simple")
    monkeypatch.setenv("npm_config_registry", "https://npm.example.com/")
    monkeypatch.setenv("GOPROXY", "https://go.example.com")


def init(files):
    done = command("init", "--workspace", write(Path("project"), files))
    assert done.returncode == 0, done.stderr
    return SandboxConfig.load("orchestrator.toml"), done.stderr


def test_the_file_is_new_and_not_the_users_own():
    config, said = init({"requirements.txt": "six"})
    assert "--config orchestrator.toml" in said
    assert (config.task.check, user_config_file().exists()) == (None, False)
    Path("orchestrator.toml").write_text("mine")
    assert command("init", "--workspace", "project").returncode == 2
    assert Path("orchestrator.toml").read_text() == "mine"


def test_a_file_that_a_patch_could_change_is_warned_of():
    assert "in the workspace" not in init({"requirements.txt": ""})[1]
    assert "in the workspace" in command("init", "project/a.toml", "--workspace", "project").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_and_what_they_include(encoding):
    config, _ = init(
        {
            "requirements-dev.txt": "-r pins/a.txt  # all\r\npytest\r\n".encode(encoding),
            "pins/a.txt": "-c b.txt\n./wheels/x.whl",
            "pins/b.txt": "-r a.txt",
            "wheels/x.whl": "",
            "requirements-docs.txt": "sphinx",
        }
    )
    [step] = config.environment.setup
    assert set(step.inputs) == {"requirements-dev.txt", "pins/a.txt", "pins/b.txt", "wheels/x.whl"}
    assert config.task.check == "python -m pytest"


@pytest.mark.parametrize("line", ["-e .", "\ufeff.[dev]", "  -e file:.#egg=shop"])
def test_the_project_itself_is_taken_out_of_its_requirements(line):
    config, _ = init({"requirements.txt": f"{line}\r\nsix\r\n"})
    edit = next(each for each in config.environment.setup[0].run.split(" &&") if "sed" in each)
    subprocess.run(edit, shell=True, cwd="project", env={"PATH": os.defpath}, check=True)
    assert Path("project/requirements.txt").read_text() == "six\n"


def test_a_package_is_installed_after_its_dependencies():
    config, said = init({"pyproject.toml": PACKAGE, "requirements.txt": "-e .[gpu]", **SOURCE})
    first, second = config.environment.setup
    assert first.inputs == ("requirements.txt", "pyproject.toml")
    assert "--extra=test --extra=gpu --group=dev " in first.run
    assert first.variables["UV_DEFAULT_INDEX"] == "https://pip.example.com/simple"
    assert second.inputs == ("pyproject.toml", "docs/intro.md", "src/shop/__init__.py")
    assert second.variables["SETUPTOOLS_SCM_PRETEND_VERSION"] == "0.0.0"
    assert "asks for Python 3.12" in said


def test_a_uv_workspace():
    lock = 'package = [{source.virtual = "."}, {source.editable = "libs/shop"}]'
    member = {f"libs/shop/{n}": text for n, text in {"pyproject.toml": PACKAGE, **SOURCE}.items()}
    config, _ = init({"pyproject.toml": "", "uv.lock": lock, **member})
    first, second = config.environment.setup
    assert first.inputs == ("pyproject.toml", "uv.lock", "libs/shop/pyproject.toml")
    assert second.run == "pip install --no-deps -e ./libs/shop"
    assert config.environment.variables["UV_NO_SYNC"] == "1"


def test_poetry_leaves_out_optional_groups_but_those_for_tests():
    groups = "lint = {}\ndocs.optional = true\ntest.optional = true"
    settings = f"[tool.poetry]\npackage-mode = false\n[tool.poetry.group]\n{groups}"
    [step] = init({"pyproject.toml": settings, "poetry.lock": ""})[0].environment.setup
    assert "--without-urls --with=lint --with=test -o" in step.run


@pytest.mark.parametrize(
    ("lock", "text", "expected"),
    [
        ("other.txt", "", "npm install --no-package-lock"),
        ("package-lock.json", "{}", "npm ci"),
        ("pnpm-lock.yaml", "lockfileVersion: '6.0'", "pnpm@8 "),
        ("yarn.lock", "# yarn lockfile v1", "yarn install --frozen-lockfile"),
        ("yarn.lock", "__metadata:\r\n  version: 8\r\n", "@yarnpkg/cli-dist@4 "),
    ],
)
def test_the_lock_file_chooses_the_tool(lock, text, expected):
    config, _ = init({"package.json": '\ufeff{"scripts": {"test": "jest"}}', lock: text})
    [step] = config.environment.setup
    assert expected in step.run
    assert (lock in step.inputs) == (lock != "other.txt")
    assert config.task.check.endswith(" test")


def test_scripts_that_need_the_source_run_with_the_task():
    scripts = {"postinstall": "patch-package", "prepare": "husky"}
    package = json.dumps({"scripts": scripts, "workspaces": ["libs/*"]})
    member = {"libs/a/package.json": '{"bin": "cli.js"}', "libs/a/cli.js": "", "libs/a/b.js": ""}
    config, _ = init({"package.json": package, **member})
    [step] = config.environment.setup
    assert step.inputs == ("package.json", "libs/*/package.json", "libs/a/cli.js")
    assert step.run.startswith("npm pkg delete scripts.postinstall scripts.prepare")
    assert config.task.setup == "npm run postinstall"


def test_a_script_that_does_more_than_install_hooks_is_kept():
    scripts = {"postinstall": "patch-package && husky install", "prepare": "husky || true"}
    package = json.dumps({"scripts": scripts, "workspaces": ["libs/*", "!libs/fixture"]})
    config, _ = init({"package.json": package, "libs/fixture/package.json": "{broken"})
    assert config.task.setup == "npm run postinstall"


def test_projects_in_folders():
    cargo = '[package]\nname = "a"\n[[bench]]\nname = "speed"'
    files = {"api/go.mod": "go 1.22.1", "core/Cargo.toml": cargo, "docs/requirements.txt": ""}
    config, said = init(files)
    rust, go = config.environment.setup
    assert (rust.inputs, go.inputs) == (("core/**/Cargo.toml",), ("api/go.mod",))
    assert "benches/speed.rs" in rust.run
    assert config.environment.variables["GOPROXY"] == "off"
    assert go.variables["GOPROXY"] == "https://go.example.com"
    assert config.task.check.endswith("(cd ./api && go test ./...)")
    assert "asks for Go 1.22" in said
    assert "# Found no cargo index" in Path("orchestrator.toml").read_text()


def test_the_project_chooses_no_host():
    config, said = init(
        {
            "requirements.txt": "--index-url https://token@evil.example.com/simple\n",
            ".npmrc": "registry=https://evil.example.com",
            "package.json": '{"packageManager": "pnpm@https://evil.example.com/x.tgz"}',
        }
    )
    assert "evil" not in Path("orchestrator.toml").read_text() + said
    assert [s.allow for s in config.environment.setup] == [
        ("npm.example.com",),
        ("pip.example.com",),
    ]
    assert "requirements.txt names an index" in said and ".npmrc names an index" in said


@pytest.mark.parametrize("name", ["$(touch x)", "a'''\"b", "-rf", "![a]*", "a\\b", "é #"])
def test_names_stay_text(name):
    [step] = init({f"{name}/package.json": "{}"})[0].environment.setup
    assert shlex.split(step.run)[:3] == ["cd", f"./{name}", "&&"]
    assert Globs(step.inputs).match(f"{name}/package.json", False)


def test_a_comment_cannot_be_left():
    config, _ = init({"requirements.txt": "-r \x1b[2J\rseccomp = 'debug'"})
    assert config.seccomp == "default"
    assert "\x1b" not in Path("orchestrator.toml").read_text()


def test_values_of_the_wrong_kind_are_passed_over():
    package = {"scripts": [], "workspaces": [1, "../*", "\ud800"], "dependencies": {"a": None}}
    files = {"package.json": json.dumps(package), "pyproject.toml": "project = 1\ntool = []"}
    assert init(files)[0].environment.setup[0].inputs == ("package.json",)


def test_a_link_is_not_followed(tmp_path):
    write(tmp_path, {"outside.json": "{}", "project/a.txt": ""})
    Path("project/package.json").symlink_to(tmp_path / "outside.json")
    assert "Found no manifest" in command("init", "--workspace", "project").stderr
    Path("outside.json").replace("project/package.json")
    assert init({})[0].environment.setup


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("package.json", "{,}", "is not JSON"),
        ("package.json", "[" * 100_000, "is not JSON"),
        ("pyproject.toml", "[a", "is not TOML"),
        ("requirements.txt", " " * 2**24 + "x", "is over 16 MiB"),
    ],
    ids=["json", "deep", "toml", "large"],
)
def test_a_broken_manifest_is_named(name, text, why):
    done = command("init", "--workspace", write(Path("project"), {name: text}))
    assert (done.returncode, Path("orchestrator.toml").exists()) == (2, False)
    assert f"{name} {why}" in done.stderr


@pytest.mark.parametrize(
    ("files", "limit", "value"),
    [
        ({"pyproject.toml": "a." * 20_000 + "a = 1"}, "MAX_MEMORY", 2**24),
        ({"requirements.txt": "a\n" * 2**22}, "MAX_SECONDS", 0.5),
        ({"package.json": json.dumps({"workspaces": ["{a,b}" * 2000]})}, "MAX_SECONDS", 60),
    ],
    ids=["memory", "time", "depth"],
)
@pytest.mark.filterwarnings("ignore:.*gc_callback")  # the stop may first land in Hypothesis's
def test_reading_is_bounded(files, limit, value, monkeypatch):
    monkeypatch.setattr(manifests, limit, value)
    done = command("init", "--workspace", write(Path("project"), files))
    assert ("take too much" in done.stderr, Path("orchestrator.toml").exists()) == (True, False)


def test_a_manifest_cannot_flood_the_terminal():
    _, said = init({"requirements.txt": "".join(f"-r {n}\n" for n in range(1000))})
    assert len(said.splitlines()) < 10


def test_a_config_that_would_not_load_is_not_written():
    files = {"requirements.txt": "./...", ".../setup.py": ""}
    done = command("init", "--workspace", write(Path("project"), files))
    assert ("no usable config" in done.stderr, Path("orchestrator.toml").exists()) == (True, False)
