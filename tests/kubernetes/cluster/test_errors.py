"""Each fault, caused for real, gives its own error with the mend."""

import pytest

from orchestrator.errors import ConfigError, LimitError, SandboxError, Status

pytestmark = pytest.mark.engine

HOG = "python3 -c 'hog = b\"x\" * 2**29'"


async def test_a_disk_workspace_past_its_limit_is_evicted(cluster):
    pod, guest = await cluster.boot(workspace={"storage": "disk"}, limits={"disk": "4m"})
    await cluster.sh(guest, "head -c 8M /dev/zero > big")
    await guest.wait_ended()
    fault = await pod.diagnose()
    assert isinstance(fault, LimitError)
    assert "evicted" in str(fault)
    assert "limits.disk" in str(fault)


async def test_an_unschedulable_pod(cluster, caplog):
    with pytest.raises(SandboxError, match=r"No node took the pod.*Insufficient cpu.*cpu_request"):
        await cluster.launch(
            limits={"cpus": 1000},
            kubernetes={"namespace": "no-quota", "cpu_request": 1000, "start_timeout": 4},
        )
    assert "Waiting for a node" in caplog.text
    assert await cluster.names("no-quota") == []


async def test_a_pull_failure(cluster):
    with pytest.raises(SandboxError, match=r"cannot pull the image.*connection refused.*`image`"):
        await cluster.launch(image="127.0.0.1:1/absent:1")


async def test_an_image_that_is_not_ours(cluster):
    with pytest.raises(SandboxError, match=r"did not start.*orchestrator image build"):
        await cluster.launch(image="example.com/pause:test")


async def test_a_full_quota(cluster):
    settings = {"kubernetes": {"namespace": "one-pod"}}
    first = await cluster.launch(**settings)
    with pytest.raises(SandboxError, match=r"exceeded quota.*raise the ResourceQuota"):
        await cluster.launch(**settings)
    await cluster.leave(first)
    await cluster.launch(**settings)


async def test_a_missing_permission(cluster, caplog):
    with pytest.raises(ConfigError, match=r'cannot create resource "pods".*role.yaml'):
        await cluster.launch(kubernetes={"namespace": "default"})
    assert caplog.text == ""  # no pod was made, so none is left to warn of


async def test_a_missing_runtime_class(cluster):
    with pytest.raises(ConfigError, match=r'RuntimeClass "absent" not found.*Set `runtime`'):
        await cluster.launch(runtime="absent")


async def test_a_runtime_that_the_node_lacks(cluster):
    with pytest.raises(SandboxError, match=r'no runtime for "not-installed".*supports `runtime`'):
        await cluster.launch(runtime="not-installed", kubernetes={"start_timeout": 6})


async def test_a_seccomp_profile_that_the_node_lacks(cluster):
    with pytest.raises(SandboxError, match=r"absent\.json.*kubernetes\.seccomp_profile"):
        await cluster.launch(kubernetes={"seccomp_profile": "absent.json"})


async def test_a_pod_that_someone_deletes(cluster):
    pod, guest = await cluster.boot()
    await (await cluster.api()).delete(pod.isolation.container.split("/")[1])
    await guest.wait_ended()
    assert "was deleted" in str(await pod.diagnose())


async def test_a_command_killed_for_memory(cluster):
    pod, guest = await cluster.boot(limits={"memory": "128m"})
    assert (await cluster.sh(guest, "kill -9 $$")).exit_code == 137
    assert await pod.diagnose() is None
    assert (await cluster.sh(guest, HOG)).exit_code == 137
    assert (await pod.diagnose()).status == Status.OUT_OF_MEMORY
    assert await pod.diagnose() is None  # an old kill does not explain a later fault


async def test_a_whole_pod_killed_for_memory(cluster):
    pod = await cluster.launch(["/bin/sh", "-c", f"exec {HOG}"], limits={"memory": "128m"})
    await cluster.ended(pod.isolation.container)
    assert (await pod.diagnose()).status == Status.OUT_OF_MEMORY
