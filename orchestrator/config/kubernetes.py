"""The `[kubernetes]` section."""

from pydantic import Field

from orchestrator.config.base import MIB, Duration, Section, Size


class KubernetesSettings(Section):
    """The Kubernetes back end."""

    namespace: str = Field(default="orchestrator", pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")
    """The namespace that holds the pods. That of the kubeconfig's context is not used."""
    context: str | None = None
    """A context of the kubeconfig. Unset: the current one or, with no kubeconfig, the account of
    the pod that this process runs in."""
    seccomp_profile: str | None = None
    """A profile on every node, as a path below the kubelet's `seccomp` folder. Unset: the
    container runtime's default profile."""
    cpu_request: float = Field(default=0.1, ge=0.001)
    """The cores that the scheduler sets aside for a sandbox. It may use up to `limits.cpus`."""
    memory_request: Size = 512 * MIB
    """The memory that the scheduler sets aside for a sandbox. It may use up to `limits.memory`,
    but a node that runs short evicts pods that use more than this."""
    start_timeout: Duration = 5 * 60
    """How long to wait for a node, the image and the pod's start."""
