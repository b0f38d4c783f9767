"""`--attempts`: several tries at once, one cap, and the first that verifies."""

import itertools
import json

import pytest

from orchestrator.testing import Reply
from tests.cli.in_process import command
from tests.delivery.project import CHEATS, FILES, FIX, VERIFY
from tests.records.test_report import text_of
from tests.support.agents import bash
from tests.workspace.trees import write


def in_turn(*steps):
    """Each conversation that comes to this step gets the next of these."""
    coming = itertools.cycle(steps)
    return lambda _: next(coming)


@pytest.fixture
def attempt(cli, tmp_path):
    def run(*flags):
        workspace = write(tmp_path / "project", FILES)
        done = cli("run", "Fix it", "--json", "--workspace", workspace, *VERIFY, *flags)
        return json.loads(done.stdout), done

    return run


@pytest.mark.engine
def test_the_first_to_verify_is_kept(script, cli, attempt, tmp_path):
    ways = [CHEATS["edits the test"], f"sleep 4; {FIX}", "sleep 100"]
    script(in_turn(*map(bash, ways)), "Done", "Nothing more")
    outcome, done = attempt("--attempts", 3, "--budget", 50)
    assert (done.returncode, outcome["changed_files"]) == (0, ["prices.py"]), done.stderr
    each = outcome["attempts"]
    assert sorted(one["status"] for one in each) == ["check_failed", "done", "interrupted"]
    assert outcome["cost_usd"] == pytest.approx(sum(one["cost_usd"] for one in each))
    assert f"run {outcome['run_id']}, $" in done.stderr
    assert json.loads(command("show", "last", "--json").stdout)["run_id"] == outcome["run_id"]
    page = command("report", "last", "-o", "-").stdout
    stated = command("receipt", "last").stdout
    (file := tmp_path / "receipt.json").write_text(stated)
    facts = command("receipt", "verify", file).stdout.splitlines()[1:]
    assert text_of(page, "receipt").endswith(" ".join(f.replace(": ", " ", 1) for f in facts))
    assert "Verification: passed" in facts[0]
    table = text_of(page, "attempts")
    for shown in ["kept", "stopped", "check failed", "1 protected", *(a["run_id"] for a in each)]:
        assert shown in table
    again = cli("resume", "last", "More?", "--json", "--attempts", 2)
    for one in json.loads(again.stdout)["attempts"]:
        assert (
            json.loads(command("show", one["run_id"], "--json").stdout)["parent"]
            == outcome["run_id"]
        )
    assert "budget.group" not in again.stderr


@pytest.mark.engine
def test_with_none_that_verifies_it_fails(script, attempt):
    script(bash(CHEATS["adds a file"]), "Done")
    outcome, done = attempt("--attempts", 2)
    assert (done.returncode, outcome["status"], outcome["verified"]) == (1, "check_failed", False)
    assert done.stderr.count("The verification exited with code 1") == 3


@pytest.mark.engine
@pytest.mark.parametrize("settings", ["", '[budget]\ngroup = "team"\ngroup_usd = 99'])
def test_one_cap_holds_for_them_all(script, attempt, tmp_path, settings):
    script(*[Reply([bash("true")], output_tokens=20_000)] * 99)
    (config := tmp_path / "config.toml").write_text(settings)
    flags = ["--config", config, "--model", "claude-haiku-4-5"]
    outcome, _ = attempt("--attempts", 3, "--budget", 1.5, *flags)
    assert {one["status"] for one in outcome["attempts"]} == {"budget_reached"}
    assert 0.75 < outcome["cost_usd"] <= 1.5


@pytest.mark.parametrize("flags", [["--attempts", "2"], ["--protect", "tests"]])
def test_flags_that_need_a_verification(cli, flags):
    done = cli("run", "Go", "--check", "true", *flags)
    assert (done.returncode, f"{flags[0]} is for a verification" in done.stderr) == (2, True)
