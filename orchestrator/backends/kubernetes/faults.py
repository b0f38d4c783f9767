"""Turns what the cluster or a pod says into one line with the mend. No I/O."""

from collections.abc import Iterator

from orchestrator.backends.base import out_of_memory
from orchestrator.config.base import MIB
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError, LimitError, OrchestratorError, SandboxError, Status
from orchestrator.guard.isolation.pod_check import PodReport
from orchestrator.guard.isolation.wanted import Json, Wanted
from orchestrator.text import one_line

_ROUNDING = MIB  # to whole pages
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_CREATE_FAILURES = {"CreateContainerError", "CreateContainerConfigError", "RunContainerError"}
_IMAGE_MEND = "`image` must be one that `orchestrator image build` made for the nodes' processor."


def refused(action: str, namespace: str, status: int, message: str) -> OrchestratorError:
    """For an answer of the API server that is not a success."""
    what = f"Cannot {action} in the namespace {namespace}: {quote(message)}."
    if status == 401:
        return ConfigError(f"{what} Renew the credentials in your kubeconfig.")
    if is_quota(status, message):
        return SandboxError(f"{what} Run fewer sandboxes at once, or raise the ResourceQuota.")
    if status == 403 and "RuntimeClass" in message:
        return ConfigError(
            f"{what} Set `runtime` to one that `kubectl get runtimeclass` lists; "
            "deploy/kubernetes/runtime-class.yaml makes one for gVisor."
        )
    if status == 403 and " cannot " in message:
        return ConfigError(
            f"{what} Bind the role in deploy/kubernetes/role.yaml to this account, "
            "and check kubernetes.namespace."
        )
    if status == 404 and message.startswith("namespaces"):
        return ConfigError(f"{what} Apply deploy/kubernetes, or set kubernetes.namespace.")
    if status in (400, 403, 422):
        return ConfigError(f"{what} Change that setting, or the cluster's admission rules.")
    if status == 429:
        return SandboxError(f"{what} The API server is overloaded; start fewer sandboxes at once.")
    return SandboxError(f"{what} Check the cluster's health.")


def is_quota(status: int, message: str) -> bool:
    return status == 403 and "exceeded quota" in message


def running(pod: Json) -> bool:
    return "running" in _container_state(pod)


def container_status(pod: Json) -> Json:
    statuses: list[Json] = pod["status"].get("containerStatuses") or [{}]
    return statuses[0]


def unschedulable(pod: Json) -> str | None:
    """The scheduler's reason. It is not yet a failure: an autoscaler may add a node."""
    condition = _condition(pod, "PodScheduled")
    return quote(condition.get("message", "")) if condition.get("status") == "False" else None


def cannot_start(pod: Json) -> SandboxError | None:
    """A fault of a waiting pod that more waiting is unlikely to cure."""
    waiting = _container_state(pod).get("waiting", {})
    reason, message = waiting.get("reason"), waiting.get("message", "")
    # The kubelet limits its own rate of pulls, and tries again by itself.
    if reason in _PULL_FAILURES and "QPS exceeded" not in message:
        return SandboxError(
            f"The node cannot pull the image: {quote(message)}. Check `image`, and that the "
            "namespace's default service account has the registry's pull secret."
        )
    if reason in _CREATE_FAILURES:
        return SandboxError(
            f"The node cannot make the container: {quote(message)}. "
            "Check `image`, `runtime` and kubernetes.seccomp_profile."
        )
    return None


def too_slow(pod: Json, warnings: list[Json], seconds: float) -> SandboxError:
    waited = f"within {seconds:g} s"
    if reason := unschedulable(pod):
        return SandboxError(
            f"No node took the pod {waited}: {reason}. Add nodes, or lower "
            "kubernetes.cpu_request or kubernetes.memory_request."
        )
    if warnings:
        return SandboxError(
            f"The pod did not start {waited}: {quote(warnings[-1].get('message', ''))}. "
            "Check that the node supports `runtime` and kubernetes.seccomp_profile."
        )
    return SandboxError(
        f"The pod did not start {waited}. A node's first pull of the image may need a longer "
        "kubernetes.start_timeout."
    )


def shortfalls(report: PodReport, wanted: Wanted) -> Iterator[str]:
    """The limits that will not bind as they are set. The node's own memory still does."""
    memory = wanted.limits.memory
    if memory > report.memory + _ROUNDING:
        yield (
            f"limits.memory is {memory // MIB} MiB, but the node has only {report.memory // MIB} "
            "MiB, so it would run out first and evict pods. Lower limits.memory."
        )
    unsized = [
        path
        for path, asked in wanted.memory_folders.items()
        # A tmpfs with no size may report 0.
        if asked < memory and not 0 < report.sizes.get(path, 0) <= asked + _ROUNDING
    ]
    if unsized:
        yield (
            f"This pod's runtime gave no size limit to {', '.join(unsized)}, as gVisor's shim "
            f"does. Only limits.memory ({memory // MIB} MiB) bounds what is written there, and "
            "reaching that ends the sandbox."
        )


def ended(pod: Json | None, limits: Limits, stderr: bytes = b"") -> OrchestratorError | None:
    """Why the pod has ended, or None while it lives. `pod` is None if it no longer exists."""
    if pod and (eviction := _eviction(pod)):
        return eviction
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        return SandboxError(
            "The sandbox's pod was deleted, by a node drain, a person or `orchestrator gc`. "
            "Resume the run, or start it again."
        )
    status = pod["status"]
    terminated = _container_state(pod).get("terminated", {})
    if status.get("reason") == "DeadlineExceeded":
        return LimitError("The pod reached its deadline. Raise limits.timeout.", Status.TIMED_OUT)
    if terminated.get("exitCode") == 0:  # as the guest does when its pipe is cut
        return lost()
    if terminated.get("reason") == "OOMKilled":
        return out_of_memory(limits)
    if terminated.get("reason") == "StartError":
        message = quote(terminated.get("message", ""))
        return SandboxError(f"The container did not start: {message}. {_IMAGE_MEND}")
    if terminated:
        said = f" ({quote(stderr.decode(errors='replace')[-400:])})" if stderr else ""
        return SandboxError(
            f"The container ended with code {terminated['exitCode']}{said}. "
            "`orchestrator doctor` checks the cluster and the image."
        )
    if status.get("phase") == "Failed":
        message = quote(status.get("message", ""))
        return SandboxError(f"The node turned the pod away: {message}. Run it again.")
    return None


def lost() -> SandboxError:
    return SandboxError(
        "The connection to the sandbox's pod was lost, as happens when a node fails or an API "
        "server restarts. Resume the run, or start it again."
    )


def quote(message: str) -> str:
    """The cluster's words, fit to stand inside one of our sentences."""
    return one_line(message.strip().rstrip("."), 500) or "no reason was given"


def _eviction(pod: Json) -> OrchestratorError | None:
    status, disruption = pod["status"], _condition(pod, "DisruptionTarget")
    if status.get("reason") != "Evicted" and disruption.get("status") != "True":
        return None
    message = status.get("message") or disruption.get("message", "")
    what = f"The sandbox's pod was evicted: {quote(message)}."
    if "exceeds the" in message and "limit" in message:
        return LimitError(f"{what} Raise limits.disk.")
    if "low on resource: memory" in message:
        return SandboxError(f"{what} Raise kubernetes.memory_request.")
    return SandboxError(f"{what} Resume the run, or start it again.")


def _container_state(pod: Json) -> Json:
    state: Json = container_status(pod).get("state", {})
    return state


def _condition(pod: Json, kind: str) -> Json:
    conditions: list[Json] = pod["status"].get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})
