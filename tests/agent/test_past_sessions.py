"""The SDK's functions for past conversations. scenarios.py compares them with the stock ones."""

import json
import subprocess
import uuid

import pytest

from orchestrator import ConfigError, Principal, Sandbox, SandboxConfig, SandboxError, sdk
from orchestrator.agent.history import transcripts
from orchestrator.records.runs import RunStore
from tests.support.agents import ask, bash, bypassing, result_of


def stored(workspace, prompt="Hello", session=None, principal=None, **claims):
    """The id of a conversation, stored as a run stores it."""
    session = session or str(uuid.uuid4())
    store = RunStore(SandboxConfig().records)
    run = store.begin(principal or Principal.local(), workspace=str(workspace or ""))
    message = {"role": "user", "content": prompt}
    entry = {"type": "user", "uuid": str(uuid.uuid4()), "message": message, **claims}
    lines = [{"version": transcripts.VERSION}, {"file": f"{session}.jsonl", "entries": [entry]}]
    (run.folder / transcripts.FILE).write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    run.update(session_id=session)
    run.trail.close()
    return session


def prompts(*arguments, **options):
    return sorted(info.first_prompt for info in sdk.list_sessions(*arguments, **options))


def test_a_folder_has_its_own_conversations_and_its_worktrees(tmp_path, monkeypatch):
    main, linked, other = (tmp_path / name for name in ("main", "linked", "other"))
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-C", main]
    subprocess.run(["git", "init", "-q", main], check=True)
    subprocess.run([*git, "commit", "-qm", "First", "--allow-empty"], check=True)
    subprocess.run([*git, "worktree", "add", "-q", linked], check=True)
    other.mkdir()
    monkeypatch.chdir(other)
    session = stored(main, "main")
    stored(linked, "linked")
    stored(None, "no cwd")
    assert prompts() == ["linked", "main", "no cwd"]
    assert prompts(str(main)) == ["linked", "main"]
    assert prompts("../main", include_worktrees=False) == ["main"]
    assert prompts(".") == ["no cwd"]
    assert sdk.get_session_messages(session, str(other)) == []


def test_the_newest_comes_first_and_a_resumed_one_is_listed_once():
    first = stored(None, "first")
    stored(None, "second")
    stored(None, "first, resumed", first)
    assert [i.first_prompt for i in sdk.list_sessions()] == ["first, resumed", "second"]
    assert prompts(limit=1, offset=1) == ["second"]


def test_a_principal_reaches_only_their_own():
    ann = Principal(user="ann", tenant="acme")
    session = stored(None, principal=ann)
    for other in (None, Principal(user="ann"), Principal(user="bob", tenant="acme")):
        assert sdk.list_sessions(principal=other) == []
        assert sdk.get_session_messages(session, principal=other) == []
        with pytest.raises(FileNotFoundError):
            sdk.delete_session(session, principal=other)
    assert len(sdk.get_session_messages(session, principal=ann)) == 1


def test_the_container_does_not_choose_the_folder_that_a_program_resumes_in(tmp_path):
    assert sdk.get_session_info(stored(tmp_path, cwd="/etc")).cwd == str(tmp_path)
    assert sdk.get_session_info(stored(None, cwd="/etc")).cwd is None


def test_a_transcript_that_a_dying_host_cut_short_can_be_edited(state_folder):
    session = stored(None)
    [file] = state_folder.glob("runs/*/transcript.jsonl")
    file.write_text(file.read_text() + '{"file": "cut sh')
    sdk.rename_session(session, "Kept")
    assert sdk.get_session_info(session).summary == "Kept"
    assert all(json.loads(line) for line in file.read_text().splitlines())


def test_a_damaged_run_is_named_and_hides_no_other(state_folder, caplog):
    damaged = stored(None, "damaged")
    [file] = state_folder.glob("runs/*/transcript.jsonl")
    file.write_text(file.read_text() + f'{{"file": "{damaged}.jsonl", "ent\n')
    stored(None, "whole")
    assert prompts() == ["whole"]
    assert f"{file} is damaged. Restore it" in caplog.text
    with pytest.raises(SandboxError, match="is damaged"):
        sdk.get_session_messages(damaged)


def test_a_listing_parses_only_the_ends_of_a_long_conversation(state_folder, monkeypatch):
    session = stored(None, "first")
    [folder] = state_folder.glob("runs/*")
    with (folder / "transcript.jsonl").open("a") as file:
        batch = {"file": f"{session}.jsonl", "entries": [{"type": "x", "pad": "." * 10_000}]}
        file.write(f"{json.dumps(batch)}\n" * 1000)
    sdk.rename_session(session, "Last")
    parsed, parse = [], transcripts.parse
    monkeypatch.setattr(transcripts, "parse", lambda f, lines: parse(f, parsed.__iadd__(lines)))
    [info] = sdk.list_sessions()
    assert (info.first_prompt, info.summary) == ("first", "Last")
    assert sum(map(len, parsed)) < 300_000 < 10**7 < info.file_size


@pytest.mark.engine
async def test_deleting_reaches_the_files_that_went_along_with_another_resume(script, state_folder):
    script(branches={"Long": [bash("seq 90000"), "Done"], "Short": ["One", "Two"]})
    async with Sandbox() as box:
        long, short = [(await ask(box, prompt)).session_id for prompt in ("Long", "Short")]
    await result_of(sdk.query(prompt="More", options=bypassing(resume=short)))
    assert len(list(state_folder.glob(f"runs/*/side-files.1/*{long}*"))) == 2
    sdk.delete_session(long)
    assert not list(state_folder.glob(f"runs/*/side-files.1/*{long}*"))


@pytest.mark.engine
async def test_a_fork_resumes_with_the_files_and_deleting_leaves_no_copy(
    script, tmp_path, state_folder, monkeypatch
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    model = script(bash("seq 90000; echo work > made"), "One", "Two", bash("cat made"), "Three")

    async def turn(**options):
        return await result_of(sdk.query(prompt="Go", options=bypassing(**options)))

    session = (await turn()).session_id
    await turn(resume=session)
    fork = sdk.fork_session(session).session_id
    assert list(state_folder.glob(f"runs/*/side-files.1/*{session}*"))
    sdk.delete_session(session)
    assert not list(state_folder.glob(f"runs/*/side-files.1/*{session}*"))
    assert not any(session in transcripts.ends(run) for run in state_folder.glob("runs/*"))
    with pytest.raises(ConfigError, match="no conversation"):
        await turn(resume=session)
    assert (await turn(resume=fork)).result == "Three"
    assert model.requests[-1].tool_results[-1] == "work"
    assert not home.exists()  # so the host's own Claude Code has nothing to resume


@pytest.mark.engine
async def test_a_conversation_in_use_can_be_read_and_renamed_but_not_deleted(script):
    script("Done")
    async with Sandbox() as box:
        session = (await ask(box)).session_id
        sdk.rename_session(session, "Live")
        with pytest.raises(ConfigError, match="still using"):
            sdk.delete_session(session)
    assert sdk.get_session_info(session).summary == "Live"
