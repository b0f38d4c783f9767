"""What is said of states that the test cluster cannot be put in."""

from datetime import datetime

import pytest

from orchestrator import backends
from orchestrator.backends import ownership
from orchestrator.backends.base import Launch
from orchestrator.backends.kubernetes import backend, faults
from orchestrator.config import SandboxConfig
from orchestrator.config.base import GIB
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation.pod_check import PodReport

SIZES = {"/workspace": 3 * GIB, "/home/agent": GIB, "/tmp": GIB, "/dev/shm": GIB // 4}
TRUE = Launch(["true"], 60)


def shortfalls(memory=4 * GIB, sizes=SIZES, **settings):
    seen = PodReport(interfaces=[], reached=[], writable=[], kernel="", memory=memory, sizes=sizes)
    return list(faults.shortfalls(seen, backends.wanted(SandboxConfig(**settings), TRUE)))


def pod(**status):
    return {"metadata": {}, "status": status}


def waiting(reason, message):
    return pod(containerStatuses=[{"state": {"waiting": {"reason": reason, "message": message}}}])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "push the result to your registry"),
        ({"image": "sandbox", "seccomp": "debug"}, r"'debug'\. Copy.*kubernetes\.seccomp_profile"),
    ],
)
async def test_settings_that_a_pod_cannot_have_are_refused(settings, said):
    with pytest.raises(ConfigError, match=said):
        async with backends.launch(SandboxConfig(backend="kubernetes", **settings), TRUE):
            pass


@pytest.mark.parametrize("size", [0, 8 * GIB])
def test_a_folder_that_lost_its_size_is_named(size):
    assert shortfalls() == []
    unsized = SIZES | {"/workspace": size, "/dev/shm": size}
    [said] = shortfalls(sizes=unsized)
    assert "no size limit to /workspace, /dev/shm, as gVisor's shim" in said
    for settings in [{"workspace": {"storage": "disk"}}, {"limits": {"disk": "4g"}}]:
        [said] = shortfalls(sizes=unsized, **settings)
        assert "no size limit to /dev/shm," in said


def test_a_memory_limit_above_the_nodes_memory_is_named():
    [said] = shortfalls(memory=2 * GIB)
    assert said.startswith("limits.memory is 4096 MiB, but the node has only 2048 MiB")


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (
            {"reason": "Evicted", "message": "The node was low on resource: memory. "},
            "Raise kubernetes.memory_request",
        ),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "message": "drain"}]},
            "evicted: drain. Resume the run",
        ),
        ({"phase": "Failed", "message": "Out\nof\x1b[2J pods"}, r"away: Out\nof\x1b[2J pods"),
    ],
)
def test_the_end_of_a_pod_is_explained(status, said):
    assert said in str(faults.ended(pod(**status), Limits()))


def test_the_kubelets_own_pull_limit_is_waited_out():
    assert faults.cannot_start(waiting("ErrImagePull", "pull QPS exceeded")) is None
    assert "cannot pull" in str(faults.cannot_start(waiting("ErrImagePull", "not found")))


@pytest.mark.parametrize(
    ("phase", "time", "reason"),
    [
        ("Running", "00:01:00", None),
        ("Pending", "00:01:01", "its deadline has passed"),
        ("Succeeded", "00:00:01", "it has ended"),
    ],
)
def test_gc_of_another_hosts_pod(phase, time, reason):
    marks = {**ownership.labels(60), ownership.OWNER: "1:elsewhere:1:1"}
    metadata = {"creationTimestamp": "2030-01-01T00:00:00Z", "annotations": marks}
    now = datetime.fromisoformat(f"2030-01-01T{time}Z")
    assert backend.why_rubbish({"metadata": metadata, "status": {"phase": phase}}, now) == reason
