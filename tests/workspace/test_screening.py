"""What is held back, and that the flag takes it."""

import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.guard.files import links
from orchestrator.workspace.inbound.source import Source
from tests.workspace.saved import edited
from tests.workspace.trees import Link, changed, checkout, configured, git, opened, read, write

pytestmark = pytest.mark.usefixtures("no_fsync")

# What the user has, what the sandbox does, and which of that is held.
CASES = {
    "by name, deletions too": ({".vimrc": "1"}, {".vimrc": None, ".mcp.json": ""}, None),
    "absolute link": ({}, {"l": Link("/etc/passwd")}, None),
    "climbing link": ({}, {"a/l": Link("../../x"), "a/fine": Link("../ok")}, ["a/l"]),
    "link loop": ({}, {"a": Link("b"), "b": Link("a")}, None),
    "out through a new link": ({}, {"a": Link("."), "b": Link("a/..")}, ["b"]),
    "out through an old link": ({"a": Link("/etc")}, {"b": Link("a/passwd")}, None),
    "out on macOS": ({"a": Link(".")}, {"b": Link("A/..")}, None),
    "an old link sent out": ({"b": Link("a/..")}, {"a": Link(".")}, None),
    "out once a link is held": (
        {"d/.vimrc": Link(".")},
        {"d/.vimrc": Link("x/y"), "b": Link("d/.vimrc/../..")},
        None,
    ),
    "link into .git": ({}, {"hooks": Link(".git/hooks")}, None),
    "link to a secret": ({".env": "x", "id_rsa": "x"}, {"page.html": Link("id_rsa")}, None),
    "to a secret by an invisible name": (
        {"keys/id_rsa": "x"},
        {"\u200c": Link("keys"), "page.html": Link("./\u200c/id_rsa")},
        ["page.html"],
    ),
    "link for a held folder": ({}, {".github": Link("ci"), "ci/workflows/x": ""}, [".github"]),
    "behind a held link": ({".husky": Link("hooks"), "hooks/a": "1"}, {"hooks/a": "2"}, None),
    "behind a link behind a held link": (
        {".husky": Link("hooks"), "hooks/a": Link("../check"), "check": "1"},
        {"check": "2"},
        None,
    ),
    "behind a withheld link": ({".envrc": Link("tools/env")}, {"tools/env": ""}, None),
    "behind an ignored link": (
        {".gitignore": ".claude", ".claude": Link("agent"), "agent/a": "1"},
        {"agent/a": "2"},
        None,
    ),
    "in an ignored folder": (
        {".venv/.gitignore": "*", ".venv/bin/python": ""},
        {".venv/bin/git": ""},
        None,
    ),
    "bare repository": (
        {},
        dict.fromkeys(["r/HEAD", "r/refs/x", "r/objects/x", "r/config"], ""),
        None,
    ),
    "edited bare repository": ({"r/HEAD": "", "r/refs/x": ""}, {"r/config": ""}, None),
    "not a repository": ({}, {"head/a": "", "refs/a": "", "config": ""}, []),
    "case collision": ({"README": "1"}, {"readme": "2"}, None),
    "Unicode collision": ({}, {"caf\u00e9": "1", "cafe\u0301": "2"}, None),
    "link and folder collide": ({"a": Link("b")}, {"A/x": ""}, None),
    "rename by case": ({"README": "1"}, {"README": None, "readme": "1"}, []),
    "file for a held one's folder": ({"a/.vimrc": "1"}, {"a/.vimrc": None, "a": ""}, None),
}


@pytest.mark.parametrize("case", CASES)
async def test_held_changes_need_the_flag(tmp_path, case):
    start, edits, held = CASES[case]
    held = list(edits) if held is None else held
    before = read(write(tmp_path / "host", start))
    changes = await changed(tmp_path / "host", {**edits, "plain": "x\n"})
    assert sorted(changes.held) == sorted(held)
    assert changes.patch.count("diff --git") == len(edits) - len(held) + 1

    changes.apply()
    after = read(tmp_path / "host")
    assert after["plain"] == b"x\n"
    assert [after.get(path) for path in held] == [before.get(path) for path in held]

    changes.apply(include_held=True)
    expected = write(write(tmp_path / "expected", start), {**edits, "plain": "x\n"})
    assert read(tmp_path / "host") == read(expected)


async def test_a_file_that_the_sandbox_never_saw_is_never_overwritten(tmp_path):
    mine = {"id_rsa": b"mine", "notes.log": b"mine"}
    write(tmp_path, {**mine, ".gitignore": "*.log\n"})
    changes = await changed(tmp_path, {"id_rsa": "x", "notes.log": "x", ".gitignore": ""})
    assert changes.held.keys() == mine.keys()
    assert changes.apply() == [".gitignore"]
    with pytest.raises(OrchestratorError, match=r"id_rsa \(you have a different file"):
        changes.apply(include_held=True)
    assert read(tmp_path) == {**mine, ".gitignore": b""}


@pytest.mark.parametrize("workspace", ["", "app"])
@pytest.mark.parametrize("how", ["not at all", "link", "absolute link", "folder link", "setting"])
def test_scripts_that_are_installed_as_git_hooks_are_held(tmp_path, how, workspace):
    script = "app/scripts/pre-commit"
    checkout(tmp_path, {script: "1"})
    installed = {
        "link": {".git/hooks/pre-commit": Link(f"../../{script}")},
        "absolute link": {".git/hooks/pre-commit": Link(str(tmp_path / script))},
        "folder link": {".git/hooks": Link("../app/scripts")},
    }
    write(tmp_path, installed.get(how, {}))
    if how == "setting":
        git(tmp_path, "config", "core.hooksPath", "./app/scripts/")
    path = script.removeprefix(f"{workspace}/")
    changes = edited(tmp_path / workspace, {path: "2", "plain": ""})
    changes.apply()
    assert list(changes.held) == ([] if how == "not at all" else [path])
    assert (tmp_path / script).read_text() == ("2" if how == "not at all" else "1")


@pytest.mark.parametrize("how", ["global", "top", "link in the path", "by an alias", "include"])
def test_other_ways_in_which_git_is_led_to_a_file(tmp_path, monkeypatch, how):
    path = "pre-commit" if how == "top" else "scripts/pre-commit"
    top = checkout(tmp_path / "top", {path: ""})
    if how == "global":
        write(tmp_path, {"config": "[core]\nhooksPath = scripts\n"})
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    elif how == "top":
        git(top, "config", "core.hooksPath", ".")
    elif how == "link in the path":
        write(tmp_path, {"hooks/pre-commit": Link(str(top / path))})
        git(top, "config", "core.hooksPath", tmp_path / "hooks")
    elif how == "by an alias":
        write(tmp_path, {"alias": Link("top")})
        write(top, {".git/hooks/pre-commit": Link(str(tmp_path / "alias" / path))})
    else:
        git(top, "config", "include.path", f"../{path}")
    assert list(edited(top, {path: "2"}).held) == [path]


async def test_a_bare_repository_with_nothing_in_it_is_held(tmp_path):
    git(tmp_path, "init", "-q", "--bare", "remote")
    changes = await changed(tmp_path, {"remote/config": ""}, include=["remote"])
    assert list(changes.held) == ["remote/config"]


def test_links_from_two_applies_cannot_add_up_to_a_way_out(tmp_path):
    for changes in [edited(tmp_path, e) for e in ({"a": Link(".")}, {"b": Link("a/..")})]:
        changes.apply()
    assert read(tmp_path) == {"a": Link(".")}


@pytest.mark.parametrize("path", [".mcp.json", "hooks/pre-commit"])
async def test_undoing_a_held_change_needs_the_flag_too(tmp_path, path):
    async with opened(write(tmp_path, {path: "lax", ".husky": Link("hooks")})) as first:
        (await first.save({path: "strict"})).apply(include_held=True)
    async with opened(Source.saved(first.run_folder, configured())) as second:
        changes = await second.save({path: "lax"})
    assert changes.apply() == []
    assert changes.apply(include_held=True) == [path]
    assert read(tmp_path)[path] == b"lax"


async def test_a_flood_of_links_is_held_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKS", 2)
    async with opened(tmp_path) as box:
        assert not (await box.save({"a": Link("x"), "b": Link("x"), "x": ""})).held
        assert list((await box.save({"c": Link("x")})).held) == ["a", "b", "c"]
