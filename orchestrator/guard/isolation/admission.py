"""Compares the pod that the API server admitted with the one that was asked for.

Admission may rewrite anything. So each difference is refused unless it is known to be harmless,
and a field that this file has never heard of is refused too. Values are never shown: an injected
one may be a secret.
"""

from collections.abc import Iterator

from orchestrator.backends.kubernetes.manifest import CONTAINER, Json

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
    f"containers[{CONTAINER}].resizePolicy",
    f"containers[{CONTAINER}].resources.requests",
    # Where the image comes from: a mirror, or a tag pinned to its digest. The result is recorded.
    "imagePullSecrets",
    f"containers[{CONTAINER}].image",
    f"containers[{CONTAINER}].imagePullPolicy",
    # Defaults that put nothing into the container.
    "dnsPolicy",
    "serviceAccount",
    "serviceAccountName",
    f"containers[{CONTAINER}].terminationMessagePolicy",
}
# A cluster may choose a runtime for a pod that names none, but not replace the one named.
_HARMLESS_TO_ADD = {"runtimeClassName"}


def differences(asked: Json, admitted: Json) -> list[str]:
    """What admission did that may weaken the sandbox, such as "added volumes[token]"."""
    return list(_compare(asked["spec"], admitted["spec"], ""))


def _compare(asked: object, admitted: object, path: str) -> Iterator[str]:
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
