"""The comparison of the admitted pod with the one asked for."""

import json

import pytest

from orchestrator.backends.base import Launch
from orchestrator.backends.kubernetes import manifest
from orchestrator.config import SandboxConfig
from orchestrator.guard.isolation import admission

BOX = "containers[sandbox]"


def differences(change, runtime="runsc"):
    config = SandboxConfig(image="registry.example.com/sandbox:1", runtime=runtime)
    asked = manifest.build(config, Launch(["true"], 60), "name", {})
    admitted = json.loads(json.dumps(asked))
    change(admitted["spec"], admitted["spec"]["containers"][0])
    return admission.differences(asked, admitted)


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
    assert differences(change) == [found]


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
    assert differences(change, runtime=None) == []
