"""What the released commit stores opens whole. That commit is taken from git and really run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import sdk
from orchestrator.backends.docker import image
from tests.records.damage import command
from tests.support.agents import bash
from tests.workspace.trees import git

pytestmark = pytest.mark.engine

RELEASED = "d407fc8"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def released(tmp_path):
    """`released(*args)` runs the released command, and gives its stdout."""
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip("this copy of the project has no history")
    (source := tmp_path / "released").mkdir()
    subprocess.run(["tar", "x"], cwd=source, input=archive.stdout, check=True)

    def run(*arguments):
        # Python puts the current folder first on its path.
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        variables = os.environ | {"ORCHESTRATOR_IMAGE": image.default_name()}
        return subprocess.check_output(command, cwd=source, env=variables, text=True, input="")

    assert "--attach" not in run("run", "--help")
    return run


def test_settings_runs_and_batch_results(released, script, cli, tmp_path):
    def now(*arguments):
        done = cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    model = script(bash("echo two >> notes"), "One", bash("cat notes"), "Two")
    (repo := tmp_path / "repo").mkdir()
    (repo / "notes").write_text("one\n")
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(repo, *step)
    (tasks := tmp_path / "tasks.jsonl").write_text('{"id": "a", "prompt": "Batch"}\n')
    released("init")
    released("batch", tasks)
    run = json.loads(released("run", "Add a line", "--workspace", repo, "--json"))["run_id"]
    patch, spend = released("diff", run), released("spend", "--json")

    assert "+two" in patch
    assert (now("diff", run), now("spend", "--json")) == (patch, spend)
    now("audit", "verify", run)
    assert "Add a line" in now("runs")
    [session] = sdk.list_sessions(str(repo))
    assert len(sdk.get_session_messages(session.session_id)) == 4
    asked = len(model.requests)
    now("batch", tasks)
    assert len(model.requests) == asked  # its results file shows the task as finished
    assert now("resume", run, "Show it").strip() == "Two"
    assert model.requests[-1].tool_results[-1] == "one\ntwo"
    now("apply", run, "--branch", "agent")
    assert git(repo, "show", "agent:notes").split() == ["one", "two"]
    git(tmp_path, "clone", "--bare", "--single-branch", repo, "remote.git")
    now("push", run, "--branch", "pushed", "--remote", tmp_path / "remote.git")
    assert git(tmp_path / "remote.git", "show", "pushed:notes").split() == ["one", "two"]
    (tmp_path / "receipt").write_text(now("receipt", run))
    (tmp_path / "patch").write_text(patch)
    assert "runc" in now("receipt", "verify", tmp_path / "receipt", "--patch", tmp_path / "patch")


def test_its_state_is_guarded_and_can_be_rebuilt(released, script, state_folder, tmp_path):
    script(bash("echo two >> notes"), "One")
    (repo := tmp_path / "repo").mkdir()
    run = json.loads(released("run", "Add a line", "--workspace", repo, "--json"))["run_id"]
    patch, spend = released("diff", run), released("spend", "--json")

    (state_folder / "records.db").write_bytes(b"")
    assert command("runs").says_what_to_do
    assert "deleted by hand or by an earlier release" in command("rebuild").out
    assert command("spend").says_what_to_do
    assert command("rebuild", "--accept-loss").code == 0
    assert (command("diff", run).out, command("spend", "--json").out) == (patch, spend)
    assert len(sdk.list_sessions(str(repo))) == 1

    save = state_folder / "runs" / run / "workspace/save.json"
    save.write_text(json.dumps(json.loads(save.read_text()) | {"changes": {}}))
    assert "not those that its trail sealed" in command("apply", run).error
    save.unlink()
    assert "is missing" in command("apply", run, "--unverified").error
