import gc
import weakref

import anyio
import pytest

from orchestrator.errors import LimitError, SandboxError, Status
from orchestrator.run import runloop
from orchestrator.run.lifecycle import Lifecycle, State
from orchestrator.tasks import background, shielded, task_group


async def fail():
    raise LimitError("Too much.")


async def test_a_tasks_failure_is_raised_as_itself_though_another_awaited_it():
    with pytest.raises(LimitError, match="Too much"):
        async with task_group() as tasks:
            await tasks.start_soon(fail)


async def test_a_background_job_has_cleaned_up_when_its_block_ends():
    steps = []

    async def job():
        try:
            await anyio.sleep_forever()
        finally:
            with shielded():
                await anyio.sleep(0.01)
                steps.append("cleaned up")

    async with background(job):
        steps.append("body")
    assert steps == ["body", "cleaned up"]


async def test_a_task_that_fails_on_the_runs_loop_ends_no_other(caplog):
    async def life(task_status):
        task_status.started("started")
        await anyio.sleep(0.01)
        await fail()

    assert await runloop.call(runloop.start(life)) == "started"
    assert await runloop.call(anyio.sleep(0.1)) is None
    assert "Too much" in caplog.text
    with pytest.raises(LimitError):
        await runloop.call(runloop.start(lambda task_status: fail()))


async def test_the_first_fault_stops_waiting_work_and_is_told_once():
    life, first = Lifecycle(), LimitError("First.")
    life.begin("r")

    async def stop_twice():
        life.stop(first)
        life.stop(SandboxError("Second."))

    async with background(stop_twice):
        with pytest.raises(LimitError, match="First"):
            await life.while_running(anyio.sleep_forever)
    assert (life.state, life.fault) == (State.STOPPING, first)
    life.end(Status.LIMIT_REACHED, None)
    assert life.raise_untold(fault_too=True) is None


def test_once_its_owner_has_closed_a_run_only_a_failure_to_wind_down_counts():
    life = Lifecycle()
    life.begin("r")
    life.close(None)
    life.stop(SandboxError("The agent was stopped."))
    assert life.fault is None
    life.fail(SandboxError("The last save failed."))
    with pytest.raises(SandboxError, match="last save"):
        life.raise_untold(fault_too=True)


class Large:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_a_cancelled_call_frees_what_its_work_had(no_collector):
    async def work(large):
        await anyio.sleep_forever()

    left = weakref.ref(large := Large())
    with anyio.move_on_after(0.01):
        await runloop.call(work(large))
    del large
    await runloop.call(anyio.sleep(0.01))
    assert left() is None


def test_an_ended_run_does_not_keep_its_owners_frames(no_collector):
    def owner(life, large):
        try:
            raise LookupError
        except LookupError as error:
            life.close(error)
        life.end(Status.FAILED, None)
        return weakref.ref(large)

    left = owner(Lifecycle(), Large())
    assert left() is None
