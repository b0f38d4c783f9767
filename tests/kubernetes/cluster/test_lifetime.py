"""Every way that a pod comes to its end."""

import asyncio
import sys

import anyio
import pytest

from orchestrator import backends
from orchestrator.backends.base import Launch
from orchestrator.backends.kubernetes.api import Api
from orchestrator.backends.kubernetes.pipe import ExecPipe
from orchestrator.backends.kubernetes.pod import manifest
from orchestrator.config import SandboxConfig
from orchestrator.errors import Status
from orchestrator.guard.isolation import pod_request

pytestmark = pytest.mark.engine

HOST = """
import asyncio, sys
from orchestrator.backends import launch
from orchestrator.backends.base import Launch
from orchestrator.config import SandboxConfig
from orchestrator.wire.guest import BOOT_COMMAND, Guest

async def main():
    config = SandboxConfig.load(kubernetes={"namespace": sys.argv[1]})
    async with launch(config, Launch(sys.argv[2:] or BOOT_COMMAND, 600)) as pod:
        if not sys.argv[2:]:
            booting = Guest.boot(pod.pipe, config.limits, lifetime=600)
            guest = await booting.__aenter__()
            await guest.spawn(["sleep", "600"])
        print(pod.isolation.container, flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""


async def pod_of_a_killed_host(*arguments):
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        return (await host.stdout.readline()).decode().strip()
    finally:
        host.kill()
        await host.wait()


async def test_killing_the_host_leaves_no_running_pod(cluster):
    pod = await cluster.ended(await pod_of_a_killed_host("orchestrator"))
    assert pod["status"]["phase"] == "Succeeded"


async def test_a_pod_that_nobody_connects_to_ends(cluster):
    config = SandboxConfig.load(kubernetes={"start_timeout": 1})
    asked = manifest(backends.wanted(config, Launch(["/bin/sleep", "600"], 600)), config.kubernetes)
    await (await cluster.api()).create(asked)
    pod = await cluster.ended(f"orchestrator/{asked['metadata']['name']}")
    assert pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 1


async def test_the_deadline_ends_a_process_that_ignores_the_pipe(cluster, monkeypatch):
    monkeypatch.setattr(pod_request, "deadline", lambda wanted, settings: 15)
    pod = await cluster.launch(["/bin/sleep", "600"])
    await pod.pipe.aclose()
    await cluster.ended(pod.isolation.container)
    assert (await pod.diagnose()).status == Status.TIMED_OUT


async def test_gc_deletes_a_dead_owners_pod_and_spares_a_live_one(cluster):
    settings = {"kubernetes": {"namespace": "collected"}}
    config = SandboxConfig.load(**settings)
    (live, guest), orphan = await asyncio.gather(
        cluster.boot(**settings), pod_of_a_killed_host("collected", "/bin/sleep", "600")
    )
    expected = [f"pod {orphan.removeprefix('collected/')}: its owner is gone"]

    assert await backends.chosen(config).collect(dry_run=True) == expected
    assert len(await cluster.names("collected")) == 2
    assert await backends.chosen(config).collect(dry_run=False) == expected
    assert await cluster.names("collected") == [live.isolation.container.split("/")[1]]
    assert (await cluster.sh(guest, "echo alive")).stdout == b"alive\n"


async def test_a_cancelled_launch_leaves_nothing_at_any_stage(cluster, monkeypatch):
    config = SandboxConfig.load(kubernetes={"namespace": "cancelled"})
    tasks = asyncio.all_tasks()
    for owner, stage in [(Api, "create"), (Api, "follow"), (Api, "execute"), (ExecPipe, "receive")]:
        for delay in (0, 0.005):
            scope, real = anyio.CancelScope(), getattr(owner, stage)

            def cancelling(*arguments, scope=scope, real=real, delay=delay):
                scope.deadline = min(scope.deadline, anyio.current_time() + delay)
                return real(*arguments)

            with monkeypatch.context() as patch, scope:
                patch.setattr(owner, stage, cancelling)
                async with backends.launch(config, Launch(["/bin/sleep", "600"], 600)):
                    await anyio.sleep_forever()
            assert scope.cancelled_caught, stage
            assert asyncio.all_tasks() == tasks, stage
            assert await cluster.names("cancelled") == [], stage


async def test_leaving_deletes_it_and_lets_the_blocks_error_through(cluster):
    config, error = SandboxConfig.load(), OSError("the caller's own")
    with anyio.CancelScope() as scope, pytest.raises(OSError) as raised:
        async with backends.launch(config, Launch(["/bin/sleep", "600"], 600)) as pod:
            scope.cancel()
            raise error
    assert raised.value is error
    assert pod.isolation.container.split("/")[1] not in await cluster.names("orchestrator")
    assert await pod.diagnose() is None
