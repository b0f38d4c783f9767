"""Tells whether a runtime is gVisor. Its name shows nothing, since anyone may choose that."""

import posixpath

from orchestrator.guard.isolation.wanted import Json

_PROGRAMS = {"runsc": True, "runc": False, "crun": False}
_FEATURES = "org.opencontainers.runtime-spec.features"
_MADE_UP_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # all that older releases give away


def by_record(record: Json) -> bool | None:
    """By a runtime's entry in `docker info`. None for a wrapper, or a shim, which has no path."""
    if "org.opencontainers.runc.version" in (record.get("status") or {}).get(_FEATURES, ""):
        return False
    return _PROGRAMS.get(posixpath.basename(record.get("path", "")))


def by_kernel(version: str) -> bool:
    """By /proc/version, read inside a container in which nothing else has run."""
    return "-gvisor " in version or _MADE_UP_BUILD in version
