"""Whatever goes wrong in a run's own tasks, it winds down in order and keeps its work."""

import anyio
import pytest

from orchestrator import ConfigError, LimitError, Sandbox, SandboxConfig, SandboxError, Status
from orchestrator.backends.docker.container import DockerContainer
from orchestrator.records.runs import RunStore
from orchestrator.run.egress import Egress
from orchestrator.run.saver import Saver
from orchestrator.tasks import Signal, shielded
from orchestrator.workspace.inbound.loading import Workspace
from tests.gateway.rig import until
from tests.proof.leaks import nothing_left

pytestmark = pytest.mark.engine


def last_run():
    return RunStore(SandboxConfig().records).find("last")


async def test_a_bug_in_a_background_task_costs_no_work_and_no_neighbour(monkeypatch):
    crash = Signal()

    async def follow(*_):
        await crash.wait()
        raise KeyError("bug")

    async def trigger():
        crash.notify()

    async with nothing_left(), Sandbox() as neighbour:
        monkeypatch.setattr(Saver, "follow", follow)
        with pytest.raises(SandboxError, match=r"did not end cleanly.*bug"):
            async with Sandbox() as box:
                await box.write_file("work", "kept")
                await box._live.at_home(trigger())
                await box.exec(["sleep", "60"])
        assert (await neighbour.exec(["true"])).exit_code == 0
    assert (box.status, (await box.changes()).files) == (Status.SANDBOX_FAILED, ["work"])


async def test_a_way_out_that_fails_to_close_costs_no_work(monkeypatch):
    async def aclose(_):
        raise SandboxError("The ledger is gone.")

    monkeypatch.setattr(Egress, "aclose", aclose)
    with pytest.raises(SandboxError, match="ledger is gone"):
        async with Sandbox() as box:
            await box.write_file("work", "kept")
    assert (last_run().status, last_run().changed_files) == (Status.SANDBOX_FAILED, ["work"])


async def test_a_stopped_run_is_sealed_though_its_owner_is_away():
    with pytest.raises(LimitError, match=r"limits\.timeout"):
        async with Sandbox(SandboxConfig(limits={"timeout": 0.1})) as box:
            await until(lambda: box.status == Status.TIMED_OUT)
            assert last_run().audit_hash


async def test_a_workspace_that_cannot_go_in_leaves_only_a_record(tmp_path):
    (tmp_path / "large").write_bytes(bytes(2**21))
    config = SandboxConfig(workspace={"max_size": "1m"})
    async with nothing_left():
        with pytest.raises((ConfigError, LimitError), match=r"workspace\.max_size") as raised:
            await Sandbox(config, workspace=tmp_path).__aenter__()
    assert (last_run().status, last_run().error) == (raised.value.status, str(raised.value))


async def test_a_breach_while_files_go_in_is_not_put_down_to_the_engine(monkeypatch):
    async def load(guest, *_):
        guest._pipe.end("nonsense")
        raise await guest.wait_ended()

    async def diagnose(_):
        return SandboxError("The container ended with code 1.")

    monkeypatch.setattr(Workspace, "load", load)
    monkeypatch.setattr(DockerContainer, "diagnose", diagnose)
    with pytest.raises(SandboxError, match="it sent nonsense"):
        await Sandbox().__aenter__()


async def test_a_failed_salvage_leaves_the_saved_work_in_the_record(monkeypatch):
    async def salvage(_):
        raise KeyError("bug")

    monkeypatch.setattr(Saver, "salvage", salvage)
    with pytest.raises(SandboxError, match=r"did not end cleanly.*bug"):
        async with Sandbox() as box:
            await box.write_file("work", "kept")
    assert last_run().changed_files == ["work"]


async def test_a_run_is_sealed_only_once_its_owners_work_has_unwound():
    async def write_through_a_fault():
        box._live.life.stop(LimitError("Too much."))
        with shielded():  # as a thread that is storing a save would be
            await box._live.container.guest.wait_ended()
            with anyio.move_on_after(2):
                await box._live.life.ended()
        return box.status

    with pytest.raises(LimitError, match="Too much"):
        async with Sandbox() as box:
            meanwhile = await box._live.do(write_through_a_fault)
    assert (meanwhile, box.status) == (Status.RUNNING, Status.LIMIT_REACHED)
