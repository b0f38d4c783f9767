"""A resumed agent has the files that its conversation tells of, and hears of all that is gone."""

import asyncio
import json
from contextlib import suppress

import pytest
from claude_agent_sdk import InMemorySessionStore

from orchestrator import (
    LimitError,
    OrchestratorError,
    Sandbox,
    SandboxConfig,
    SandboxError,
    Status,
    query,
)
from orchestrator.records.runs import RunStore
from orchestrator.run import saver
from orchestrator.store.saves import Save
from orchestrator.testing import Reply, ToolUse
from tests.support.agents import ask, bash, bypassing, decision, hook, result_of
from tests.support.kills import kill
from tests.workspace.trees import checkout, git

pytestmark = pytest.mark.engine

BUSY = "touch /tmp/busy; sleep 100"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a busy machine does not make a checkpoint inexact."""
    for name in ("_CALL_WAITS_SECONDS", "_TRANSCRIPT_SECONDS", "_FIRST_SAVE_SECONDS"):
        monkeypatch.setattr(saver, name, 50)


def last_run():
    return RunStore(SandboxConfig().records).find("last")


async def until(holds):
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.02)


def saved_calls():
    save = Save.read(last_run().folder)
    return len(save.checkpoint.calls) if save else 0


async def cut_off(calls, options=None, *, config=None, then=None, mark=BUSY, **sandbox):
    """Kill a run once a checkpoint holds `calls` calls and the call with `mark` has begun."""
    with suppress(OrchestratorError):
        async with Sandbox(config, **sandbox) as box, box.client(options or bypassing()) as client:
            await client.query("Work")
            transcript = last_run().folder / "transcript.jsonl"
            await until(lambda: saved_calls() >= calls)
            await until(lambda: transcript.exists() and mark in transcript.read_text())
            if then:
                await then(box)
            await kill(box.isolation.container)
            async for _ in client.receive_response():
                pass
    assert box.status == Status.SANDBOX_FAILED
    return last_run()


async def freeze_saves(box):
    async def never(*_):
        raise OrchestratorError("Not now.")

    box._live.saver._store = never


def told(model):
    return json.dumps(model.requests[-1].body["messages"])


def calls_shown(model):
    messages = model.requests[-1].body["messages"]
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    return [block.get("text") or block["input"]["command"] for each in replies for block in each]


async def test_the_files_hold_each_saved_call_and_nothing_of_the_next(script, runtime, caplog):
    steps = [bash("echo 1 >> log"), bash("echo 2 >> log")]
    script(*steps, Reply(["Now 3", bash(f"echo 3 >> log; {BUSY}")]))
    run = await cut_off(2, config=SandboxConfig(runtime=runtime))
    assert "The work of 2 of 3 tool calls is saved" in caplog.text

    model = script(*steps, "Resumed")
    async with Sandbox(resume=run.id) as box:
        assert (await ask(box)).result == "Resumed"
        assert await box.read_file("log") == b"1\n2\n"
    assert calls_shown(model) == ["echo 1 >> log", "echo 2 >> log"]
    for text in (told(model), caplog.text):
        assert "1 later call" in text
        assert "echo 3 >> log" in text
        assert "what came next" not in text
    assert "files that git ignores" in told(model)


async def test_a_checkpoint_in_the_middle_of_a_call_says_so(script, caplog):
    async def save_midway(box):
        await box.exec(["sh", "-c", "until [ -e /tmp/busy ]; do sleep 0.05; done"])
        await box.changes()

    script(bash(f"echo half > made; {BUSY}"))
    run = await cut_off(0, then=save_midway)
    model = script("Resumed")
    async with Sandbox(resume=run.id) as box:
        assert (await ask(box)).result == "Resumed"
        assert await box.read_file("made") == b"half\n"
    assert "what came next" in told(model)
    assert "what came next" in caplog.text


async def behind(script, steps, saved, options=None, **sandbox):
    """A killed run whose conversation went on past its checkpoint, from UNSAVED on."""

    async def go_on_unsaved(box):
        await freeze_saves(box)
        await box.exec(["touch", "/tmp/go"])
        await until(lambda: "the end" in (last_run().folder / "transcript.jsonl").read_text())

    script(*steps, bash("sleep 100 # the end"))
    return await cut_off(saved, options, then=go_on_unsaved, **sandbox)


UNSAVED = bash(f"until [ -e /tmp/go ]; do sleep 0.02; done; echo 2 >> log # {BUSY}")


async def test_of_calls_made_together_those_saved_stand_and_the_rest_are_failures(script):
    together = Reply([bash("echo 1 >> log"), UNSAVED])
    run = await behind(script, [together], 1)
    model = script("never", "Resumed")
    async with Sandbox(resume=run.id) as box:
        assert (await ask(box)).result == "Resumed"
        assert await box.read_file("log") == b"1\n"
    first, second = model.requests[-1].tool_results
    assert "lost" not in first
    assert "lost before this call's work was saved" in second


@pytest.mark.parametrize("store", [None, InMemorySessionStore()], ids=["ours", "the program's"])
async def test_an_sdk_program_resumes_from_the_checkpoint_again_and_again(script, tmp_path, store):
    one, three = bash("echo 1 >> log"), bash("echo 3 >> log")
    options = {"session_store": store, "session_store_flush": "eager"} if store else {}
    run = await behind(script, [one, UNSAVED], 1, bypassing(**options), workspace=tmp_path)
    options["resume"] = run.session_id
    filler = (
        ["never"] if store else []
    )  # the binary makes up a reply, where we cannot close the turn
    steps = [one, *filler, three, bash("sleep 100 # again")]
    script(*steps)
    await cut_off(2, bypassing(**options), mark="# again", resume=run.id)

    model = script(*steps[:-1], *filler, bash("cat log"), "Resumed")
    result = await result_of(query(prompt="Go on", options=bypassing(cwd=tmp_path, **options)))
    assert (result.result, model.requests[-1].tool_results[-1]) == ("Resumed", "1\n3")
    commands = [call for call in calls_shown(model) if call != "No response requested."]
    assert commands == ["echo 1 >> log", "echo 3 >> log", "cat log"]


async def test_a_subagents_saved_work_is_kept_and_its_report_of_lost_work_is_not(script):
    task = {"description": "d", "prompt": "HELP", "run_in_background": False}
    branches = {"HELP": [bash("echo 1 >> log"), UNSAVED, "I wrote both"]}
    run = await behind(lambda *s: script(*s, branches=branches), [ToolUse("Agent", task)], 1)
    model = script(*["Resumed"] * 3)
    async with Sandbox(resume=run.id) as box:
        await ask(box)
        assert await box.read_file("log") == b"1\n"
    assert "I wrote both" not in told(model)


async def test_a_deferred_call_outlasts_a_lost_sandbox(script):
    script(bash("echo ran > made"), "Done")
    deferring = bypassing(hooks={"PreToolUse": [hook(decision("defer"))]})
    with suppress(OrchestratorError):
        async with Sandbox() as box:
            await ask(box, options=deferring)
            await kill(box.isolation.container)
            await box.exec(["true"])
    async with Sandbox(resume=box.run_id) as again, again.client(bypassing()) as client:
        await result_of(client.receive_response())
        assert await again.read_file("made") == b"ran\n"


async def test_a_resume_that_never_reached_its_agent_passes_the_conversation_on(script, cli):
    model = script(bash("echo 1 > made"), "One", "Two")
    assert cli("run", "First").returncode == 0
    assert cli("resume", "last", "Second", "--setup", "false").returncode != 0
    assert cli("resume", "last", "Third", "--setup", "").stdout == "Two\n"
    assert "First" in model.requests[-1].prompt


async def test_a_run_lost_before_its_conversation_hands_on_its_prompt(script, cli):
    model = script("Done")
    assert cli("run", "The long task", "--setup", "false").returncode != 0
    assert "prompt is given again" in cli("resume", "last", "Go on", "--setup", "").stderr
    assert "The long task" in told(model)


async def test_a_conversation_resumed_without_its_files_is_told(script, caplog, tmp_path):
    model = script(bash("echo 1 > made"), "One", "Two")
    async with Sandbox(workspace=tmp_path) as box:
        first = await ask(box)
    async with Sandbox(workspace=tmp_path) as box:
        await ask(box, options=bypassing(resume=first.session_id))
    for text in (told(model), caplog.text):
        assert "are not in this workspace: made" in text


async def test_too_many_files_cost_neither_the_edit_nor_the_truth(script, cli, tmp_path):
    (tmp_path / "app.py").write_text("old\n")
    flood = "mkdir out; cd out; seq 50 | xargs touch; echo new > ../app.py"
    model = script(bash(flood), "Done", "Resumed")
    with pytest.raises(LimitError, match=r"out/ \(41 files past workspace.max_files\)"):
        async with Sandbox(SandboxConfig(workspace={"max_files": 10}), workspace=tmp_path) as box:
            await ask(box)
    assert box.status == Status.LIMIT_REACHED
    for command in ("diff", "apply"):
        assert "out/ (41 files" in cli(command, "last").stderr
    assert (tmp_path / "app.py").read_text() == "new\n"
    assert cli("resume", "last", "Go on").stdout == "Resumed\n"
    assert "out/ (41 files" in told(model)


async def test_an_agent_that_kills_the_watcher_still_gets_checkpoints(script, caplog):
    find = "grep -las 'def list_[f]older' /proc/[0-9]*/cmdline | cut -d/ -f3"
    script(bash(f"kill $({find}) && echo killed; echo 1 > log"), bash("echo 2 >> log"), bash(BUSY))
    run = await cut_off(2)
    assert '"killed' in (run.folder / "transcript.jsonl").read_text()
    async with Sandbox(resume=run.id) as box:
        assert await box.read_file("log") == b"1\n2\n"
    assert "could not be saved" not in caplog.text


async def test_a_container_lost_just_before_the_end_is_not_a_success():
    with pytest.raises(SandboxError):
        async with Sandbox() as box:
            container = box._live.container

            async def slow_to_explain():
                await asyncio.sleep(0.5)

            container.launched.diagnose = slow_to_explain
            await kill(box.isolation.container)
            await until(lambda: not container.guest.alive)
    assert box.status == Status.SANDBOX_FAILED


async def test_a_call_of_very_many_writes_is_saved_whole(script, runtime):
    program = "import os\nlogs = [os.open(n * 99, 65) for n in 'ab']\n"
    program += "for n in range(160_000): os.write(logs[n % 2], b'.')"
    script(bash("true"), bash(f'python3 -c "{program}"; echo real > made'), bash(BUSY))
    run = await cut_off(2, config=SandboxConfig(runtime=runtime))
    assert "made" in Save.read(run.folder).changes


async def test_a_look_in_the_middle_of_a_call_takes_no_work_back(script, tmp_path):
    async def look_midway(box):
        await box.exec(["sh", "-c", "until [ -e /tmp/busy ]; do sleep 0.05; done"])
        await until(lambda: not box._live.saver._newest.picture.changes)
        await asyncio.sleep(1)  # time to store it, if it were to be

    (tmp_path / "app.py").write_text("old\n")
    script(bash("echo new > app.py"), bash(f"git stash; {BUSY}; git stash pop"))
    run = await cut_off(1, then=look_midway, workspace=tmp_path)
    assert list(Save.read(run.folder).changes) == ["app.py"]


async def test_work_between_calls_is_saved_too(script):
    def saved(name):
        return until(lambda: name in Save.read(last_run().folder).changes)

    later = "until [ -e /tmp/go ]; do sleep 0.02; done; sleep 1; touch background"
    script(bash(later, run_in_background=True), "Started", "Seen")
    async with Sandbox() as box, box.client(bypassing()) as client:
        await client.query("Work")
        await result_of(client.receive_response())
        await box.write_file("written", "")
        await saved("written")
        await box.exec(["touch", "/tmp/go"])
        await saved("background")


async def test_changes_applied_only_to_a_branch_still_come_with_the_conversation(script, tmp_path):
    model = script(bash("echo 1 > made"), "One", bash("cat made"), "Two")
    async with Sandbox(workspace=checkout(tmp_path, {"a": ""})) as box:
        first = await ask(box)
    git(tmp_path, "config", "user.name", "Test")
    git(tmp_path, "config", "user.email", "test@example.com")
    (await box.changes()).apply(branch="work")
    await result_of(query(prompt="Go", options=bypassing(cwd=tmp_path, resume=first.session_id)))
    assert model.requests[-1].tool_results[-1] == "1"


async def test_a_resume_that_saved_nothing_gives_way_to_the_run_before(script, cli):
    script("One", "Two")
    first = json.loads(cli("run", "First", "--json").stdout)["run_id"]
    assert cli("resume", "last", "Second", "--runtime", "no-such-runtime").returncode != 0
    assert last_run().parent == first
    done = cli("resume", "last", "Third")
    assert (done.stdout, f"goes on from run {first}" in done.stderr) == ("Two\n", True)
