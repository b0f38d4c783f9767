"""The pod that we ask of a cluster for a sandbox. Every hardening choice is beside its reason.

pod_check.py then checks the pod that was admitted, and what a spec cannot ask for.
"""

import math
from collections.abc import Sequence

from orchestrator.config.base import KIB, MIB
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.guard.isolation.wanted import SHARED_MEMORY, Json, Wanted, user_id
from orchestrator.guard.verdict import Denied
from orchestrator.layout import HOME, HOSTNAME, KIT, WORKSPACE

CONTAINER = "sandbox"
LENDER = "kit"  # runs first, to lend its Python to a plain image
VOLUMES = {WORKSPACE: "workspace", HOME: "home", "/tmp": "tmp", SHARED_MEMORY: "shm"}

_NODE_FILES = 16 * MIB  # logs and /etc/hosts count as the pod's use of the node's disk
# The kubelet's own /etc/hosts gives our name the pod's address, which may be on no interface.
# Ours is an annotation, mounted as a file.
_HOSTS_KEY = "sandbox-orchestrator/hosts"
_HOSTS = f"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.0.1 {HOSTNAME}\n"


def request(
    wanted: Wanted, settings: KubernetesSettings, metadata: Json, make_kit: Sequence[str] = ()
) -> Json:
    uid = user_id(wanted.user)
    spec: Json = {
        "containers": [_container(wanted, settings)],
        "volumes": _volumes(wanted),
        "hostname": HOSTNAME,
        "restartPolicy": "Never",
        # Ends a pod whose guest has been taken over and ignores the closed pipe.
        "activeDeadlineSeconds": deadline(wanted, settings),
        "terminationGracePeriodSeconds": 1,  # process 1 ignores SIGTERM
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": uid,
            "runAsGroup": uid,
            "fsGroup": uid,
            "seccompProfile": _seccomp(wanted, settings),
        },
    }
    if wanted.plain_image:
        _lend_python(spec, wanted.plain_image, make_kit)
    if wanted.runtime:
        spec["runtimeClassName"] = wanted.runtime
    metadata = metadata | {"annotations": metadata["annotations"] | {_HOSTS_KEY: _HOSTS}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def deadline(wanted: Wanted, settings: KubernetesSettings) -> int:
    """The kubelet's clock starts before it pulls the image. The field holds 32 bits."""
    return min(math.ceil(wanted.lifetime + settings.start_timeout), 2**31 - 1)


def _container(wanted: Wanted, settings: KubernetesSettings) -> Json:
    limits = wanted.limits
    disk = _NODE_FILES + (limits.disk if wanted.workspace_on_disk else 0)
    set_aside = min(settings.cpu_request, limits.cpus), min(settings.memory_request, limits.memory)
    return {
        "name": CONTAINER,
        "image": wanted.image,
        "command": _literal(wanted.command),
        "workingDir": WORKSPACE,
        "env": [{"name": "HOME", "value": HOME}],
        "resources": {
            "limits": _resources(limits.cpus, limits.memory, disk),
            "requests": _resources(*set_aside, disk),
        },
        "volumeMounts": [
            *({"name": name, "mountPath": path} for path, name in _names(wanted).items()),
            {"name": "hosts", "mountPath": "/etc/hosts", "subPath": "hosts", "readOnly": True},
        ],
        # This is a file on the node that anyone may write, with no size limit. /root is closed.
        "terminationMessagePath": "/root/termination-log",
        "securityContext": {
            "capabilities": {"drop": ["ALL"]},
            "allowPrivilegeEscalation": False,
            "privileged": False,
            "readOnlyRootFilesystem": True,
        },
    }


def _lend_python(spec: Json, plain_image: str, make_kit: Sequence[str]) -> None:
    (container,) = spec["containers"]
    mount = {"name": LENDER, "mountPath": KIT}
    lender = {"name": LENDER, "command": _literal(make_kit), "volumeMounts": [mount]}
    spec["initContainers"] = [container | lender]
    spec["volumes"].append({"name": LENDER, "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}})
    del container["workingDir"]
    container["image"] = plain_image
    container["volumeMounts"].append(mount | {"readOnly": True})
    container["terminationMessagePath"] = f"{KIT}/closed/termination-log"  # it may have no /root


def _literal(command: Sequence[str]) -> list[str]:
    return [word.replace("$", "$$") for word in command]  # or $(NAME) is expanded


def _names(wanted: Wanted) -> dict[str, str]:
    """Of the volume at each writable path."""
    paths = dict.fromkeys([*[WORKSPACE] * wanted.workspace_on_disk, *wanted.memory_folders])
    return {path: VOLUMES.get(path, f"folder-{n}") for n, path in enumerate(paths)}


def _volumes(wanted: Wanted) -> list[Json]:
    on_disk = {"sizeLimit": _bytes(wanted.limits.disk)}
    names, folders = _names(wanted), {WORKSPACE: on_disk} if wanted.workspace_on_disk else {}
    for path, size in wanted.memory_folders.items():
        folders[path] = {"medium": "Memory", "sizeLimit": _bytes(size)}
    field = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{_HOSTS_KEY}']"}
    hosts = {"defaultMode": 0o444, "items": [{"path": "hosts", "fieldRef": field}]}
    writable = [{"name": names[path], "emptyDir": folder} for path, folder in folders.items()]
    return [*writable, {"name": "hosts", "downwardAPI": hosts}]


def _seccomp(wanted: Wanted, settings: KubernetesSettings) -> Json:
    if settings.seccomp_profile:
        return {"type": "Localhost", "localhostProfile": settings.seccomp_profile}
    if wanted.seccomp != "default":
        raise Denied(
            f"A pod cannot be sent the seccomp profile {wanted.seccomp!r}.",
            by="seccomp",
            mend="Copy it to the kubelet's seccomp folder on every node and set "
            "kubernetes.seccomp_profile.",
        )
    return {"type": "RuntimeDefault"}


def _resources(cores: float, memory: int, disk: int) -> Json:
    cpu = _quantity(round(cores * 1000), 1000, ["m", "", "k", "M"])
    return {"cpu": cpu, "memory": _bytes(memory), "ephemeral-storage": _bytes(disk)}


def _bytes(size: int) -> str:
    return _quantity(math.ceil(size / KIB), 1024, ["Ki", "Mi", "Gi", "Ti", "Pi"])


def _quantity(amount: int, step: int, units: list[str]) -> str:
    """Spelt as the API server will spell it, so that the admitted pod can be compared as text."""
    if amount % step or len(units) == 1:
        return f"{amount}{units[0]}"
    return _quantity(amount // step, step, units[1:])
