"""What a command waits for as it starts: few imports, and the rest side by side."""

import gc
import json
import signal
import subprocess
import sys
import time

import anyio
import pytest

from orchestrator import Principal, SandboxConfig, Status
from orchestrator.agent.options.fields import command_for
from orchestrator.config.records import RecordsSettings
from orchestrator.records.runs import RunStore
from orchestrator.run import task
from orchestrator.run.container import BootedContainer
from orchestrator.run.plan import RunRequest
from tests.cli.in_process import command
from tests.proof.leaks import on_engine
from tests.support.agents import bash

SLOW = {"sqlalchemy", "alembic", "claude_agent_sdk", "rich", "anyio", "httpx2", "opentelemetry"}
SLOW |= {"re2", "pathspec", "orchestrator.config.root"}
# A credential command that ends when its test says so, with a key or without.
LOGIN = 'until [ -s "$0" ] || [ ! -e "$0" ]; do sleep 0.02; done; grep key "$0"'


def wait_until(condition):
    deadline = time.monotonic() + 50
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def imported_by(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.engine
def test_looking_at_a_run_imports_nothing_slow(script, tmp_path):
    script(bash("echo new > made"), "Done")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert command("run", "Make it", "--workspace", tmp_path).returncode == 0
    for name, shown in {"runs": "Make it", "show": "made", "diff": "+new"}.items():
        printed, imported = imported_by(name)
        assert shown in printed
        assert "sqlite3" in imported
        assert not imported & SLOW


@pytest.mark.parametrize("name", ["runs", "show", "diff"])
@pytest.mark.parametrize("source", ["flag", "named", "own", "variable"])
def test_looking_at_a_run_checks_every_setting(name, source, state_folder):
    RunStore(RecordsSettings()).begin(Principal(user="ada")).finish(Status.FAILED)
    assert command(name).returncode == 0
    file = state_folder / ("config/orchestrator/config.toml" if source == "own" else "other.toml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text('[limits]\nmemory = "lots"')
    variables = {
        "named": {"ORCHESTRATOR_CONFIG": str(file)},
        "variable": {"ORCHESTRATOR_LIMITS_MEMORY": "lots"},
    }
    done = command(name, *["--config", file] * (source == "flag"), env=variables.get(source))
    assert (done.returncode, "limits.memory" in done.stderr) == (2, True)
    assert gc.isenabled()


@pytest.mark.parametrize("agent", [{}, {"can_use_tool": print}])
@pytest.mark.parametrize("settings", [{}, {"model": "sonnet", "max_turns": 3}])
def test_the_command_that_is_foreseen_is_the_sdks(settings, agent, tmp_path):
    config = SandboxConfig(task=settings)
    foreseen = task.foreseen(RunRequest(config, tmp_path), can_use_tool=bool(agent))
    assert foreseen == command_for(task.unattended(config.task, **agent), tmp_path, config)


@pytest.mark.engine
@pytest.mark.parametrize("right", [True, False])
def test_the_binary_starts_before_the_sdk_is_in_and_works_only_if_it_is_the_one_wanted(
    script, tmp_path, monkeypatch, right
):
    model, spawned = script("Done"), []
    spawn, unattended = BootedContainer._spawn, task.unattended

    async def noted(container, command, more):
        spawned.append(command)
        return await spawn(container, command, more)

    def late(settings):
        wait_until(lambda: spawned)
        return unattended(settings if right else settings.model_copy(update={"model": "haiku"}))

    monkeypatch.setattr(BootedContainer, "_spawn", noted)
    monkeypatch.setattr(task, "unattended", late)
    (tmp_path / "CLAUDE.md").write_text("Mind the gap.")
    assert command("run", "Go", "--model", "sonnet", "--workspace", tmp_path).returncode == 0
    (request,) = model.requests
    assert len(spawned) == (1 if right else 2)
    assert ("sonnet" if right else "haiku") in request.body["model"]
    assert "Mind the gap." in str(request.body)
    assert gc.isenabled()


def containers_of(process):
    return anyio.run(on_engine, process.pid)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("ending", "status"), [("key", "done"), ("none", "misconfigured"), (None, "interrupted")]
)
def test_the_container_starts_while_a_login_is_fetched(script, tmp_path, ending, status):
    model = script("Done")
    (answer := tmp_path / "answer").touch()
    login = json.dumps(["/bin/sh", "-c", LOGIN, str(answer)])
    (config := tmp_path / "c.toml").write_text(f"gateway.credential.command = {login}")
    line = [sys.executable, "-m", "orchestrator", "run", "Go", "--json", "--config", config]
    with subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        wait_until(lambda: containers_of(process))
        if ending:
            answer.write_text(ending)
        else:
            process.send_signal(signal.SIGINT)
        outcome = json.load(process.stdout)
    answer.unlink()
    assert outcome["status"] == RunStore(RecordsSettings()).find("last").status == status
    assert ("gateway.credential" in (outcome["error"] or "")) == (ending == "none")
    assert len(model.requests) == (ending == "key")
    wait_until(lambda: not containers_of(process))  # the engine may still be removing it


def test_a_missing_key_starts_no_run():
    done = command("run", "Go")
    assert (done.returncode, "ANTHROPIC_API_KEY" in done.stderr) == (2, True)
    assert RunStore(RecordsSettings()).list() == []


@pytest.mark.engine
def test_the_benchmark_runs(pytestconfig):
    line = [sys.executable, "-m", "benchmarks.command", "--quick"]
    done = subprocess.run(line, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for arm in ("python -c pass", "runs", "show RUN", "diff RUN", "claude -p", "orchestrator run"):
        assert f"| `{arm}` | " in done.stdout
