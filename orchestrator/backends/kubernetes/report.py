"""Judges the pod's report on what its spec cannot show: its network, mounts and room.

A cluster with no enforcer accepts a NetworkPolicy and ignores it, so only trying tells. The report
can be believed because nothing but the image has run in the pod yet.
"""

from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from orchestrator.backends.kubernetes import manifest
from orchestrator.config import SandboxConfig
from orchestrator.config.base import MIB
from orchestrator.errors import ConfigError
from orchestrator.layout import HOME, WORKSPACE
from orchestrator.text import one_line

_OURS = {WORKSPACE, HOME, "/tmp", "/dev/shm"}
_ROUNDING = MIB  # to whole pages
_CLOSE_THE_NETWORK = (
    "Apply deploy/kubernetes/network-policy.yaml on a cluster that enforces NetworkPolicy, "
    "or set `runtime` to a RuntimeClass with no network."
)


class Report(BaseModel):
    interfaces: list[str]
    reached: list[str]
    writable: list[str]
    kernel: str
    memory: int
    sizes: dict[str, int]


def read(line: bytes) -> Report:
    try:
        return Report.model_validate_json(line)
    except ValidationError:
        raise ConfigError(
            "Refused a pod whose report on itself is unreadable. Check `image`."
        ) from None


def shortfalls(report: Report, config: SandboxConfig) -> Iterator[str]:
    """The limits that will not bind as they are set. The node's own memory still does."""
    memory = config.limits.memory
    if memory > report.memory + _ROUNDING:
        yield (
            f"limits.memory is {memory // MIB} MiB, but the node has only {report.memory // MIB} "
            "MiB, so it would run out first and evict pods. Lower limits.memory."
        )
    unsized = [
        path
        for path, asked in manifest.memory_folders(config).items()
        # A tmpfs with no size may report 0.
        if asked < memory and not 0 < report.sizes.get(path, 0) <= asked + _ROUNDING
    ]
    if unsized:
        yield (
            f"This pod's runtime gave no size limit to {', '.join(unsized)}, as gVisor's shim "
            f"does. Only limits.memory ({memory // MIB} MiB) bounds what is written there, and "
            "reaching that ends the sandbox."
        )


def refusal(report: Report) -> str | None:
    """Why the pod must not be used, with the mend. None if it may be."""
    if report.reached:
        services = one_line(" and ".join(report.reached), 80)
        return (
            f"Refused a pod whose network is open: it can reach the cluster's {services} service. "
            f"{_CLOSE_THE_NETWORK}"
        )
    if len(report.interfaces) > 1:
        return (
            f"Refused a pod with several networks ({one_line(', '.join(report.interfaces), 80)}): "
            "a NetworkPolicy covers only the first. Attach no other network in this namespace."
        )
    if extra := sorted(set(report.writable) - _OURS):
        return (
            f"Refused a pod that can fill the node's disk at {one_line(', '.join(extra), 200)}. "
            "Use an image that declares no VOLUME and whose /root is closed to other users."
        )
    return None
