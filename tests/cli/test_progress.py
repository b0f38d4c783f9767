import os
import pty

import anyio
import pytest

from orchestrator.cli.progress import Progress
from orchestrator.tasks import background, task_group


@pytest.fixture
def keyboard():
    ours, theirs = pty.openpty()
    stdin = os.dup(0)
    os.dup2(theirs, 0)
    yield lambda keys: os.write(ours, keys)
    os.dup2(stdin, 0)
    for descriptor in (ours, theirs, stdin):
        os.close(descriptor)


@pytest.mark.parametrize(("answer", "verdict"), [(b"n\n", "deny"), (b"y\n", "allow")])
async def test_a_late_yes_to_a_withdrawn_question_answers_no_other(
    keyboard, capfd, monkeypatch, answer, verdict
):
    async def prompt():
        while "[y/N]" not in capfd.readouterr().err:
            await anyio.lowlevel.checkpoint()

    async def ask(command):
        answers[command] = (await progress.ask("Bash", {"command": command}, None)).behavior

    async def type_during(seconds):
        pauses.append(seconds)
        keyboard(b"y\n")
        await anyio.wait_readable(0)

    monkeypatch.setattr(anyio, "sleep", type_during)
    progress, answers, pauses = Progress(), {}, []
    async with task_group() as tasks:
        async with background(lambda: ask("ls")):
            await prompt()
            tasks.start_soon(ask, "git push")
        await prompt()
        await anyio.wait_all_tasks_blocked()
        assert (answers, pauses) == ({}, [1])
        keyboard(answer)
    assert answers == {"git push": verdict}
