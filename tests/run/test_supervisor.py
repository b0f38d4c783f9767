"""Whatever goes wrong in a run's own tasks, it winds down in order and keeps its work."""

import pytest

from orchestrator import ConfigError, LimitError, Sandbox, SandboxConfig, SandboxError, Status
from orchestrator.records.runs import RunStore
from orchestrator.run.egress import Egress
from orchestrator.run.saver import Saver
from orchestrator.tasks import Signal
from tests.gateway.rig import until
from tests.proof.leaks import nothing_left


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
