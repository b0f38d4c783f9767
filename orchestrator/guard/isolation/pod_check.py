"""Judges a pod: as the API server admitted it, and by its own report on what a spec cannot show.

Admission may rewrite anything. So each difference is refused unless it is known to be harmless,
and a field that this file has never heard of is refused too. Values are never shown: an injected
one may be a secret. Only `spec` is compared, not labels or annotations.

A cluster with no enforcer accepts a NetworkPolicy and ignores it, so only trying tells. The report
can be believed because nothing but the image has run in the pod yet.
"""

from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from orchestrator.guard.isolation.pod_request import CONTAINER, LENDER, VOLUMES
from orchestrator.guard.isolation.wanted import Json
from orchestrator.guard.verdict import ALLOW, Denied, Verdict
from orchestrator.text import one_line

_HARMLESS = {
    # Where and when the pod runs.
    "affinity",
    "nodeName",
    "nodeSelector",
    "overhead",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "schedulerName",
    "schedulingGates",
    "tolerations",
    "topologySpreadConstraints",
    "imagePullSecrets",
    # Defaults that put nothing into the container.
    "dnsPolicy",
    "serviceAccount",
    "serviceAccountName",
} | {
    f"{container}.{field}"
    for container in (f"containers[{CONTAINER}]", f"initContainers[{LENDER}]")
    for field in (
        "resizePolicy",
        "resources.requests",
        "terminationMessagePolicy",
        # Where the image comes from: a mirror, or a tag pinned to its digest. That is recorded.
        "image",
        "imagePullPolicy",
    )
}
# A cluster may choose a runtime for a pod that names none, but not replace the one named.
_HARMLESS_TO_ADD = {"runtimeClassName"}


class PodReport(BaseModel):
    """What the pod's first process found, before it became the command."""

    interfaces: list[str]
    reached: list[str]
    writable: list[str]
    kernel: str
    memory: int
    sizes: dict[str, int]
    variables: dict[str, str] = {}
    folder: str = "/"


def judge_admission(asked: Json, admitted: Json) -> Verdict:
    found = ", ".join(_compare(asked["spec"], admitted["spec"], ""))
    if not found:
        return ALLOW
    reason = f"Refused a pod that the cluster's admission rules changed: {one_line(found, 400)}."
    namespace = admitted["metadata"]["namespace"]
    mend = f"Exempt the namespace {namespace} from the webhook or policy that does so."
    return Verdict("deny", reason, "admission", mend)


def read_report(line: bytes) -> PodReport:
    try:
        return PodReport.model_validate_json(line)
    except ValidationError:
        reason = "Refused a pod whose report on itself is unreadable."
        raise Denied(reason, "report", "Check `image`.") from None


def judge_report(report: PodReport) -> Verdict:
    if report.reached:
        services = one_line(" and ".join(report.reached), 80)
        why = f"whose network is open: it can reach the cluster's {services} service"
        mend = (
            "Apply deploy/kubernetes/network-policy.yaml on a cluster that enforces NetworkPolicy, "
            "or set `runtime` to a RuntimeClass with no network."
        )
    elif len(report.interfaces) > 1:
        names = one_line(", ".join(report.interfaces), 80)
        why = f"with several networks ({names}): a NetworkPolicy covers only the first"
        mend = "Attach no other network in this namespace."
    elif extra := sorted(set(report.writable) - VOLUMES.keys()):
        why = f"that can fill the node's disk at {one_line(', '.join(extra), 200)}"
        mend = (
            "Use an image that declares no VOLUME and whose /root is closed to other users. "
            "A service can name its volumes in `writable`."
        )
    else:
        return ALLOW
    return Verdict("deny", f"Refused a pod {why}.", "report", mend)


def _compare(asked: object, admitted: object, path: str) -> Iterator[str]:
    """What admission did that may weaken the sandbox, such as "added volumes[token]"."""
    if asked == admitted or path in _HARMLESS:
        return
    if asked is None:
        if path not in _HARMLESS_TO_ADD:
            yield f"added {path}"
        return
    if admitted is None:
        yield f"removed {path}"
        return
    ours, theirs = _parts(asked, path), _parts(admitted, path)
    if ours is None or theirs is None:
        yield f"changed {path}"
        return
    for part in sorted(ours.keys() | theirs.keys()):
        yield from _compare(ours.get(part), theirs.get(part), part)


def _parts(value: object, path: str) -> dict[str, object] | None:
    """An object's fields or a list's named items, by path. None for what is compared whole."""
    if isinstance(value, dict):
        return {f"{path}.{key}".lstrip("."): part for key, part in value.items()}
    if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
        named: dict[str, object] = {f"{path}[{item['name']}]": item for item in value}
        if len(named) == len(value):  # a second item of one name must not hide behind the first
            return named
    return None
