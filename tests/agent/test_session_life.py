"""A session around a local process: how it ends, and what it answers by itself."""

import gc
import json
from contextlib import asynccontextmanager
from unittest.mock import Mock, create_autospec

import anyio
import pytest

from orchestrator import ConfigError, OrchestratorError, SandboxConfig
from orchestrator.agent.options.command import translate
from orchestrator.agent.outbox import Outbox, Watched
from orchestrator.agent.process import AgentExited
from orchestrator.agent.session import Owner, Session
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.tasks import background, task_group
from tests.support.local_guest import local_guest


@asynccontextmanager
async def running(script, on_stderr=print):
    """The block ends only if `run` has returned."""
    config, owner = SandboxConfig(), create_autospec(Owner, instance=True)
    owner.explain.side_effect = lambda error: error
    async with local_guest() as guest, task_group() as tasks:
        session = Session(
            await guest.spawn(["/bin/sh", "-c", script]),
            translate([], {}, None, config),
            policy=Mock(),
            redactor=Redactor(config.policy),
            trail=Mock(),
            limits=config.limits,
            owner=owner,
            on_stderr=on_stderr,
        )
        tasks.start_soon(session.run)
        yield session, owner, tasks


async def test_run_returns_by_itself_when_the_agent_fails():
    lines = []
    async with running("echo last words >&2; exit 3", lines.append) as (session, *_):
        with pytest.raises(AgentExited, match="code 3 without a result"):
            await session.receive()
    await session.aclose()
    assert lines == ["last words"]


async def test_any_number_of_tasks_may_close_it_and_the_first_error_stands():
    first = OrchestratorError("first")
    async with running("sleep 99") as (session, _, tasks):
        tasks.start_soon(session.aclose, OrchestratorError("second"))
        await session.aclose(first)
        await session.aclose()
    assert session.error is first


async def test_the_transcript_that_the_agent_writes_as_it_exits_is_kept():
    file = "00000000-0000-0000-0000-000000000000.jsonl"
    last = json.dumps({"type": "transcript_mirror", "filePath": f"p/{file}", "entries": [{}]})
    async with running(f"cat; echo '{last}'") as (session, owner, _):
        await session.aclose()
        owner.note_transcript.assert_awaited_once_with(file, [{}])
    assert session.error is None


async def test_a_cancelled_run_ends_its_messages():
    async with running("sleep 99") as (session, _, tasks):
        await anyio.wait_all_tasks_blocked()
        tasks.cancel()
    await session.aclose()
    assert await session.receive() is None


@pytest.mark.parametrize(("variable", "goes_in"), [("ANTHROPIC_API_KEY", False), ("COLOUR", True)])
async def test_a_later_request_that_cannot_work_is_answered_on_the_host(variable, goes_in):
    body = {"subtype": "apply_flag_settings", "settings": {"env": {variable: "x"}}}
    async with running("""read line; echo '{"type": "heard"}'; cat""") as (session, owner, _):
        await session.send({"type": "control_request", "request_id": "1", "request": body})
        answer = await session.receive()
        await session.aclose()
    assert answer == {"type": "heard"} if goes_in else variable in answer["response"]["error"]
    owner.stop.assert_not_called()


async def test_an_initialize_that_cannot_work_stops_the_run():
    body = {"subtype": "initialize", "settings": {"apiKeyHelper": "cat key"}}
    async with running("cat") as (session, owner, _):
        with pytest.raises(ConfigError) as caught:
            await session.send({"type": "control_request", "request_id": "1", "request": body})
        await session.aclose()
    owner.stop.assert_called_once_with(caught.value)


async def test_requests_whose_replies_were_never_read_are_freed_at_the_end(tmp_path):
    """They count against the sandbox's memory, and the sandbox outlives its sessions."""
    message = {"id": "x" * 100_000, "method": "newer"}  # the refusal repeats the id
    body = {"subtype": "mcp_message", "server_name": "unread", "message": message}
    lines = [{"type": "control_request", "request_id": str(n), "request": body} for n in range(20)]
    (tmp_path / "lines").write_text("".join(json.dumps(line) + "\n" for line in [*lines, {}]))
    async with running(f"cat {tmp_path}/lines; sleep 99") as (session, *_):
        assert await session.receive() == {}
        await session.aclose(OrchestratorError("over"))
    gc.collect()
    assert not any(
        type(each) is Watched and each.get("request") == body for each in gc.get_objects()
    )


@pytest.mark.parametrize(("weight", "most"), [(500, 16), (2**20, 1), (0, 1)])
async def test_only_a_few_light_messages_wait_for_an_sdk_that_takes_none(weight, most):
    outbox, posted = Outbox(2**25), 0

    async def flood():
        nonlocal posted
        while posted < 1000:
            outbox.post(Watched(), weight)
            posted += 1
            await outbox.room()

    async with background(flood):
        await anyio.wait_all_tasks_blocked()
        assert posted == most
        for _ in range(most):
            await outbox.take()
        await anyio.wait_all_tasks_blocked()
        assert posted == 2 * most
