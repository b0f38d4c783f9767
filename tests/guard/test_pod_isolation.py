"""The pod that is asked for, and the verdicts on the pod that was admitted and on its report."""

import json

import pytest

from orchestrator.backends import wanted
from orchestrator.backends.base import Launch
from orchestrator.config import SandboxConfig
from orchestrator.guard.isolation import pod_check, pod_request
from orchestrator.guard.verdict import Denied

BOX = "containers[sandbox]"


def asked(lifetime=60, **settings):
    config = SandboxConfig(image="registry.example.com/sandbox:1", **settings)
    what, metadata = Launch(["true"], lifetime), {"namespace": "ours", "annotations": {}}
    return pod_request.request(wanted(config, what), config.kubernetes, metadata)


def spec(**settings):
    return asked(**settings)["spec"]


def admit(change, runtime="runsc"):
    admitted = json.loads(json.dumps(asked(runtime=runtime)))
    change(admitted["spec"], admitted["spec"]["containers"][0])
    return pod_check.judge_admission(asked(runtime=runtime), admitted)


def judge(**changes):
    closed = {"interfaces": ["eth0"], "reached": [], "writable": ["/workspace"]}
    room = {"kernel": "Linux", "memory": 2**32, "sizes": {}}
    return pod_check.judge_report(
        pod_check.read_report(json.dumps(closed | room | changes).encode())
    )


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda pod, box: pod["containers"].insert(0, {"name": "m"}), "added containers[m]"),
        (lambda pod, box: pod.update(initContainers=[{"name": "m"}]), "added initContainers"),
        (lambda pod, box: pod.update(ephemeralContainers=[{}]), "added ephemeralContainers"),
        (lambda pod, box: pod["volumes"].append({"name": "token"}), "added volumes[token]"),
        (
            lambda pod, box: pod["volumes"][0].update(hostPath={}),
            "added volumes[workspace].hostPath",
        ),
        (lambda pod, box: pod.update(hostNetwork=True), "added hostNetwork"),
        (lambda pod, box: pod.update(aFieldOfTheFuture=1), "added aFieldOfTheFuture"),
        (lambda pod, box: pod.update(runtimeClassName="runc"), "changed runtimeClassName"),
        (lambda pod, box: pod.pop("runtimeClassName"), "removed runtimeClassName"),
        (lambda pod, box: pod.pop("activeDeadlineSeconds"), "removed activeDeadlineSeconds"),
        (lambda pod, box: box["env"].append({"name": "KEY"}), f"added {BOX}.env[KEY]"),
        (lambda pod, box: box.update(envFrom=[{}]), f"added {BOX}.envFrom"),
        (lambda pod, box: box["command"].insert(0, "wrapper"), f"changed {BOX}.command"),
        (lambda pod, box: box["resources"].pop("limits"), f"removed {BOX}.resources.limits"),
        (
            lambda pod, box: box["securityContext"].update(runAsUser=0),
            f"added {BOX}.securityContext.runAsUser",
        ),
        (
            lambda pod, box: box["volumeMounts"].insert(0, {"name": "tmp", "mountPath": "/etc"}),
            f"changed {BOX}.volumeMounts",
        ),
    ],
)
def test_a_weakening_is_named(change, found):
    verdict = admit(change)
    assert not verdict.allowed
    assert verdict.reason.endswith(f"changed: {found}.")


@pytest.mark.parametrize(
    "change",
    [
        lambda pod, box: pod.update(nodeName="n", tolerations=[{}], imagePullSecrets=[{}]),
        lambda pod, box: pod.update(runtimeClassName="gvisor"),
        lambda pod, box: pod["volumes"].reverse(),
        lambda pod, box: box.update(image=box["image"] + "@sha256:0", imagePullPolicy="Always"),
        lambda pod, box: box["resources"]["requests"].update(cpu="1"),
    ],
)
def test_a_harmless_change_passes(change):
    assert admit(change, runtime=None).allowed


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


def test_a_seccomp_profile_that_cannot_be_sent_is_not_dropped():
    with pytest.raises(Denied) as denial:
        spec(seccomp="debug")
    assert "kubernetes.seccomp_profile" in denial.value.verdict.mend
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
    assert judge().allowed
    assert not judge(**change).allowed
    assert reason in judge(**change).reason


@pytest.mark.parametrize("line", [b"", b"{}", b'{"reached": null}', b"[" * 4096])
def test_an_unreadable_report_is_refused(line):
    with pytest.raises(Denied, match="unreadable"):
        pod_check.read_report(line)
