import html
import json
import re
from types import SimpleNamespace

import pytest

from orchestrator import Principal, Sandbox, SandboxConfig
from orchestrator.errors import ConfigError, Status
from orchestrator.report import activity, diff
from orchestrator.report.batch import batch_report
from orchestrator.report.run import run_report
from tests.records.damage import command
from tests.support.agents import ask, bash
from tests.support.browser import inspect

ATTACK = "\"'></pre></title><script>document.title='ran'</script><img src=/loaded onerror=x>"
HOSTILE = f"{ATTACK}\u202e\x1b[2J{'w' * 400}"


def text_of(page, section):
    (markup,) = re.findall(rf'<section[^>]* id="{section}">(.*?)</section>', page, re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def results_file(folder, *rows):
    file = folder / "tasks.results.jsonl"
    usual = {"version": 1, "run_id": None, "status": "done", "cost_usd": 0.5, "changed_files": []}
    file.write_text("".join(json.dumps(usual | row) + "\n" for row in rows))
    return file


@pytest.mark.engine
async def test_a_real_run_in_a_real_browser(script, store, tmp_path, cli):
    project = tmp_path / "project"
    project.mkdir()
    (project / "cart.py").write_text("one\ntwo\nthree\n")
    (project / "gone.txt").write_text("bye\n")
    edit = "sed -i s/two/2/ cart.py; rm gone.txt; head -c 9 /dev/zero > data.bin"
    script(bash(edit), bash(f"git push {ATTACK}"), HOSTILE)
    rule = {"tool": "Bash", "match": {"command": "git push*"}, "decision": "deny", "reason": "No."}
    config, user = SandboxConfig(policy={"rules": [rule]}), Principal(user=ATTACK)
    async with Sandbox(config, workspace=project, principal=user) as box:
        await ask(box, HOSTILE)
        await box.write_file('<img src=x> "é".txt', f"{HOSTILE}\ndiff --git a/cart.py b/cart.py\n")
        await box.write_file(".vscode/tasks.json", "{}\n")

    done = cli("report", "last", "--output", tmp_path / "report.html")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'report.html'}\n")
    page = (tmp_path / "report.html").read_text()
    advice, changes = text_of(page, "advice"), text_of(page, "changes")
    assert advice.startswith(f"Look closely before you apply orchestrator apply {box.run_id}")
    assert "verifies, and names this patch. 1 file held back" in advice
    assert changes.startswith("Changes held .vscode/tasks.json new an editor would run it +1 −0")  # noqa: RUF001
    assert '<img src=x> "é".txt new +2' in changes
    assert "1 1 one 2 -two 2 +2 3 3 three data.bin new, binary" in changes
    assert "gone.txt deleted" in changes
    assert "reported deny No." in text_of(page, "timeline")
    assert box.isolation.image_digest[:20] in text_of(page, "isolation")

    # The twins: were escaping to fail, the policy would hold; without either, the attack works.
    unescaped = page.replace("<footer>", ATTACK.replace("/loaded", "/past-the-policy"))
    unguarded = page.replace("<footer>", ATTACK).replace("Content-Security-Policy", "none")
    batch = batch_report(results_file(tmp_path, {"id": ATTACK, "result": HOSTILE}))
    pages = {"run": page, "batch": batch, "unescaped": unescaped}
    seen, loaded = inspect(pages | {"unguarded": unguarded.replace("/loaded on", "/twin on")})
    assert (loaded, seen["unguarded"]["title"]) == (["/twin"], "ran")
    assert seen["unescaped"]["title"] == seen["run"]["title"] == f"Run {box.run_id}"
    for shown in (seen["run"], seen["batch"]):
        assert ATTACK + r"\u202e\x1b[2J" in shown["text"]
        assert not {"\u202e", "\x1b"} & set(shown["text"])
        assert not {"script", "img", "a", "link"} & set(shown["tags"])
        assert not {"src", "onerror", "style"} & set(shown["attributes"])
        assert (shown["styled"], shown["overflows"]) == (True, False)

    # The saved changes are swapped for others, and the trail is left alone.
    save = store.find("last").folder / "workspace/save.json"
    save.write_text(json.dumps(json.loads(save.read_text()) | {"held": {}}))
    assert 'id="receipt"' in page
    page = run_report(store.find("last"))
    assert text_of(page, "advice").startswith("Do not apply")
    assert 'id="receipt"' not in page


def test_the_advice_follows_the_run_and_its_trail(run, store):
    def advice():
        return text_of(run_report(store.find(run.id)), "advice")

    assert advice().startswith("Still running")
    run.finish(Status.CHECK_FAILED, error="The check exited with code 1.")
    assert advice() == "Nothing to apply The check exited with code 1. The audit trail verifies."
    trail = run.folder / "audit.jsonl"
    kinds = ["sandbox.ready", "workspace.loaded", "tool.verdict", "network.request", "command"]
    with trail.open("a") as file:
        for kind in [*kinds, "model.reply", "agent.prompt", "run.ended"]:
            for data in ({}, dict.fromkeys(["limits", "withheld", "input", "argv", "decision"], 7)):
                event = {"seq": 1, "time": "never", "kind": kind, "source": "", "data": data}
                print(json.dumps(event), file=file)
    assert advice().startswith("Do not apply")


def test_a_crashed_run_shows_what_it_spent(run, store):
    run.trail.record("model.reply", cost_usd=0.25)
    run.trail.close()
    page = run_report(store.find(run.id))
    assert "The host process died" in text_of(page, "advice")
    assert "$0.2500" in page


def test_a_flood_cannot_push_a_refusal_off_the_page(run, store, monkeypatch):
    monkeypatch.setattr(activity, "MAX_STEPS", 5)
    monkeypatch.setattr(activity, "MAX_REQUESTS", 5)
    for number, decision in enumerate(["allow"] * 20 + ["deny"]):
        verdict = {"decision": decision, "reason": f"reason {number}"}
        run.trail.record("tool.verdict", tool="Bash", input={"n": number}, **verdict)
        run.trail.record("network.request", host=f"h{number}.example.com", port=443, **verdict)
    page = run_report(store.find(run.id))
    for section, noun in [("timeline", "steps"), ("network", "requests")]:
        assert "reason 20" in text_of(page, section)
        assert f"15 more {noun}" in text_of(page, section)


def test_verdicts_share_a_row_only_if_they_are_on_the_same_call(run, store):
    for line, decision in [("ls", "ask"), ("ls", "allow"), ("rm -r .", "allow")]:
        call = {"tool": "Bash", "input": {"command": line}, "tool_use_id": "reused"}
        run.trail.record("tool.verdict", **call, decision=decision)
    timeline = text_of(run_report(store.find(run.id)), "timeline")
    assert "Bash ls ask allow" in timeline
    assert "Bash rm -r . allow" in timeline


def test_a_long_diff_is_cut_but_counted_in_full():
    patch = (
        b"diff --git a/big b/big\n@@ -0,0 +1,1500 @@\n+" + b"x" * 50_000 + b"\n" + b"+y\n" * 1499
    )
    changes = SimpleNamespace(
        files=["big"], held={}, write_patch=lambda file, include_held: file.write(patch)
    )
    (file,) = diff.lay_out(changes)
    assert (file.added, len(file.lines), file.left_out) == (1500, 1000, 501)
    assert file.lines[1].text.endswith("x … [this line goes on]")
    assert file.lines[2] == ("added", None, 2, "+y")


def test_a_batch_shows_each_tasks_last_result(tmp_path):
    file = results_file(
        tmp_path,
        {"id": "a", "status": "sandbox_failed", "result": "first try"},
        {"id": "b", "status": "check_failed", "error": "Tests fail."},
        {"id": "a", "result": "second try", "changed_files": ["x", "y"]},
    )
    with file.open("a") as lines:
        lines.write('{"version": 1, "id": "still being wri')
    assert command("report", file).out == f"{tmp_path / 'tasks.results.html'}\n"
    page = (tmp_path / "tasks.results.html").read_text()
    assert "first try" not in page
    assert page.index("Tests fail.") < page.index("second try")
    assert ("1 of 2" in page, "$1.50" in page) == (True, True)


@pytest.mark.parametrize("content", ['{"id": "a", "prompt": "a task"}\n', "<html>", "[]\n"])
def test_a_file_that_is_not_a_batchs_results_is_refused(tmp_path, content):
    (tmp_path / "tasks.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=r"Line 1 of .* is not a result"):
        batch_report(tmp_path / "tasks.jsonl")
