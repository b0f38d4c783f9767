"""Long batches are written in steps, and still whole or not at all."""

import uuid

import anyio
import pytest

from orchestrator import LimitError
from orchestrator.agent.history import transcripts
from orchestrator.tasks import task_group

SESSION = str(uuid.UUID(int=1))
FILE, SHORT, LONG = f"{SESSION}.jsonl", {"text": "short"}, {"text": "\x7f" * 2**22}


@pytest.mark.parametrize("entry", [SHORT, LONG], ids=["short", "long"])
async def test_a_cancellation_loses_no_batch(entry, tmp_path):
    with anyio.move_on_after(0):
        await transcripts.Transcript(tmp_path, 2**30).append(FILE, [entry])
    assert transcripts.read(tmp_path, SESSION) == {FILE: [entry]}


async def test_two_agents_batches_do_not_mix(tmp_path):
    transcript = transcripts.Transcript(tmp_path, 2**30)
    async with task_group() as tasks:
        for entry in (LONG, SHORT, LONG):
            tasks.start_soon(transcript.append, FILE, [entry])
    assert transcripts.read(tmp_path, SESSION) == {FILE: [LONG, SHORT, LONG]}


@pytest.mark.parametrize("before", [[], [SHORT]])
async def test_a_batch_past_the_limit_leaves_nothing_behind(before, tmp_path):
    transcript = transcripts.Transcript(tmp_path, 2**22)
    for entry in before:
        await transcript.append(FILE, [entry])
    with pytest.raises(LimitError, match=r"limits\.transcript"):
        await transcript.append(FILE, [LONG])
    await transcript.append(FILE, [SHORT])
    assert transcripts.read(tmp_path, SESSION) == {FILE: [*before, SHORT]}
