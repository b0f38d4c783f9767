"""A task's settings, its logs, and a patch that is the agent's work alone."""

import json

import pytest

from tests.cli.in_process import command
from tests.support.agents import bash
from tests.support.projects import write

pytestmark = pytest.mark.engine

SERVER = """
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
             "serverInfo": {"name": "notes", "version": "1"}}
    tools = {"tools": [{"name": "find", "inputSchema": {"type": "object"}}]}
    if "id" in asked:
        result = hello if asked["method"] == "initialize" else tools
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.fixture
def run(cli):
    def run(*arguments):
        done = cli(*arguments, "--json")
        return json.loads(done.stdout) | {"stderr": done.stderr}

    return run


def test_set_up_and_the_check_leave_nothing_in_the_patch(script, run, tmp_path):
    files = dict.fromkeys(["by_setup", "by_agent", "by_check", "removed"], "mine\n")
    setup = (
        "python3 -m venv --without-pip .venv; mkdir node_modules fixture; rm removed; "
        "echo setup | tee by_setup node_modules/a fixture/kept fixture/edited"
    )
    work = "echo agent | tee by_agent fixture/edited new .venv/more node_modules/more"
    check = "echo check | tee junit.xml coverage by_check by_agent; rm new"
    script(bash(work), "Done")
    flags = ["--setup", setup, "--check", check, "--artifact", "junit.xml"]
    outcome = run("run", "Go", "--workspace", write(tmp_path, files), *flags)
    assert outcome["changed_files"] == ["by_agent", "fixture/edited", "new"], outcome
    with open(outcome["artifacts"]["junit.xml"]) as artifact:
        assert artifact.read() == "check\n"
    assert command("apply", "last").returncode == 0
    applied = {
        str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()
    }
    assert applied == files | dict.fromkeys(outcome["changed_files"], "agent\n")


def test_a_set_up_that_fails_leaves_no_patch(script, run):
    script("Unasked")
    outcome = run("run", "Go", "--setup", "echo half > done; sleep 2.5; echo why; exit 1")
    assert (outcome["status"], outcome["changed_files"]) == ("failed", [])
    assert outcome["output"] == "why\n"


def test_resume_inherits_the_project(script, run, tmp_path, state_folder):
    servers = {"mcpServers": {"notes": {"command": "python3", "args": ["-c", SERVER]}}}
    write(tmp_path, {"mcp.json": json.dumps(servers), "project/a": "1"})
    (config := tmp_path / "project.toml").write_text("""
        limits.memory = "900m"
        [task]
        check = "tool; cat solution"
        model = "claude-haiku-4-5"
        mcp_config = "mcp.json"
        [[environment.setup]]
        run = "mkdir -p ~/.local/bin; cd ~/.local/bin; echo 'echo $WORD' > tool; chmod +x tool"
    """)
    flags = ["--env", "WORD=a b=c", "--setup", "echo stub > solution", "--budget", "7"]
    model = script(bash("echo solved > solution"), "Done", "Again", "And again")
    first = run("run", "Go", "--workspace", tmp_path / "project", "--config", config, *flags)
    assert first["output"] == "a b=c\nsolved\n", first
    config.write_text('task.check = "echo what apply has put here"')

    second = run("resume", "last", "Go on")
    assert (second["output"], second["changed_files"]) == (first["output"], ["solution"]), second
    asked = model.requests[-1].body
    assert "haiku" in asked["model"]
    assert "mcp__notes__find" in json.dumps(asked)

    third = run("resume", "last", "Go on", "--env", "WORD=new", "--timeout", "5m")
    assert third["output"] == "new\nsolved\n"
    kept = json.loads((state_folder / "runs" / third["run_id"] / "settings.json").read_text())
    assert kept["settings"]["limits.memory"] == 900 * 2**20
    assert (kept["settings"]["limits.timeout"], kept["settings"]["budget.run_usd"]) == (300, "7.0")


def test_a_long_check_keeps_its_start_and_its_end(script, run, monkeypatch, tmp_path):
    script("Done")
    monkeypatch.setenv("ORCHESTRATOR_LIMITS_LOG", "16k")
    monkeypatch.setenv("ORCHESTRATOR_LIMITS_OUTPUT", "1m")
    monkeypatch.setenv("ORCHESTRATOR_POLICY_REDACT_VALUES", "hunter2hunter2")
    first = r"printf 'first <error> \033]52;c;x\a hunter2%s\n' hunter2"
    outcome = run("run", "Go", "--check", f"{first}; seq 500000; echo 1 failed >&2; exit 1")
    assert outcome["status"] == "check_failed"
    assert command("report", "last", "--output", tmp_path / "report.html").returncode == 0
    shown = [command(*each).stdout for each in (["logs"], ["show"])]
    for text in [
        *shown,
        (tmp_path / "report.html").read_text().replace("&lt;error&gt;", "<error>"),
    ]:
        assert r"first <error> \x1b]52;c;x\x07 [redacted]" in text
        assert "1 failed" in text
    assert "  | first <error>" in outcome["stderr"]
    assert "1 failed" in outcome["stderr"].rpartition("500000")[2]
    assert (outcome["output"][:5], outcome["output"][-16:]) == ("first", "500000\n1 failed\n")
    assert len(command("logs", "last", "check").stdout) < 17_000


def test_a_check_that_hangs_leaves_its_output(script, run):
    script(bash("echo work > work"), "Done")
    outcome = run("run", "Go", "--timeout", "8s", "--check", "printf test_slow | tee x; sleep 600")
    assert (outcome["status"], outcome["output"]) == ("timed_out", "test_slow")
    assert (command("logs", "last", "check").stdout, outcome["changed_files"]) == (
        "test_slow\n",
        ["work"],
    )
