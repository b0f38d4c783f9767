"""What the commands say when they did as they were told, which may not be what was meant."""

import json

import pytest

from orchestrator import Sandbox
from tests.cli.in_process import command
from tests.support.agents import ask, bash

ADVICE = "With no --workspace"


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "shop/.git").mkdir(parents=True)
    (tmp_path / "shop/tests/app").mkdir(parents=True)
    return tmp_path / "shop"


@pytest.mark.engine
def test_a_run_in_a_repository_with_no_workspace_is_told_first(script, cli, repository):
    script(bash("touch made"), "Done")
    done = cli("run", "Go", cwd=repository / "tests/app")
    assert done.returncode == 0
    assert done.stderr.index("repository: --workspace ../..") < done.stderr.index("Bash touch")
    assert done.stderr.endswith(" --to DIR\n")


@pytest.mark.engine
def test_so_are_exec_and_batch(script, cli, repository):
    script("Done")
    (repository / "tasks.jsonl").write_text('{"id": "a", "prompt": "Go"}')
    assert 'no "workspace"' in cli("batch", "tasks.jsonl", cwd=repository).stderr
    assert ADVICE in cli("exec", "ls", cwd=repository).stderr
    assert cli("exec", "ls", cwd=repository.parent).stderr == ""
    assert cli("exec", "--workspace", "tests", "ls", cwd=repository).stderr == ""


@pytest.mark.engine
def test_exec_says_where_its_changes_are(cli, tmp_path):
    done = cli("exec", "--workspace", tmp_path, "touch", "made")
    assert "Changed in the sandbox (1): made\nNext: orchestrator diff " in done.stderr


@pytest.mark.engine
def test_include_adds_to_the_setting(cli, tmp_path):
    for name in ("a", "b", "c", "d"):
        (tmp_path / name).mkdir()
        (tmp_path / name / ".env").write_text(f"PASSWORD={name}\n")
    (config := tmp_path / "config.toml").write_text('workspace.include = ["a/.env"]')
    flags = ["--config", config, "--include", "b/.env", "--include", "./c/.e*"]
    done = cli("exec", "--workspace", tmp_path, *flags, "sh", "-c", "cat */.env")
    assert done.stdout == "PASSWORD=a\nPASSWORD=b\nPASSWORD=c\n"
    assert "d/.env" in done.stderr


@pytest.mark.parametrize("line", ["run Go", "resume last Go", "exec", "batch x", "spawn x"])
def test_each_command_that_starts_a_sandbox_checks_include(line):
    name, *rest = line.split()
    done = command(name, "--include", "../.env", *(rest or ["true"]))
    assert done.returncode == 2
    assert "'../.env' names nothing in the workspace" in done.stderr


@pytest.mark.engine
async def test_each_row_of_runs_says_what_it_was_for_and_where(script, cli, tmp_path, monkeypatch):
    script("One", "Two", "Three")
    monkeypatch.setenv("HOME", str(tmp_path))
    (shop := tmp_path / "shop").mkdir()
    cli("run", "Fix it", "--workspace", shop)
    resumed = cli("resume", "last", "Explain it", "--include", ".env")
    assert "--include copies none in" in resumed.stderr
    async with Sandbox(resume="last") as box:
        await ask(box, "From a program")
    cli("exec", "echo", "a b")
    cli("run", "Never asked", "--setup", "false")
    cli("run", "Never started", "--runtime", "absent")

    header, *rows = command("runs").stdout.splitlines()
    assert header.split()[-2:] == ["WORKSPACE", "PROMPT"]
    listed = json.loads(command("runs", "--json").stdout)
    folder, prompt = header.index("WORKSPACE"), header.index("PROMPT")
    cells = [[row[folder:prompt].strip(), row[prompt:]] for row in rows]
    assert cells[0][1].startswith(f"({listed[0]['error'][:20]}")
    assert cells[1:] == [
        ["", "Never asked"],
        ["", "$ echo 'a b'"],
        ["~/shop", f"(resumes {listed[4]['run_id'][:6]}) From a program"],
        ["~/shop", f"(resumes {listed[5]['run_id'][:6]}) Explain it"],
        ["~/shop", "Fix it"],
    ]
    assert [(run["prompt"], run["command"]) for run in listed[2:4]] == [
        (None, "echo 'a b'"),
        ("From a program", None),
    ]
