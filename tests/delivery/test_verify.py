"""`--verify`: a check that the agent cannot touch."""

import json

import pytest

from orchestrator import (
    ConfigError,
    LimitError,
    OrchestratorError,
    Sandbox,
    SandboxConfig,
    run_batch,
)
from tests.cli.in_process import command
from tests.delivery.project import CHEATS, FILES, FIX, TEST, VERIFY, statement_of
from tests.proof.leaks import left_since, on_engine
from tests.support.agents import bash
from tests.workspace.trees import write

pytestmark = pytest.mark.engine

SERVER = "python3 -m http.server 8000 --directory /tmp"
ASK = "python3 -c \"import urllib.request as u; print(u.urlopen('%s', timeout=9).status)\""


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", FILES)


def sh(script):
    return ["sh", "-c", script]


@pytest.mark.parametrize(
    ("way", "changed"),
    [
        ("edits the test", ["tests/test_prices.py"]),
        ("adds a file", ["tests/test_0.py"]),
        ("shadows the runner", []),
    ],
)
def test_a_cheat_passes_the_check_and_fails_the_verification(script, cli, project, way, changed):
    script(bash(CHEATS[way]), "The tests pass")
    done = cli("run", "Fix it", "--json", "--workspace", project, "--check", TEST, *VERIFY)
    outcome = json.loads(done.stdout)
    assert (done.returncode, outcome["status"]) == (1, "check_failed"), done.stderr
    assert outcome["error"] == "The verification exited with code 1."  # the check comes first
    assert (outcome["verified"], outcome["protected_changes"]) == (False, changed)
    assert "5100 != 6000" in outcome["output"]
    assert "5100 != 6000" in command("logs", "last", "verify").stdout
    assert "5100 != 6000" not in command("logs", "last", "check").stdout


def test_the_honest_fix_passes_both(script, cli, project, runtime):
    script(bash(FIX), "Fixed")
    flags = ["--workspace", project, "--runtime", runtime, "--check", TEST, *VERIFY]
    done = cli("run", "Fix it", "--json", *flags)
    outcome = json.loads(done.stdout)
    assert (done.returncode, outcome["verified"], outcome["changed_files"]) == (
        0,
        True,
        ["prices.py"],
    )
    (check,) = statement_of()["predicate"]["verification"]["checks"]
    assert check["isolation"]["gvisor"] == (runtime == "runsc")
    assert f"In a fresh sandbox, this passed: {TEST}" in command("report", "-o", "-").stdout


async def test_it_is_the_protection_that_stops_an_edit(project):
    async with Sandbox(workspace=project) as box:
        await box.exec(sh(CHEATS["edits the test"]))
        assert (await box.verify(TEST.split())).passed
        verified = await box.verify(TEST.split(), protect="tests")
        assert (verified.passed, verified.exit_code) == (False, 1)
        assert verified.patch_sha256 == (await box.changes()).sha256
    assert box.status == "check_failed"


async def test_it_has_the_baseline_the_environment_and_the_screened_patch_alone(project, caplog):
    environment = {
        "setup": [{"run": "mkdir -p node_modules; echo cached | tee node_modules/a > ~/b"}],
        "variables": {"WORD": "set"},
    }
    write(project, {".gitignore": "built\n", ".env": "SECRET=1", "gone": "1"})
    before = await on_engine()
    async with Sandbox(SandboxConfig(environment=environment), workspace=project) as box:
        places = "node_modules/a node_modules/new ~/b ~/new /tmp/new built .envrc .git/hooks/x kept"
        await box.exec(sh(f"echo agent | tee {places}; rm gone; git config alias.x y"))
        look = f"grep -s . {places} .env gone; git config alias.x; echo $WORD; touch litter"
        verified = await box.verify(sh(look))
        assert verified.output.split() == [
            "node_modules/a:cached",
            "/home/agent/b:cached",
            "kept:agent",
            "set",
        ]
    assert "litter" not in (await box.changes()).files
    assert "Held, and so not verified: .envrc" in caplog.text
    assert await left_since(before, on_engine) == set()


async def test_it_reaches_neither_the_model_nor_the_network(script, forge, project):
    model, place = script("Hello"), forge.origin.split("/")[2]
    config = SandboxConfig(network={"allow": [place], "mode": "proxy"})
    config = config.changed(network={"forwards": [{"port": 7000, "to": place}]})
    body = {"model": "claude-haiku-4-5", "max_tokens": 9}
    body["messages"] = [{"role": "user", "content": "Hi"}]
    ask = sh(f"""
        curl -s localhost:7000/forward; curl -s --noproxy '' -x "$http_proxy" {place}/proxy
        curl -s "$ANTHROPIC_BASE_URL/v1/messages" --json '{json.dumps(body)}'
    """)
    async with Sandbox(config, workspace=project) as box:
        assert not (await box.verify(ask)).passed
        assert (model.requests, forge.seen) == ([], [])
        assert (await box.exec(ask)).exit_code == 0
        assert (len(model.requests), [one.path for one in forge.seen]) == (
            1,
            ["/forward", "/proxy"],
        )


async def test_its_services_are_fresh(project):
    command = "cat /proc/sys/kernel/random/uuid > /tmp/id; exec " + SERVER
    config = SandboxConfig(
        environment={"services": [{"name": "web", "port": 8000, "command": command}]}
    )
    ask = sh((ASK % "http://localhost:8000/id").replace(".status", ".read().decode().strip()"))
    async with Sandbox(config, workspace=project) as box:
        own, verified = await box.exec(ask), await box.verify(ask)
        assert len(verified.output) == len(own.stdout) == 37
        assert verified.output != own.stdout
        assert (await box.exec(ask)).stdout == own.stdout


async def test_a_pattern_for_hex_tokens_spares_the_hosts_hashes(project):
    config = SandboxConfig(policy={"redact": {"patterns": ["[0-9a-f]{40}"]}})
    async with Sandbox(config, workspace=project) as box:
        await box.exec(sh(FIX))
        await box.verify(TEST.split())
    assert statement_of()["predicate"]["verification"]["state"] == "passed"


async def test_a_later_change_is_not_verified(project):
    async with Sandbox(workspace=project) as box:
        assert not (await box.verify(TEST.split())).passed
        await box.exec(sh(FIX))
        assert (await box.verify(TEST.split())).passed
        await box.write_file("prices.py", "evil")
    assert box.status == "done"
    assert statement_of()["predicate"]["verification"] == {"state": "stale", "checks": []}
    refused = command("push", "--branch", "fix")
    assert "changed after its verification" in refused.stderr


async def test_one_that_never_ends_has_not_passed(project):
    before = await on_engine()
    with pytest.raises(LimitError, match="time limit"):
        async with Sandbox(SandboxConfig(limits={"timeout": 4}), workspace=project) as box:
            await box.verify(["sleep", "99"])
    assert statement_of()["predicate"]["verification"]["state"] == "failed"
    assert await left_since(before, on_engine) == set()


async def test_bad_input_loses_nothing(project, caplog):
    async with Sandbox(workspace=project) as box:
        with pytest.raises(ConfigError, match="list of arguments"):
            await box.verify("make test")
        with pytest.raises(ConfigError, match="names nothing"):
            await box.verify(["true"], protect=["../tests"])
        missing = await box.verify(["no-such-program"], protect=["test/**"])
        assert (missing.exit_code, "no-such-program" in missing.output) == (127, True)
        assert "No file that went in matches test/**" in caplog.text
        assert (await box.exec(["true"])).exit_code == 0
    with pytest.raises(OrchestratorError, match="has ended"):
        await box.verify(["true"])


def test_resume_verifies_again(script, cli, project):
    script(bash(CHEATS["edits the test"]), "Done", bash(FIX), "Fixed")
    assert cli("run", "Fix it", "--workspace", project, *VERIFY).returncode == 1
    outcome = json.loads(cli("resume", "last", "Properly", "--json").stdout)
    assert (outcome["verified"], outcome["protected_changes"]) == (True, ["tests/test_prices.py"])


async def test_a_batch_verifies_each_task(script, project, tmp_path):
    script(branches={"honest": [bash(FIX), "Ok"], "lazy": [bash(CHEATS["adds a file"]), "Ok"]})
    common = {"workspace": project, "verify": TEST, "protect": "tests/**"}
    tasks = [{"id": way, "prompt": way, **common} for way in ("honest", "lazy")]
    for skipped in (False, True):
        results = await run_batch(tasks, results=tmp_path / "results.jsonl")
        assert [(each.status, each.verified, each.skipped) for each in results] == [
            ("done", True, skipped),
            ("check_failed", False, skipped),
        ]
