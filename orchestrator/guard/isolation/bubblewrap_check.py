"""Compares what the kernel says of a sandbox's first process with what we asked.

The host reads all of it in its own /proc, before that process has been sent anything to run. This
finds a bwrap that drops an option or adds a mount. One that means to deceive runs as the user.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from orchestrator.guard.gate.crossing import within
from orchestrator.guard.isolation.bubblewrap_request import Root, memory_folders
from orchestrator.guard.isolation.wanted import Wanted
from orchestrator.guard.verdict import ALLOW, Verdict

NAMESPACES = ("user", "mnt", "pid", "ipc", "net", "uts", "cgroup")
_DEVICES = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")}
_KERNELS = {"/proc": "proc", "/dev/pts": "devpts"}
_COVERS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus")  # bwrap's own


@dataclass(frozen=True)
class Process:
    """Its files in /proc, as text."""

    status: str
    mountinfo: str
    limits: str
    namespaces: Mapping[str, str]

    def __getitem__(self, field: str) -> list[str]:
        found = re.search(rf"(?m)^{field}:(.*)", self.status)
        return found[1].split() if found else []


def judge(wanted: Wanted, root: Root, first: Process, host: Process, parent: int) -> Verdict:
    """`host` is this process, and `parent` the bwrap that it started."""
    found = [*_rights(first, host, parent), *_limits(wanted, first)]
    found += _mounts(wanted, root, first.mountinfo)
    reason = f"Bubblewrap would run a weaker sandbox than was asked for: {'; '.join(found)}."
    mend = "Set bubblewrap.program to your distribution's own bwrap, or use another back end."
    return Verdict("deny", reason, "bubblewrap", mend) if found else ALLOW


def judge_later(wanted: Wanted, root: Root, mountinfo: str) -> Verdict:
    """What the host mounts below a folder that is shown appears inside, and is not read-only."""
    found = "; ".join(_mounts(wanted, root, mountinfo))
    reason = f"The host has mounted something where the sandbox sees it: {found}."
    mend = "Resume the run, and it will be read-only."
    return Verdict("deny", reason, "bubblewrap", mend) if found else ALLOW


def _rights(first: Process, host: Process, parent: int) -> Iterator[str]:
    if first["PPid"] != [str(parent)] or first["NSpid"][-1:] != ["1"]:
        yield "its first process is not ours"
    for kind in NAMESPACES:
        if first.namespaces[kind] == host.namespaces[kind]:
            yield f"it shares the host's {kind} namespace"
    if first["NSsid"] != first["NSpid"]:
        yield "it has no session of its own"
    if "0" in (first["Uid"] or ["0"]) + (first["Gid"] or ["0"]):
        yield "to the host it is root, or in root's group"
    # conda-forge's bwrap 0.11.1 fails here: it leaves the four newest in the bounding set.
    sets = ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb")
    if held := [name for name in sets if first[name] != ["0" * 16]]:
        yield f"it has capabilities in {', '.join(held)}"
    if first["NoNewPrivs"] != ["1"]:
        yield "a setuid program can gain rights"
    if first["Seccomp_filters"] in ([], host["Seccomp_filters"]):
        yield "it has no seccomp filter of its own"


def _limits(wanted: Wanted, first: Process) -> Iterator[str]:
    none = dict.fromkeys(["core file size", "nice priority", "realtime priority"], 0)
    for name, most in (none | {"processes": wanted.limits.processes}).items():
        if not re.search(rf"(?m)^Max {name} +{most} +{most} ", first.limits):
            yield f"its limit on {name} is not {most}"


def _mounts(wanted: Wanted, root: Root, mountinfo: str) -> Iterator[str]:
    sizes = memory_folders(wanted)
    for line in mountinfo.split("\n")[:-1]:
        own, _, of_the_store = line.partition(" - ")
        spelt, flags = own.split(" ")[4:6]
        kind, _, options = of_the_store.split(" ", 2)
        path = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), spelt)
        if path in sizes:
            size = re.search(r"\bsize=(\d+)k", options)
            # The kernel rounds up to a page, which is 64 KiB at most.
            if kind != "tmpfs" or not size or int(size[1]) > sizes[path] // 1024 + 64:
                yield f"{path} is not memory of the size that was asked for"
        elif path in _DEVICES or _KERNELS.get(path) == kind:
            continue
        elif "ro" not in flags.split(","):
            yield f"it can write to {path}"
        elif path in ("/", "/dev"):
            if kind != "tmpfs":
                yield f"{path} is the host's"
        elif not any(within(path, each) for each in (*root.shown, *_COVERS)):
            yield f"it has a mount at {path}"
