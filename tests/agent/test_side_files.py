"""What a conversation refers to outside the workspace is there again when it is resumed."""

import re

import pytest

from orchestrator import ClaudeSDKClient, Sandbox, SandboxConfig, query
from orchestrator.guard.gate.crossing import side_files
from orchestrator.testing import ToolUse
from tests.support.agents import ask, bash, bypassing, result_of


@pytest.mark.engine
@pytest.mark.parametrize("applied", [False, True], ids=["unapplied", "applied"])
async def test_rewind_files_works_two_resumes_later(script, cli, tmp_path, applied):
    (tmp_path / "tool").write_text("old\n")
    (tmp_path / "tool").chmod(0o755)
    model = script(
        ToolUse("Read", {"file_path": "/workspace/tool"}),
        ToolUse("Write", {"file_path": "/workspace/tool", "content": "new\n"}),  # the same size
        ToolUse("Write", {"file_path": "/workspace/added", "content": "new\n"}),
        "One",
        "Two",
        bash("stat -c '%n %a' *; cat tool"),
        "Three",
    )
    same = {"cwd": tmp_path, "enable_file_checkpointing": True}
    first = bypassing(**same, extra_args={"replay-user-messages": None})
    messages = [message async for message in query(prompt="First", options=first)]
    if applied:
        assert cli("apply", "last").returncode == 0
    resumed = bypassing(**same, resume=messages[-1].session_id)
    await result_of(query(prompt="Second", options=resumed))
    async with ClaudeSDKClient(resumed) as client:
        await client.rewind_files(
            next(m.uuid for m in messages if getattr(m, "content", 0) == "First")
        )
        await client.query("Third")
        await result_of(client.receive_response())
    assert model.requests[-1].tool_results[-1] == "tool 755\nold"


@pytest.mark.engine
async def test_damaged_ones_stay_out_and_are_named(script, state_folder, caplog):
    plans = "mkdir -p ~/.claude/plans; cd ~/.claude/plans"
    write = f"{plans}; for name in cut empty gone whole; do echo $name > $name; done"
    model = script(bash(write), "One", bash("ls ~/.claude/plans"), "Two")
    async with Sandbox() as first:
        await ask(first)
    kept = state_folder / "runs" / first.run_id / "side-files.1"
    (kept / "plans+cut").write_text("cu")
    (kept / "plans+empty").write_text("")
    (kept / "plans+gone").unlink()
    async with Sandbox(resume=first.run_id) as second:
        await ask(second)
    assert model.requests[-1].tool_results[-1] == "whole"
    assert re.search("Damaged .*plans/cut.*plans/empty.*plans/gone", caplog.text)


@pytest.mark.engine
async def test_long_output_and_notes_come_back_but_no_setting_does(script, runtime):
    def look(request):
        [saved] = re.findall(r"saved to: (\S+)", request.tool_results[0])
        return bash(f"tail -1 {saved}; cd ~/.claude; cat plans/* projects/*/memory/* settings.json")

    leave = """seq 90000; cd ~/.claude; mkdir -p plans projects/-workspace/memory
    echo plan > plans/next.md; echo note > projects/-workspace/memory/MEMORY.md
    echo '{"planted": 1}' > settings.json"""
    model, config = script(bash(leave), "One", look, "Two"), SandboxConfig(runtime=runtime)
    async with Sandbox(config) as first:
        await ask(first)
    async with Sandbox(config, resume=first.run_id) as second:
        await ask(second)
    assert "90000\nplan\nnote\n" in model.requests[-1].tool_results[-1]
    assert "planted" not in model.requests[-1].tool_results[-1]


@pytest.mark.engine
async def test_too_much_of_it_is_left_with_a_warning_and_the_work_is_saved(
    script, caplog, state_folder
):
    fill = "echo work > made; mkdir -p ~/.claude/plans; head -c 3M /dev/zero > ~/.claude/plans/big"
    script(bash(f"{fill}; echo small > ~/.claude/plans/small"), "Done")
    async with Sandbox(SandboxConfig(limits={"transcript": "2 MiB"})) as box:
        await ask(box)
        await box.exec(["chmod", "0", "/home/agent/.claude"])  # a failed listing deletes nothing
    assert [file.name for file in state_folder.glob("runs/*/side-files.1/[!.]*")] == ["plans+small"]
    assert (box.status, (await box.changes()).files) == ("done", ["made"])
    assert caplog.text.count("limits.transcript") == 1


@pytest.mark.parametrize(
    "path",
    ["plans/../settings.json", "plans/..", "/etc/passwd", "settings.json", "plans/a+b", "plans/x"],
)
def test_the_container_cannot_name_any_other_file(path):
    digest = "0" * 64
    assert side_files(f"{digest}  {path}\n{digest}  plans/a.md\n") == {"plans+a.md": digest}
