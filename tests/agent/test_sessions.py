"""Conversations and files outlive their container."""

import json
import uuid

import pytest
from claude_agent_sdk import InMemorySessionStore, project_key_for_directory

from orchestrator import ConfigError, LimitError, Principal, Sandbox, SandboxConfig, Status, query
from orchestrator.agent.history import transcripts
from orchestrator.records.runs import RunStore
from tests.support.agents import ask, bash, bypassing, result_of

STEPS = [bash("echo first > made"), "One", bash("cat made"), "Two"]


async def turn(prompt, workspace, principal=None, **options):
    options = bypassing(cwd=workspace, **options)
    return await result_of(query(prompt=prompt, options=options, principal=principal))


@pytest.mark.engine
async def test_resume_brings_back_the_conversation_and_unapplied_files(script, tmp_path):
    model = script(*STEPS)
    first = await turn("Make it", tmp_path)
    second = await turn("Show it", tmp_path, resume=first.session_id)
    assert (second.result, second.session_id) == ("Two", first.session_id)
    assert model.requests[-1].tool_results[-1] == "first"
    assert not (tmp_path / "made").exists()
    assert RunStore(SandboxConfig().records).find("last").prompt == "Show it"


@pytest.mark.engine
async def test_after_apply_a_resumed_conversation_sees_the_folder_as_it_is(script, cli, tmp_path):
    model = script(*STEPS)
    await turn("Make it", tmp_path)
    assert cli("apply", "last").returncode == 0
    (tmp_path / "made").write_text("edited since")
    await turn("Show it", tmp_path, continue_conversation=True)
    assert model.requests[-1].tool_results[-1] == "edited since"


@pytest.mark.engine
async def test_continue_starts_afresh_in_another_folder(script, tmp_path):
    script("One", "Two")
    await turn("Hello", tmp_path)
    assert (await turn("Hello", None, continue_conversation=True)).result == "One"


@pytest.mark.engine
async def test_a_fork_can_itself_be_resumed_and_leaves_the_original_alone(script):
    script("One", "Two", "Three")
    first = await turn("A", None)
    fork = await turn("B", None, resume=first.session_id, fork_session=True)
    assert fork.session_id != first.session_id
    assert (await turn("C", None, resume=fork.session_id)).result == "Three"
    assert (await turn("D", None, resume=first.session_id)).result == "Two"


@pytest.mark.engine
async def test_a_session_store_carries_a_conversation_to_another_host(
    script, monkeypatch, tmp_path
):
    script("One", "Two", "Three")
    store = InMemorySessionStore()
    first = await turn("A", None, session_store=store)
    key = {"project_key": project_key_for_directory(None), "session_id": first.session_id}
    assert await store.load(key)
    for host, (how, expected) in enumerate(
        [({"resume": first.session_id}, "Two"), ({"continue_conversation": True}, "Three")]
    ):
        monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / str(host)))
        assert (await turn("B", None, session_store=store, **how)).result == expected


@pytest.mark.engine
async def test_an_unknown_or_someone_elses_session_is_an_error(script):
    model = script("One", "Two")
    first = await turn("A", None, Principal(user="ann"))
    for user, session_id in [("ann", str(uuid.uuid4())), ("bob", first.session_id)]:
        with pytest.raises(ConfigError, match="no conversation"):
            await turn("B", None, Principal(user=user), resume=session_id)
    assert len(model.requests) == 1


@pytest.mark.engine
async def test_a_second_client_in_one_sandbox_can_continue(script):
    script("One", "Two")
    async with Sandbox() as box:
        await ask(box)
        assert (await ask(box, options=bypassing(continue_conversation=True))).result == "Two"


@pytest.mark.engine
async def test_work_is_saved_at_the_time_limit(script):
    script(bash("echo kept > made; sleep 600"), "Never")
    with pytest.raises(LimitError, match=r"limits\.timeout"):
        async with Sandbox(SandboxConfig(limits={"timeout": 6})) as box:
            await ask(box)
    assert box.status == Status.TIMED_OUT
    assert "+kept" in (await box.changes()).patch


def test_a_version_1_transcript_opens_though_its_last_line_was_cut(tmp_path):
    session = "0" * 8 + "-0000" * 3 + "-" + "0" * 12
    line = json.dumps({"file": f"{session}.jsonl", "entries": [{"type": "user"}]})
    (tmp_path / "transcript.jsonl").write_text(f'{{"version": 1}}\n{line}\n{line[:30]}')
    assert transcripts.read(tmp_path, session) == {f"{session}.jsonl": [{"type": "user"}]}


@pytest.mark.parametrize("file", ["../../x.jsonl", "x.jsonl", f"{uuid.UUID(int=0)}/../../x.jsonl"])
def test_the_container_cannot_name_a_transcript_outside_its_session(file):
    frame = {"filePath": f"/home/agent/.claude/projects/-workspace/{file}", "entries": [{}]}
    assert transcripts.mirrored(frame) is None
