"""The pod that is asked for, and the verdicts on states that the test cluster cannot be put in."""

import json
from datetime import datetime

import pytest

from orchestrator.backends import ownership
from orchestrator.backends.base import Launch
from orchestrator.backends.kubernetes import faults, gc, manifest, report
from orchestrator.config import SandboxConfig
from orchestrator.config.base import GIB
from orchestrator.errors import ConfigError

SIZES = {"/workspace": 3 * GIB, "/home/agent": GIB, "/tmp": GIB, "/dev/shm": GIB // 4}


def spec(lifetime=60, image="registry.example.com/sandbox:1", **settings):
    config = SandboxConfig(image=image, **settings)
    return manifest.build(config, Launch(["true"], lifetime), "name", {})["spec"]


def seen(**changes):
    closed = {"interfaces": ["eth0"], "reached": [], "writable": ["/workspace"]}
    room = {"kernel": "Linux", "memory": 4 * GIB, "sizes": SIZES}
    return report.read(json.dumps(closed | room | changes).encode())


def pod(**status):
    return {"metadata": {}, "status": status}


def waiting(reason, message):
    return pod(containerStatuses=[{"state": {"waiting": {"reason": reason, "message": message}}}])


@pytest.mark.parametrize(
    ("limits", "cpu", "memory"),
    [
        ({}, "2", "4Gi"),
        ({"cpus": 1.5, "memory": "1.5g"}, "1500m", "1536Mi"),
        ({"cpus": 1000, "memory": 10**8}, "1k", "97657Ki"),
    ],
)
def test_quantities_are_spelt_as_the_server_spells_them(limits, cpu, memory):
    applied = spec(limits=limits)["containers"][0]["resources"]["limits"]
    assert (applied["cpu"], applied["memory"]) == (cpu, memory)


def test_a_request_never_exceeds_its_limit():
    resources = spec(limits={"cpus": 0.05, "memory": "64m"})["containers"][0]["resources"]
    assert resources["requests"] == resources["limits"]


def test_the_deadline_allows_for_the_start_and_fits_its_field():
    assert spec(lifetime=60, kubernetes={"start_timeout": 30})["activeDeadlineSeconds"] == 90
    assert spec(lifetime=1e12)["activeDeadlineSeconds"] == 2**31 - 1


def test_an_image_must_be_named():
    with pytest.raises(ConfigError, match="push the result to your registry"):
        spec(image=None)


def test_a_seccomp_profile_that_cannot_be_sent_is_not_dropped():
    with pytest.raises(ConfigError, match=r"kubernetes\.seccomp_profile"):
        spec(seccomp="debug")
    applied = spec(seccomp="debug", kubernetes={"seccomp_profile": "debug.json"})
    assert applied["securityContext"]["seccompProfile"]["localhostProfile"] == "debug.json"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"reached": ["API"]}, "API service"),
        ({"interfaces": ["eth0", "net1"]}, "several networks"),
        ({"writable": ["/workspace", "/data"]}, "disk at /data."),
    ],
)
def test_a_report_must_show_the_pod_closed(change, reason):
    assert report.refusal(seen()) is None
    assert reason in report.refusal(seen(**change))


@pytest.mark.parametrize("size", [0, 8 * GIB])
def test_a_folder_that_lost_its_size_is_named(size):
    config = SandboxConfig()
    assert list(report.shortfalls(seen(), config)) == []
    unsized = seen(sizes=SIZES | {"/workspace": size, "/dev/shm": size})
    [said] = report.shortfalls(unsized, config)
    assert "no size limit to /workspace, /dev/shm, as gVisor's shim" in said
    for settings in [{"workspace": {"storage": "disk"}}, {"limits": {"disk": "4g"}}]:
        [said] = report.shortfalls(unsized, config.changed(**settings))
        assert "no size limit to /dev/shm," in said


def test_a_memory_limit_above_the_nodes_memory_is_named():
    [said] = report.shortfalls(seen(memory=2 * GIB), SandboxConfig())
    assert said.startswith("limits.memory is 4096 MiB, but the node has only 2048 MiB")


@pytest.mark.parametrize("line", [b"", b"{}", b'{"reached": null}', b"[" * 4096])
def test_an_unreadable_report_is_refused(line):
    with pytest.raises(ConfigError, match="unreadable"):
        report.read(line)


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
    assert said in str(faults.ended(pod(**status), SandboxConfig()))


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
    assert gc.why_rubbish({"metadata": metadata, "status": {"phase": phase}}, now) == reason
