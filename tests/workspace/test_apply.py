"""Applying to a folder that the user has gone on working in, and to a branch."""

import os
from contextlib import nullcontext

import pytest

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.store import disk
from orchestrator.workspace.delivery import recovery, transaction
from orchestrator.workspace.inbound.source import Source
from tests.workspace.saved import edited
from tests.workspace.trees import (
    Link,
    Program,
    checkout,
    configured,
    git,
    opened,
    read,
    write,
)

pytestmark = pytest.mark.usefixtures("no_fsync")

TEXT = "".join(f"{number}\n" for number in range(1, 10))


def test_edits_to_other_lines_and_to_the_mode_are_merged(tmp_path):
    write(tmp_path, {"a": TEXT, "b": b"\0old"})
    changes = edited(tmp_path, {"a": TEXT.replace("1", "one"), "b": b"\0new"})
    write(tmp_path, {"a": TEXT.replace("9", "nine"), "b": Program(b"\0old")})
    (tmp_path / "a").chmod(0o600)
    assert not changes.applied
    assert changes.apply() == ["a", "b"]
    merged = TEXT.replace("1", "one").replace("9", "nine").encode()
    assert read(tmp_path) == {"a": merged, "b": Program(b"\0new")}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
    assert changes.applied
    assert changes.apply() == []


@pytest.mark.parametrize(
    ("theirs", "yours", "why"),
    [
        ({"a": "theirs\n"}, {"a": "yours\n"}, "a .both changed the same lines"),
        ({"a": b"\0theirs"}, {"a": "yours\n"}, "binary"),
        ({"a": "theirs\n"}, {"a": None}, "you have deleted it"),
        ({"a": None}, {"a": "yours\n"}, "you have edited it"),
        ({"a": "theirs\n"}, {"a": Link("ok")}, "link"),
        ({"new": "theirs"}, {"new": "yours"}, "different file"),
        ({"new/x": ""}, {"new": ""}, "new is in the way"),
        ({"new": ""}, {"new/x": ""}, "new/x is in the way"),
    ],
)
def test_a_conflict_is_named_and_nothing_changes(tmp_path, theirs, yours, why):
    changes = edited(write(tmp_path, {"a": "base\n", "ok": "1"}), {**theirs, "ok": "2"})
    before = read(write(tmp_path, yours))
    with pytest.raises(OrchestratorError, match=why):
        changes.apply()
    assert read(tmp_path) == before
    assert not changes.applied


def test_nothing_is_written_through_a_link(tmp_path):
    top, outside = write(tmp_path / "top", {"a": "1"}), write(tmp_path / "outside", {})
    changes = edited(top, {"a": "2", "folder/new": ""})
    os.link(top / "a", outside / "a")
    with pytest.raises(OrchestratorError, match="folder is in the way"):
        changes.apply(to=write(top, {"folder": Link(str(outside))}))
    changes.apply(to=write(top, {"folder": None}))
    assert read(top) == {"a": b"2", "folder/new": b""}
    assert read(outside) == {"a": b"1"}


@pytest.mark.parametrize("moment", ["carry_out", "swap"])
@pytest.mark.parametrize("interference", ["link", "edit", "file in a folder that goes"])
def test_a_change_made_while_applying_is_respected(tmp_path, monkeypatch, interference, moment):
    top, outside = write(tmp_path / "top", {"a": "1", "b/x": ""}), write(tmp_path / "outside", {})
    changes = edited(top, {"a": "2", "b/x": None, "b": "", "folder/new": ""})
    path, edits = {
        "link": ("folder", {"folder": Link(str(outside))}),
        "edit": ("a", {"a": b"edited"}),
        "file in a folder that goes": ("b", {"b/mine": b""}),
    }[interference]
    real, to_make = getattr(transaction, moment), [edits]

    def interfered_with(*arguments):
        if to_make and (moment == "carry_out" or arguments[-1] == path):
            write(top, to_make.pop())
        return real(*arguments)

    monkeypatch.setattr(transaction, moment, interfered_with)
    with pytest.raises(OrchestratorError, match=f"Nothing was applied: .* just now at {path}"):
        changes.apply()
    assert read(top) == {"a": b"1", "b/x": b"", **edits}
    assert not os.listdir(outside)


async def test_apply_then_resume_then_apply_again(tmp_path):
    async with opened(write(tmp_path, {"a": TEXT, "b": "old"})) as first:
        edits = {"a": TEXT.replace("1", "one"), "b": "new", "draft": "", "c": "1", "d": "1"}
        (await first.save(edits)).apply()
    write(tmp_path, {"a": TEXT.replace("1", "one").replace("9", "nine"), "d": "mine"})
    async with opened(Source.saved(first.run_folder, configured())) as second:
        edits = {"a": TEXT.replace("1", "uno"), "b": "old", "draft": None, "c": "2"}
        (await second.save(edits)).apply()
    merged = TEXT.replace("1", "uno").replace("9", "nine").encode()
    assert read(tmp_path) == {"a": merged, "b": b"old", "c": b"2", "d": b"mine"}


def test_a_branch_gets_the_changes_and_runs_nothing(tmp_path):
    top, marker = checkout(tmp_path / "top", {"a": "1", "b": "1", "c/d": ""}), tmp_path / "ran"
    changes = edited(top, {"a": Program(b"2"), "b": None, "b/x": "", ".envrc": ""})
    program = Program(f"#!/bin/sh\ntouch {marker}\n".encode())
    hooks = ["reference-transaction", "post-index-change", "pre-commit", "post-commit"]
    write(top, {f".git/hooks/{hook}": program for hook in hooks})
    write(top, {".git/info/attributes": "c/d filter=x\n"})
    for key in ("core.fsmonitor", "filter.x.clean", "gpg.program"):
        git(top, "config", key, top / ".git/hooks/pre-commit")
    git(top, "config", "commit.gpgSign", "true")
    before = read(top), (top / ".git/index").read_bytes()

    changes.apply(branch="agent/fix")
    assert not marker.exists()
    assert (read(top), (top / ".git/index").read_bytes()) == before
    assert (
        git(top, "diff-tree", "-r", "--name-status", "main", "agent/fix") == "M\ta\nD\tb\nA\tb/x\n"
    )
    assert git(top, "rev-parse", "agent/fix~") == git(top, "rev-parse", "HEAD")
    git(top, "fsck", "--full")
    git(top, "branch", "other")
    assert marker.exists()


def test_a_branch_keeps_uncommitted_edits_apart_and_later_commits_out(tmp_path):
    top = checkout(tmp_path / "top", {"app/a": "1\n", "app/b": "1\n", "other": ""})
    git(top, "worktree", "add", "-q", "-b", "work", tmp_path / "linked")
    app = write(tmp_path / "linked/app", {"a": "dirty\n", "b": "dirty\n"})
    changes = edited(app, {"a": "fixed\n"})
    git(app, "commit", "-qam", "Later")
    git(top, "pack-refs", "--all")
    changes.apply(branch="fix")
    assert git(top, "log", "--format=%s", "fix~") == "Record uncommitted edits\nFirst\n"
    assert "-dirty\n+fixed\n" in git(top, "show", "fix")
    assert git(top, "diff", "--name-only", "main", "fix") == "app/a\n"


def test_a_branch_in_a_repository_with_no_commit(tmp_path):
    git(tmp_path, "init", "-q")
    edited(tmp_path, {"a": "1"}).apply(branch="first")
    assert git(tmp_path, "show", "first:a") == "1"


def test_a_branch_for_files_that_came_from_no_commit_starts_at_head(tmp_path):
    changes = edited(None, {"new": ""})
    changes.apply(to=checkout(tmp_path, {"a": "1"}), branch="fix")
    assert git(tmp_path, "diff", "--name-status", "main", "fix") == "A\tnew\n"


def test_what_a_branch_refuses(tmp_path):
    changes = edited(write(tmp_path, {"a": "1"}), {"a": "2"})
    with pytest.raises(ConfigError, match="not in a git repository"):
        changes.apply(branch="fix")
    checkout(tmp_path, {})
    for name in ("main", "../x", "--force", "a b", "", "HEAD"):
        with pytest.raises(ConfigError, match="hoose another"):
            changes.apply(branch=name)
    checkout(tmp_path / "inner", {"b": "1"})
    with pytest.raises(ConfigError, match="submodule"):
        edited(tmp_path, {"inner/b": "2"}).apply(branch="fix")
    assert git(tmp_path, "branch") == "* main\n"


def test_a_branch_never_deletes_a_file_that_the_sandbox_was_not_given(tmp_path):
    checkout(tmp_path, {"conf/.env": "TOKEN=1", "conf/a": "", "docs/a": ""})
    with pytest.raises(ConfigError, match=r"would delete conf/\.env"):
        edited(tmp_path, {"conf/a": None, "conf": "file"}).apply(branch="fix")
    edited(tmp_path, {"docs/a": None, "docs": "file"}).apply(branch="fix")
    assert git(tmp_path, "diff", "--name-only", "main", "fix") == "docs\ndocs/a\n"


@pytest.mark.parametrize("step", ["shutil.rmtree", "orchestrator.store.versioned.write"])
def test_a_fault_after_the_files_are_in_place_is_a_warning(tmp_path, caplog, step):
    changes = edited(write(tmp_path, {"a": "1"}), {"a": "2"})

    def fail(*_, **__):
        with disk.storing() if "versioned" in step else nullcontext():
            raise OSError(5, "Broken disk")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, fail)
        assert changes.apply() == ["a"]
    assert (tmp_path / "a").read_text() == "2"
    assert "Broken disk" in caplog.text
    recovery.recover()
    assert changes.applied
