"""The pod that a sandbox asks for. Every hardening choice is here, beside its reason."""

import functools
import math
from importlib.resources import files
from typing import Any

from orchestrator.backends.base import Launch
from orchestrator.config import SandboxConfig
from orchestrator.config.base import KIB, MIB
from orchestrator.errors import ConfigError
from orchestrator.layout import HOME, HOSTNAME, PYTHON, UID, WORKSPACE

Json = dict[str, Any]

CONTAINER = "sandbox"
LABELS = {"app.kubernetes.io/managed-by": "sandbox-orchestrator"}

_UNCLAIMED_SECONDS = 60  # a live host connects within a second or two of the pod's start
_SHARED_MEMORY = 256 * MIB  # as on Docker
_NODE_FILES = 16 * MIB  # logs and /etc/hosts count as the pod's use of the node's disk
# The kubelet's own /etc/hosts gives our name the pod's address, which may be on no interface.
# Ours is an annotation, mounted as a file.
_HOSTS_KEY = "sandbox-orchestrator/hosts"
_HOSTS = f"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.0.1 {HOSTNAME}\n"


def build(config: SandboxConfig, what: Launch, name: str, annotations: dict[str, str]) -> Json:
    spec: Json = {
        "containers": [_container(config, what)],
        "volumes": _volumes(config),
        "hostname": HOSTNAME,
        "restartPolicy": "Never",
        # Ends a pod whose guest has been taken over and ignores the closed pipe.
        "activeDeadlineSeconds": lifetime(config, what),
        "terminationGracePeriodSeconds": 1,  # process 1 ignores SIGTERM
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": UID,
            "runAsGroup": UID,
            "fsGroup": UID,
            "seccompProfile": _seccomp(config),
        },
    }
    if config.runtime:
        spec["runtimeClassName"] = config.runtime
    # An autoscaler would otherwise evict a sandbox in mid-run to empty its node.
    stay = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    annotations = {**annotations, **stay, _HOSTS_KEY: _HOSTS}
    metadata = {"name": name, "labels": LABELS, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def lifetime(config: SandboxConfig, what: Launch) -> int:
    """The kubelet's clock starts before it pulls the image. The field holds 32 bits."""
    return min(math.ceil(what.lifetime + config.kubernetes.start_timeout), 2**31 - 1)


@functools.cache
def program(name: str) -> tuple[str, ...]:
    """The command that runs one of the files in `inside`."""
    source = files(__package__).joinpath("inside", f"{name}.py").read_text(encoding="utf-8")
    return PYTHON, "-I", "-S", "-c", source


def _container(config: SandboxConfig, what: Launch) -> Json:
    if not config.image:
        raise ConfigError(
            "The Kubernetes back end needs `image`, because a cluster cannot use the local one. "
            "Run `orchestrator image build`, push the result to your registry and set `image`."
        )
    patience = min(_UNCLAIMED_SECONDS, config.kubernetes.start_timeout)
    command = [*program("first"), str(patience), *what.command]
    return {
        "name": CONTAINER,
        "image": config.image,
        "command": [word.replace("$", "$$") for word in command],  # the kubelet expands $(NAME)
        "workingDir": WORKSPACE,
        "env": [{"name": "HOME", "value": HOME}],
        "resources": _resources(config),
        "volumeMounts": [
            {"name": "workspace", "mountPath": WORKSPACE},
            {"name": "home", "mountPath": HOME},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "shm", "mountPath": "/dev/shm"},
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


def _resources(config: SandboxConfig) -> Json:
    limits, settings = config.limits, config.kubernetes
    disk = _bytes(_NODE_FILES + (limits.disk if config.workspace.storage == "disk" else 0))
    return {
        "limits": {
            "cpu": _cores(limits.cpus),
            "memory": _bytes(limits.memory),
            "ephemeral-storage": disk,
        },
        "requests": {
            "cpu": _cores(min(settings.cpu_request, limits.cpus)),
            "memory": _bytes(min(settings.memory_request, limits.memory)),
            "ephemeral-storage": disk,
        },
    }


def memory_folders(config: SandboxConfig) -> dict[str, int]:
    """The size that is asked for each folder in memory."""
    limits = config.limits
    workspace = {WORKSPACE: limits.disk} if config.workspace.storage == "memory" else {}
    return {**workspace, HOME: limits.scratch, "/tmp": limits.scratch, "/dev/shm": _SHARED_MEMORY}


def _volumes(config: SandboxConfig) -> list[Json]:
    scratch = {"medium": "Memory", "sizeLimit": _bytes(config.limits.scratch)}
    workspace = {"sizeLimit": _bytes(config.limits.disk)}
    if config.workspace.storage == "memory":
        workspace["medium"] = "Memory"
    field = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{_HOSTS_KEY}']"}
    hosts = {"defaultMode": 0o444, "items": [{"path": "hosts", "fieldRef": field}]}
    return [
        {"name": "workspace", "emptyDir": workspace},
        {"name": "home", "emptyDir": scratch},
        {"name": "tmp", "emptyDir": scratch},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": _bytes(_SHARED_MEMORY)}},
        {"name": "hosts", "downwardAPI": hosts},
    ]


def _seccomp(config: SandboxConfig) -> Json:
    if profile := config.kubernetes.seccomp_profile:
        return {"type": "Localhost", "localhostProfile": profile}
    if config.seccomp != "default":
        raise ConfigError(
            f"A pod cannot be sent the seccomp profile {config.seccomp!r}. Copy it to the "
            "kubelet's seccomp folder on every node and set kubernetes.seccomp_profile."
        )
    return {"type": "RuntimeDefault"}


def _bytes(size: int) -> str:
    return _quantity(math.ceil(size / KIB), 1024, ["Ki", "Mi", "Gi", "Ti", "Pi"])


def _cores(cores: float) -> str:
    return _quantity(round(cores * 1000), 1000, ["m", "", "k", "M"])


def _quantity(amount: int, step: int, units: list[str]) -> str:
    """Spelt as the API server will spell it, so that the admitted pod can be compared as text."""
    if amount % step or len(units) == 1:
        return f"{amount}{units[0]}"
    return _quantity(amount // step, step, units[1:])
