"""A branch that is ready to merge: its message, and a further commit after `resume`."""

import pytest

from orchestrator import ConfigError, Sandbox
from tests.cli.in_process import command
from tests.delivery.project import FILES, FIX
from tests.support.agents import ask, bash
from tests.workspace.checkouts import my_git, repository, subjects
from tests.workspace.saved import edited
from tests.workspace.trees import write


@pytest.fixture
def top(home, tmp_path):
    return repository(tmp_path / "project", FILES | {"notes": "one\n"})


def message(top, branch="fix"):
    return my_git(top, "log", "-1", "--format=%B", branch).decode().strip()


async def session(script, **sandbox):
    async with Sandbox(**sandbox) as box:
        await box.exec(["sh", "-c", script])
    return box.run_id, await box.changes()


@pytest.mark.engine
@pytest.mark.parametrize(
    ("shell", "result", "expected"),
    [
        (
            "git commit -am 'Use percent' -m 'It was per mille.'; git commit --allow-empty -m Tidy",
            "Done",
            "Use percent\n\nIt was per mille.\n\nTidy",
        ),
        ("true", "Divide the tax by 100.", "Divide the tax by 100"),
        (
            "true",
            "**I divided the tax by 100.** It was 1000.",
            "I divided the tax by 100\n\n**I divided the tax by 100.** It was 1000.",
        ),
        ("true", "All done!", "Mend the tax\n\nAll done!"),
        ("true", "word " * 20, "word " * 13 + "word…\n\n" + "word " * 19 + "word"),
    ],
)
async def test_the_message_is_the_agents_own(script, top, shell, result, expected):
    script(bash(f"{FIX}; {shell}"), result)
    async with Sandbox(workspace=top) as box:
        await ask(box, "Mend the tax. It is wrong.")
    (await box.changes()).apply(branch="fix")
    assert message(top) == f"{expected}\n\nSandbox-Run: {box.run_id}"


def test_the_users_message_stays_as_it_is(top):
    changes = edited(top, {"notes": "two\n"})
    with pytest.raises(ConfigError, match="message is empty"):
        changes.apply(branch="fix", message=" ")
    with pytest.raises(ConfigError, match="--branch"):
        changes.apply(message="Note")
    changes.apply(branch="fix", message="Note it\n\nFixes #12")
    assert message(top).startswith("Note it\n\nFixes #12\n\nSandbox-Run: ")
    assert changes.apply(branch="fix") == []
    assert subjects(top) == ["Note it"]


@pytest.mark.engine
def test_review_feedback_becomes_a_further_commit(script, cli, top):
    first, second = bash(f"{FIX}; echo two >> notes"), bash("git checkout notes; echo 1 > new")
    script(first, "Divide the tax by 100", second, "Leave the notes as they were")
    assert cli("run", "Fix it", "--workspace", top).returncode == 0
    assert command("apply", "--branch", "fix").stdout.split() == ["notes", "prices.py"]
    assert cli("resume", "last", "Not the notes").returncode == 0
    assert command("apply", "--branch", "fix").stdout.split() == ["new", "notes"]
    assert subjects(top) == ["Leave the notes as they were", "Divide the tax by 100"]
    assert my_git(top, "diff", "--name-only", "main", "fix").split() == [b"new", b"prices.py"]
    assert command("apply", "--branch", "whole").returncode == 0
    assert subjects(top, "whole") == ["Divide the tax by 100"]
    assert "Leave the notes" in message(top, "whole")


@pytest.mark.engine
async def test_a_further_commit_undoes_nobodys_work(top):
    first, changes = await session(FIX, workspace=top)
    changes.apply(branch="fix")
    _, later = await session("echo 1 > new", resume=first)
    _, sibling = await session("echo 2 > other", resume=first)
    my_git(top, "worktree", "add", "../review", "fix")
    with pytest.raises(ConfigError, match="is checked out"):
        later.apply(branch="fix")
    ours = my_git(top, "rev-parse", "fix").strip().decode()
    my_git(write(top.parent / "review", {"notes": "mine"}), "commit", "-a", "--amend", "--no-edit")
    my_git(top, "worktree", "remove", "../review")
    with pytest.raises(ConfigError, match="exists already"):
        later.apply(branch="fix")
    my_git(top, "branch", "-f", "fix", ours)
    assert later.apply(branch="fix") == ["new"]
    for stale in (changes, sibling):
        with pytest.raises(ConfigError, match="exists already"):
            stale.apply(branch="fix")


@pytest.mark.engine
async def test_a_further_commit_keeps_uncommitted_edits_apart_and_can_undo_all(top):
    first, changes = await session(FIX, workspace=write(top, {"notes": "mine\n"}))
    changes.apply(branch="fix", message="One")
    second, changes = await session("echo more >> notes", resume=first)
    changes.apply(branch="fix", message="Two")
    assert subjects(top) == ["Two", "Record uncommitted edits", "One"]
    _, changes = await session("git checkout .", resume=second)
    assert changes.apply(branch="fix") == ["notes", "prices.py"]
    assert my_git(top, "diff", "main", "fix") == b""
