"""A start that is interrupted at any stage ends promptly, says so, and leaves nothing behind."""

import asyncio
import os
import sys
from contextlib import ExitStack
from itertools import cycle, product

import anyio
import pytest
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator import SandboxConfig, Status, query
from orchestrator.records.runs import RunStore
from orchestrator.testing import Reply
from tests.proof.leaks import left_since, nothing_left, on_engine
from tests.proof.stages import STAGES, interrupting_at

pytestmark = pytest.mark.engine

PROMPTLY = 10  # seconds: the product's promise, not a speed test
INTERRUPTED = b"error: The run was interrupted."
# Each needs a new interpreter, so the two signals take turns unless FULL_SIZE=1 asks for all pairs.
SIGNALS = ["SIGINT", "SIGTERM"]
SIGNALLED = list(
    product(STAGES, SIGNALS) if os.environ.get("FULL_SIZE") else zip(STAGES, cycle(SIGNALS))
)
SETTINGS = {"workspace": {"storage": "disk"}, "network": {"mode": "proxy"}}


@pytest.fixture
def project(tmp_path, script):
    script(Reply(["Too late."], delay=0.5))
    (tmp_path / "file").write_text("text")
    return tmp_path


def statuses():
    return {run.status for run in RunStore(SandboxConfig().records).list()}


@pytest.fixture
def interrupt_at():
    def arm(stage, interrupt):
        post = asyncio.get_running_loop().call_soon_threadsafe
        armed.enter_context(interrupting_at(stage, lambda: post(interrupt)))

    with ExitStack() as armed:
        yield arm


async def ask(project):
    options = ClaudeAgentOptions(cwd=project)
    async for _ in query(prompt="Work.", options=options, config=SandboxConfig(**SETTINGS)):
        pass


@pytest.mark.parametrize("stage", STAGES)
async def test_a_task_is_cancelled_again_and_again(stage, project, interrupt_at):
    reached = asyncio.Event()
    interrupt_at(stage, reached.set)
    async with nothing_left():
        task = asyncio.create_task(ask(project))
        await asyncio.wait_for(reached.wait(), 60)
        async with asyncio.timeout(PROMPTLY):
            while task.cancel():
                await asyncio.sleep(0.005)
        assert task.cancelled()
    assert statuses() == {Status.INTERRUPTED}


@pytest.mark.parametrize("stage", ["create", "copy in", "first connection"])
async def test_an_anyio_scope_is_cancelled(stage, project, interrupt_at):
    """Unlike a task's cancellation, this one is raised anew at every await."""
    async with nothing_left():
        with anyio.CancelScope() as scope:
            interrupt_at(stage, scope.cancel)
            await ask(project)
        assert scope.cancelled_caught
    assert statuses() == {Status.INTERRUPTED}


@pytest.mark.parametrize(("stage", "name"), SIGNALLED)
async def test_the_command_gets_a_signal(stage, name, project, tmp_path_factory):
    settings = tmp_path_factory.mktemp("settings") / "config.toml"
    settings.write_text('workspace.storage = "disk"\nnetwork.mode = "proxy"')
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "tests.proof.stages", stage, name],
        *["run", "Work.", "--workspace", project, "--config", settings],
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    assert await process.stdout.readline() == b"signalled\n", await process.stderr.read()
    _, said = await asyncio.wait_for(process.communicate(), PROMPTLY)
    assert (process.returncode, said.splitlines()[-1:]) == (130, [INTERRUPTED]), said
    assert b"Traceback" not in said
    assert not await left_since(set(), lambda: on_engine(process.pid))
    assert statuses() == {Status.INTERRUPTED}
