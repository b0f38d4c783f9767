import json

import pytest

from orchestrator import ConfigError, Status, run_batch
from orchestrator.backends.docker import engine
from orchestrator.fleet import tasks
from orchestrator.fleet.results import ResultsFile
from orchestrator.testing import Failure, Reply
from tests.support.agents import bash

CLEAN = '{"id": "a", "prompt": "Café"}\n{"id": 2, "prompt": "Go", "principal": "ann"}\n'


def write(folder, text):
    (file := folder / "tasks.jsonl").write_bytes(text.encode())
    return file


def lines(*tasks):
    return "".join(json.dumps(task) + "\n" for task in tasks)


@pytest.mark.parametrize(
    "text",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\n" + CLEAN.replace("\n", " \n\n")],
)
def test_files_as_people_save_them(tmp_path, text):
    read = tasks.read(write(tmp_path, text))
    assert [(task.id, task.prompt) for task in read] == [("a", "Café"), ("2", "Go")]
    assert read[1].principal.user == "ann"


def test_every_bad_line_is_named_and_no_task_starts(script, cli, tmp_path):
    model = script("Done")
    bad = [{"id": "a", "prompt": "x"}, {"id": "b", "promt": "x"}, {"id": "c", "prompt": " "}]
    text = CLEAN + lines(*bad, {"id": "d", "prompt": "x", "workspace": "absent"}) + "{oops\n"
    done = cli("batch", write(tmp_path, text))
    expected = ["line 3: the id 'a'", "line 4: unknown key 'promt'", "line 5", "line 6", "line 7"]
    errors = done.stderr.splitlines()
    assert all(part in error for part, error in zip(expected, errors, strict=True))
    assert (done.returncode, model.requests) == (2, [])


@pytest.mark.engine
def test_one_bad_task_stops_no_other_and_a_rerun_skips_what_finished(script, cli, tmp_path):
    model = script(bash("cat in > out"), "Done", branches={"BREAK": [Failure(400, times=99)]})
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/in").write_text("text")
    good = {"id": "good", "prompt": "Go", "workspace": "repo", "check": "grep text out"}
    others = [
        {"id": "broken", "prompt": "BREAK"},
        {"id": "wrong", "prompt": "Go", "check": "false"},
    ]
    done = cli("batch", write(tmp_path, lines(good, *others)), "--jobs", 2)
    statuses = dict(line.split()[:2] for line in done.stdout.splitlines())
    assert statuses == {"good": "done", "broken": "failed", "wrong": "check_failed"}
    assert done.returncode == 1

    model.requests.clear()
    others[1]["check"] = "true"
    again = cli("batch", write(tmp_path, lines(good, *others)), "--json")
    results = {r["id"]: r for r in map(json.loads, again.stdout.splitlines())}
    assert [id for id, result in results.items() if not result["skipped"]] == ["wrong"]
    assert (results["wrong"]["status"], results["good"]["changed_files"]) == ("done", ["out"])
    assert len(model.requests) == 2


@pytest.mark.engine
async def test_a_lost_container_is_retried_and_a_failed_task_is_not(script, state_folder):
    killed = []

    def kill_once(request):
        if killed:
            return "Done"
        [trail] = state_folder.glob("runs/*/audit.jsonl")
        events = map(json.loads, trail.read_text().splitlines())
        killed.extend(e["data"]["container"] for e in events if e["kind"] == "sandbox.ready")
        engine.connect().api.kill(killed[0])
        return Reply(["Never"], delay=170)

    script(kill_once)
    given = [{"id": "a", "prompt": "Go"}, {"id": "b", "prompt": "Go", "check": "false"}]
    results = await run_batch(given, jobs=1)
    assert [(r.status, r.attempts) for r in results] == [(Status.DONE, 2), (Status.CHECK_FAILED, 1)]


@pytest.mark.engine
async def test_one_cap_holds_for_the_batch_and_its_reruns(script, tmp_path):
    script(Reply(["Done"], output_tokens=128_000))
    given = [{"id": str(number), "prompt": "Go"} for number in range(4)]
    spent = 0
    for _ in range(2):
        results = await run_batch(given, jobs=1, budget_usd=3, results=tmp_path / "results.jsonl")
        spent += sum(result.cost_usd for result in results if not result.skipped)
        assert (results[0].status, results[-1].status) == (Status.DONE, Status.BUDGET_REACHED)
    assert 2 < spent <= 3


def test_a_version_1_results_file_opens_though_its_last_line_was_cut(tmp_path):
    [task] = tasks.given([{"id": "a", "prompt": "Go"}])
    line = (
        '{"version": 1, "id": "a", "run_id": "0f", "status": "done", "result": "Done", '
        '"cost_usd": 0.5, "changed_files": [], "held_files": [], "artifacts": {}, "error": null, '
        '"output": null, "attempts": 1, "batch": "b", "task": "9fbf3001f7bb96a6"}\n'
    )
    (file := tmp_path / "results.jsonl").write_text(line + line[:40])
    with ResultsFile(file) as results:
        assert results.finished(task).cost_usd == 0.5
        with pytest.raises(ConfigError, match="Another batch"), ResultsFile(file):
            pass
    assert file.read_text() == line


def test_a_file_that_is_not_results_is_left_alone(tmp_path):
    file = write(tmp_path, CLEAN.strip())
    with pytest.raises(ConfigError, match="Line 1"), ResultsFile(file):
        pass
    assert file.read_text() == CLEAN.strip()
