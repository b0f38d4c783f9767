"""`run` and `exec`, as a user meets them."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

from orchestrator.testing import Failure, Reply
from tests.cli.in_process import command
from tests.support.agents import bash

COMMAND = [sys.executable, "-m", "orchestrator"]


@pytest.mark.engine
def test_a_task_from_set_up_to_apply(script, cli, tmp_path):
    model = script(bash("cat seed > out.txt; mkdir dist; echo w > dist/a.whl"), "All done")
    (workspace := tmp_path / "mon projet é").mkdir()
    (workspace / ".gitignore").write_text("seed\ndist\n")
    (workspace / ".env").write_text("PASSWORD=hunter2")
    flags = ["--setup", "echo grown > seed", "--check", "grep grown out.txt", "--artifact=dist/*"]
    done = cli("run", "-", "--workspace", workspace, *flags, input="\ufeffGrow it\n")
    assert (done.returncode, done.stdout) == (0, "All done\n"), done.stderr
    assert "Grow it" in model.requests[0].prompt
    for shown in ("Bash cat seed", "1 tool call, $0.00", ".env", "Changed (1): out.txt", "a.whl"):
        assert shown in done.stderr
    assert "\x1b" not in done.stderr
    assert not (workspace / "out.txt").exists()
    assert "+grown" in command("diff", "last").stdout
    assert command("apply", "last").returncode == 0
    assert (workspace / "out.txt").read_text() == "grown\n"


@pytest.mark.engine
@pytest.mark.parametrize(
    ("step", "flags", "code", "status"),
    [
        ("Done", [], 0, "done"),
        ("Done", ["--check", "exit 5"], 1, "check_failed"),
        ("Done", ["--setup", "exit 5"], 1, "failed"),
        (Failure(400, times=9), [], 1, "failed"),
    ],
)
def test_json_gives_one_object_however_the_run_ends(script, cli, step, flags, code, status):
    script(step)
    done = cli("run", "Go", "--json", *flags)
    outcome = json.loads(done.stdout)
    assert (done.returncode, outcome["status"]) == (code, status)
    assert outcome.keys() >= {"run_id", "status", "result", "cost_usd", "changed_files"}
    assert json.loads(command("show", outcome["run_id"], "--json").stdout)["status"] == status


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variables", "flags", "code", "mend"),
    [
        ({"DOCKER_HOST": "unix:///no/such.sock"}, [], 3, "DOCKER_HOST"),
        ({}, ["--image", "127.0.0.1:9/absent"], 2, "image build"),
        ({}, ["--runtime", "absent"], 2, "runc"),
        ({"ANTHROPIC_API_KEY": ""}, [], 2, "ANTHROPIC_API_KEY"),
        ({}, ["--workspace", "/no/such/folder"], 2, "workspace"),
        ({}, ["--allow-host", "not a host"], 2, "network.allow"),
    ],
)
def test_what_is_missing_gets_one_line_with_the_mend(script, variables, flags, code, mend):
    script("Done")
    done = command("run", "Go", *flags, env=variables)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (code, "")
    assert line.startswith("error: ")
    assert mend in line


@pytest.mark.engine
def test_ctrl_c_keeps_the_work(script):
    model = script(bash("echo kept > made"), Reply(["Never"], delay=170))
    line = [*COMMAND, "run", "Go", "--json"]
    with subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        while len(model.requests) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        outcome = json.load(process.stdout)
    assert (process.returncode, outcome["status"]) == (130, "interrupted")
    assert "+kept" in command("diff", "last").stdout


@pytest.mark.engine
@pytest.mark.parametrize(("answer", "changed"), [(b"y\n", ["made"]), (b"\n", [])])
def test_a_terminal_is_asked_about_the_exact_call(script, tmp_path, answer, changed):
    script(bash("touch made # \u202ehidden"), "Done")
    (config := tmp_path / "c.toml").write_text('[[policy.rules]]\ntool = "Bash"\ndecision = "ask"')
    ours, theirs = pty.openpty()
    line = [*COMMAND, "run", "Go", "--json", "--config", config]
    with subprocess.Popen(line, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as process:
        shown = b""
        while process.poll() is None:
            if select.select([ours], [], [], 0.05)[0]:
                shown += (data := os.read(ours, 2**16))
                if b"[y/N]" in data:
                    os.write(ours, answer)
        assert json.load(process.stdout)["changed_files"] == changed
    os.close(ours), os.close(theirs)
    assert rb'"command": "touch made # \u202ehidden"' in shown
    assert b"Warning" not in shown


@pytest.mark.engine
def test_exec_is_a_filter_with_the_commands_exit_code(cli):
    data = bytes(range(256)) * 4096
    done = cli("exec", "--", "sh", "-c", "cat; echo oops >&2; exit 42", input=data)
    assert (done.returncode, done.stdout, done.stderr) == (42, data, b"oops\n")


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "doctor" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"pydantic", "sqlalchemy", "docker", "claude_agent_sdk", "rich"}


def test_the_shell_can_complete_commands():
    asked = {"_ORCHESTRATOR_COMPLETE": "bash_complete", "COMP_WORDS": "o doc", "COMP_CWORD": "1"}
    assert command(env=asked).stdout.strip() == "plain,doctor"
