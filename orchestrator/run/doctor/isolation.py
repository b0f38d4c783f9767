"""Judges what the probe saw inside a sandbox. Pure.

The report can be believed because nothing but the image and our probe has run there. These checks
find a weak engine or cluster; they cannot find an image that is built to lie.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath

from pydantic import BaseModel

from orchestrator.backends.base import Isolation
from orchestrator.egress.echo import Mask
from orchestrator.layout import HOME, WORKSPACE
from orchestrator.run.doctor.check import Check, judge

# What a sandbox asks for, what every runtime adds, and the file that a kubelet adds.
_OWN_MOUNTS = {"/", "/tmp", HOME, WORKSPACE, "/root/termination-log"}
_OWN_MOUNTS |= {"/etc/hosts", "/etc/hostname", "/etc/resolv.conf"}
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_DEBUGGING = {"ptrace", "process_vm_readv"}

_ELSEWHERE = "Look for an engine plug-in, a runtime wrapper or an admission webhook that "


class Sight(BaseModel):
    """What `guest.probes.look` reports."""

    ids: list[int]
    capabilities: int
    no_new_privileges: bool
    root_writable: bool
    mounts: list[str]
    interfaces: list[str]
    dialled: bool
    guest_pid: int
    environment: dict[str, str]
    filtered: bool
    allowed_calls: list[str]
    gvisor: bool


def checks(seen: Sight, isolation: Isolation, key: Mask | None) -> Iterator[Check]:
    yield from _privileges(seen)
    yield from _files(seen)
    yield from _network(seen, isolation)
    yield judge(
        "process view",
        wrong=seen.guest_pid != 1,
        good="sees only its own processes",
        bad="shares its process namespace, or its first process is not ours",
        mend=_ELSEWHERE + "shares a process namespace or adds an init.",
    )
    yield _secrets(seen, key)
    yield _kernel(seen, isolation)
    yield _system_calls(seen, isolation)


def _privileges(seen: Sight) -> Iterator[Check]:
    yield judge(
        "user",
        wrong=0 in seen.ids,
        good=f"runs as user {seen.ids[0]}",
        bad="runs as root, or in root's group",
        mend=_ELSEWHERE + "changes the user or adds groups.",
    )
    yield judge(
        "capabilities",
        wrong=seen.capabilities,
        good="has none",
        bad=f"has or can gain capabilities ({seen.capabilities:#x})",
        mend=_ELSEWHERE + "adds capabilities.",
    )
    yield judge(
        "escalation",
        wrong=not seen.no_new_privileges,
        good="a setuid program gains nothing",
        bad="a setuid program can gain rights",
        mend=_ELSEWHERE + "drops no-new-privileges.",
    )


def _files(seen: Sight) -> Iterator[Check]:
    yield judge(
        "root",
        wrong=seen.root_writable,
        good="the image's files are read-only",
        bad="the root file system can be written",
        mend=_ELSEWHERE + "makes the root writable.",
    )
    foreign = [
        path
        for path in seen.mounts
        if path not in _OWN_MOUNTS
        and not any(map(PurePosixPath(path).is_relative_to, _KERNEL_FOLDERS))
    ]
    yield judge(
        "mounts",
        wrong=foreign,
        good="no mount but its own",
        bad=f"has mounts that are not its own: {', '.join(foreign)}",
        mend=_ELSEWHERE + "adds mounts, or a VOLUME line in the image.",
    )


def _network(seen: Sight, isolation: Isolation) -> Iterator[Check]:
    names = ", ".join(seen.interfaces)
    if seen.interfaces and isolation.backend == "kubernetes":
        closed = "which the pod's start-up check found closed to the cluster's API and DNS"
        yield Check("network", "skip", f"has {names}, {closed}; the rest is up to NetworkPolicy")
    else:
        yield judge(
            "network",
            wrong=seen.interfaces,
            good="has no interface but loopback",
            bad=f"has a way out through {names}",
            mend=_ELSEWHERE + "attaches a network.",
        )
    yield judge(
        "host ports",
        wrong=seen.dialled,
        good="cannot reach a port on this machine's loopback",
        bad="reached doctor's listener on this machine's loopback",
        mend=_ELSEWHERE + "shares the host's network.",
    )


def _secrets(seen: Sight, key: Mask | None) -> Check:
    if key is None:
        return Check("secrets", "skip", "there is no model key to look for")
    variables = {name: value.encode() for name, value in seen.environment.items()}
    leaks = [name for name, value in variables.items() if key.whole(value) != value]
    return judge(
        "secrets",
        wrong=leaks,
        good="no variable inside holds the model key",
        bad=f"the model key is inside, in {', '.join(leaks)}",
        mend="Take it out of the image or whatever adds it, and replace the key.",
    )


def _kernel(seen: Sight, isolation: Isolation) -> Check:
    if seen.gvisor and not isolation.gvisor:
        detail = f"the runtime {isolation.runtime} is gVisor, but was not known for it"
        return Check("kernel", "fail", detail, "Register gVisor's program by its own name, runsc.")
    if seen.gvisor:
        return Check("kernel", "pass", "gVisor answers its system calls, not the host's kernel")
    if isolation.gvisor or any(name in isolation.runtime for name in ("runsc", "gvisor")):
        mend = "Point that runtime at gVisor's runsc in the engine's or the node's settings."
        return Check("kernel", "fail", f"the runtime {isolation.runtime} is not gVisor", mend)
    return Check("kernel", "skip", 'not gVisor; runtime = "runsc" adds that layer')


def _system_calls(seen: Sight, isolation: Isolation) -> Check:
    if seen.gvisor:
        return Check(
            "system calls",
            "skip",
            "gVisor ignores the seccomp profile: calls such as ptrace reach gVisor's own kernel, "
            "which has a filter of its own towards the host",
        )
    if not seen.filtered:
        mend = "Use an engine with seccomp, and a profile that filters."
        return Check("system calls", "fail", "no seccomp filter is in force", mend)
    profile = isolation.seccomp
    chosen = _DEBUGGING if PurePosixPath(profile).name.startswith("debug") else set()
    unwanted = [call for call in seen.allowed_calls if call not in chosen]
    refused = "ptrace, " if "ptrace" not in seen.allowed_calls else ""
    return judge(
        "system calls",
        wrong=unwanted,
        good=f"the profile {profile} refuses {refused}io_uring, namespaces and unusual sockets",
        bad=f"the profile {profile} allows {', '.join(unwanted)}",
        mend="Copy seccomp/default-*.json to the nodes and set kubernetes.seccomp_profile."
        if isolation.backend == "kubernetes"
        else 'Set seccomp = "default", or take those calls out of your profile.',
    )
