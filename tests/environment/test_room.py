"""Where a workspace is kept, and what bounds it there."""

import pytest

from orchestrator import LimitError, Sandbox, SandboxConfig, SandboxPool
from orchestrator.environment import boot
from tests.proof.leaks import on_engine

pytestmark = pytest.mark.engine

KIND = ["stat", "-f", "-c", "%T", "/workspace"]


@pytest.mark.parametrize(("megabytes", "in_memory"), [(1, True), (20, False)])
async def test_a_large_tree_goes_to_disk(tmp_path, megabytes, in_memory):
    (tmp_path / "data").write_bytes(b"x" * megabytes * 2**20)
    config, before = SandboxConfig(limits={"memory": "128m"}), await on_engine()
    async with Sandbox(config, workspace=tmp_path) as box:
        assert ((await box.exec(KIND)).stdout == "tmpfs\n") == in_memory
    assert await on_engine() == before


async def test_so_does_one_that_a_pool_is_given(tmp_path):
    (tmp_path / "data").write_bytes(b"x" * 80 * 2**20)
    async with SandboxPool(SandboxConfig(limits={"memory": "512m"}), size=1) as pool:
        await pool.ready()
        async with pool.acquire(workspace=tmp_path) as box:
            assert (await box.exec(KIND)).stdout != "tmpfs\n"


@pytest.mark.parametrize("on_layer", [False, True])
async def test_the_disk_is_bounded_in_total(layers, monkeypatch, runtime, on_layer):
    monkeypatch.setattr(boot, "SHARED_FROM", 0)
    config = SandboxConfig(
        runtime=runtime,
        workspace={"storage": "disk", "exclude": "junk"},
        limits={"disk": "8m"},
        environment={"setup": [{"run": "touch made"}] * on_layer},
    )
    fill = "mkdir -p junk; for n in $(seq $0); do head -c 1M /dev/zero > junk/$n; done; sleep $1"
    with pytest.raises(LimitError, match=r"grown past the 8 MiB of limits\.disk"):
        async with Sandbox(config) as box:
            await box.exec(["sh", "-c", f"echo 1 > work; {fill}", "6", "3.5"])
            went_on = True
            await box.exec(["sh", "-c", fill, "10", "60"])
    assert (went_on, (await box.changes()).files) == (True, ["work"])


async def test_a_folder_that_cannot_be_counted_hides_nothing():
    config = SandboxConfig(workspace={"storage": "disk", "exclude": "junk"}, limits={"disk": "8m"})
    # Opened first, so that the folder is closed all along.
    fill = """if 1:
        import os, time
        os.mkdir("junk"); files = [open(f"junk/{n}", "wb", 0) for n in range(400)]
        os.chmod("junk", 0)
        for file in files: file.write(bytes(2**22)); time.sleep(0.2)"""
    with pytest.raises(LimitError, match="cannot be measured, and the disk has lost more"):
        async with Sandbox(config) as box:
            await box.exec(["python3", "-c", fill])


async def test_nor_does_one_that_is_filled_before_the_first_count():
    config = SandboxConfig(workspace={"storage": "disk", "exclude": "junk"}, limits={"disk": "64m"})
    fill = "mkdir junk; for n in $(seq 10); do fallocate -l 60M junk/$n; done; chmod 0 junk"
    with pytest.raises(LimitError, match="cannot be measured, and the disk has lost more"):
        async with Sandbox(config) as box:
            await box.exec(["sh", "-c", f"{fill}; sleep 60"])
