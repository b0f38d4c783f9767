"""`diff` and `apply` do what they are asked, and say on stderr what the user may not expect."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from orchestrator import Sandbox, SandboxConfig
from orchestrator.cli import main
from orchestrator.errors import Status
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore
from tests.support.agents import bash
from tests.workspace.checkouts import ROT13, my_git, repository, rot13
from tests.workspace.saved import edited
from tests.workspace.trees import read, write


def recorded(folder, edits, status=Status.DONE, error=None):
    """An agent's run with these changes, made with no container."""
    run = RunStore(SandboxConfig().records).begin(Principal.local(), workspace=str(folder))
    run.update(session_id="session")
    files = [] if edits is None else edited(folder, edits, run.folder).files
    run.finish(status, error=error, changed_files=files)
    return run.id


def quick_cli(*arguments, cwd="."):
    """As the fixture `cli`, but in this process."""
    with contextlib.chdir(cwd):
        done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


@pytest.mark.engine
def test_apply_after_a_failed_check_and_after_an_exec(tmp_path, cli, script):
    script(bash("echo 2 > a"), "Done")
    top = write(tmp_path, {"a": "1\n"})
    done = cli("run", "Go", "--workspace", top, "--check", "exit 7", "--json")
    run_id = json.loads(done.stdout)["run_id"]
    assert cli("exec", "--workspace", top, "true").returncode == 0

    last = cli("apply", "last", cwd=top)
    assert (last.returncode, last.stdout, read(top)) == (0, "", {"a": b"1\n"})
    assert "no agent has worked" in last.stderr and f"orchestrator apply {run_id}" in last.stderr

    applied = cli("apply", run_id, "--json")
    assert (applied.returncode, json.loads(applied.stdout)["applied"]) == (0, ["a"])
    assert "(check failed). The check exited with code 7." in applied.stderr
    assert run_id not in cli("apply", "last").stderr


@pytest.mark.engine
async def test_a_live_run_is_not_said_to_have_changed_nothing(tmp_path, cli):
    async with Sandbox(SandboxConfig(), workspace=write(tmp_path, {"a": "1\n"})) as box:
        for command in ("diff", "apply"):
            early = cli(command, box.run_id)
            assert early.returncode == 0 and "changed no files" not in early.stderr
            assert "is still running.\nIt has saved no changes yet." in early.stderr
        await box.write_file("a", b"2\n")
        await box.changes()
        later = cli("diff", box.run_id)
        assert "+2" in later.stdout and "still running.\nThese are the changes" in later.stderr
    assert cli("diff", box.run_id).stderr == ""


def test_a_run_that_was_cut_short(tmp_path):
    recorded(write(tmp_path, {"a": "1"}), {"a": "2"}, Status.TIMED_OUT, "Too \x1b[2Jslow.")
    done = quick_cli("apply", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "a\n")
    assert r"(timed out). Too \x1b[2Jslow." in done.stderr and "unfinished" in done.stderr
    recorded(tmp_path, None, Status.CRASHED)
    assert quick_cli("diff", cwd=tmp_path).stderr.endswith("(crashed).\nIt has saved no changes.\n")


def test_a_good_run_has_no_caveat_unless_it_is_another_projects(tmp_path):
    here, there = write(tmp_path / "here", {}), write(tmp_path / "there", {"a": "1"})
    recorded(there, {"a": "2"})
    assert f"is {there}." in quick_cli("diff", cwd=here).stderr
    assert quick_cli("apply", cwd=there).stderr == "Applied 1 file.\n"


def test_a_caveat_that_cannot_be_worked_out_stops_nothing(tmp_path):
    recorded(write(tmp_path / "top", {"a": "1\n"}), {"a": "2\n"})
    line = ["sh", "-c", 'rmdir "$PWD" && "$0" -m orchestrator apply', sys.executable]
    done = subprocess.run(line, cwd=write(tmp_path / "gone", {}), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "a\n"), done.stderr


@pytest.mark.parametrize("start", ["", "services/my mail's"])
def test_the_patch_of_a_subfolder_comes_with_its_command(tmp_path, home, start):
    files = {"services/my mail's/a": "1\n", "a": "1\n"}
    top = repository(tmp_path, files, {"core.autocrlf": "true"})
    mail = top / "services/my mail's"
    recorded(mail, {"a": "2\r\n", "new": "3\r\n"})
    command = quick_cli("diff", cwd=top).stderr.partition("Use: ")[2]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        command, shell=True, check=True, cwd=top / start, env=os.environ | {"PATH": path}
    )
    assert read(mail) == {"a": b"2\r\n", "new": b"3\r\n"}
    assert (top / "a").read_bytes() == b"1\r\n"


def test_a_filtered_file_by_the_command_line(tmp_path, home):
    settings = {"filter.crypt.clean": ROT13, "filter.crypt.smudge": ROT13}
    top = repository(tmp_path, {".gitattributes": "vault/* filter=crypt\n"}, settings)
    run_id = recorded(top, {"vault/key": "secret\n"})
    assert f"garble it. Use: orchestrator apply {run_id}" in quick_cli("diff").stderr
    assert quick_cli("apply", "--branch", "fix").returncode == 2
    assert quick_cli("apply", "--branch", "fix", "--trust-filters").returncode == 0
    assert my_git(top, "cat-file", "blob", "fix:vault/key") == rot13("secret\n")
