"""Runs the probes in real sandboxes, started the way that a run starts them."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
from pydantic import ValidationError

from orchestrator import backends
from orchestrator.backends.base import Container, Launch
from orchestrator.config import SandboxConfig
from orchestrator.config.base import MIB
from orchestrator.errors import SandboxError, Status
from orchestrator.layout import CLAUDE
from orchestrator.run.doctor.check import Check, judge
from orchestrator.run.doctor.isolation import Sight
from orchestrator.wire.guest import BOOT_COMMAND, Guest
from orchestrator.wire.process import Completed, PipeEnded, Process

_LIFETIME = 180
_PROBE_SECONDS = 60
# Each limit is set low and then doubled, so that a probe which is not stopped does no harm.
_MEMORY, _DISK, _PROCESSES = 128 * MIB, 8 * MIB, 64


@dataclass(frozen=True)
class Subject:
    """A sandbox under examination."""

    container: Container
    guest: Guest

    async def probe(self, name: str, amount: int) -> Completed:
        return await self.finish(await self.guest.spawn_program("probes", name, str(amount)))

    async def finish(self, process: Process) -> Completed:
        with anyio.move_on_after(_PROBE_SECONDS):
            return await process.communicate(limit=MIB)
        raise SandboxError(f"A probe took over {_PROBE_SECONDS} s. Try on a quieter machine.")


@asynccontextmanager
async def subject(config: SandboxConfig, **limits: int) -> AsyncIterator[Subject]:
    config = config.model_copy(update={"limits": config.limits.model_copy(update=limits)})
    container = await backends.launch(config, Launch(BOOT_COMMAND, _LIFETIME))
    try:
        async with Guest.boot(container.pipe, config.limits, lifetime=_LIFETIME) as guest:
            yield Subject(container, guest)
    except PipeEnded as error:
        raise await container.diagnose() or error from None
    finally:
        await container.destroy()


async def look(box: Subject) -> Sight:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        done = await box.probe("look", listener.getsockname()[1])
    try:
        return Sight.model_validate_json(done.stdout)
    except ValidationError:
        raise _broken(done) from None


async def agent(box: Subject) -> Check:
    done = await box.finish(await box.guest.spawn([CLAUDE, "--version"]))
    return judge(
        "agent",
        wrong=done.exit_code,
        good=_last_line(done.stdout),
        bad=f"Claude Code ended with code {done.exit_code}: {_last_line(done.stderr)}",
        mend="Run `orchestrator image build`, and check any seccomp profile of your own.",
    )


async def memory(config: SandboxConfig) -> Check:
    async with subject(config, memory=_MEMORY) as box:
        try:
            filled = _filled(await box.probe("memory", 2 * _MEMORY))
        except SandboxError:
            # runc kills the probe, and gVisor the whole sandbox. Either way the engine knows why.
            fault = await box.container.diagnose()
            if not fault or fault.status != Status.OUT_OF_MEMORY:
                raise
            filled = False
    return judge(
        "memory limit",
        wrong=filled,
        good=f"stopped short of twice a trial limit of {_MEMORY // MIB} MiB",
        bad=f"took twice a trial limit of {_MEMORY // MIB} MiB",
        mend="Give the engine the memory cgroup controller, with swap accounting.",
    )


async def disk(config: SandboxConfig) -> Check:
    if config.workspace.storage == "disk" and config.backend == "kubernetes":
        return Check("disk limit", "skip", "the kubelet evicts a pod some time after it is passed")
    async with subject(config, disk=_DISK) as box:
        filled = _filled(await box.probe("disk", 2 * _DISK))
    scope = "each file, not their sum" if config.workspace.storage == "disk" else "the workspace"
    return judge(
        "disk limit",
        wrong=filled,
        good=f"a trial limit of {_DISK // MIB} MiB held; it bounds {scope}",
        bad=f"wrote twice a trial limit of {_DISK // MIB} MiB",
        mend="Use an engine or a kubelet that gives a tmpfs the size that is asked for. gVisor's "
        'shim drops it on some clusters: there, set workspace.storage = "disk".',
    )


async def processes(config: SandboxConfig) -> Check:
    if config.backend == "kubernetes":
        return Check("process limit", "skip", "a pod cannot ask for one; set podPidsLimit on nodes")
    async with subject(config, processes=_PROCESSES) as box:
        filled = _filled(await box.probe("processes", 2 * _PROCESSES))
    return judge(
        "process limit",
        wrong=filled,
        good=f"a trial limit of {_PROCESSES} held",
        bad=f"started twice a trial limit of {_PROCESSES}",
        mend="Give the engine the pids cgroup controller.",
    )


def _filled(done: Completed) -> bool:
    """A probe that crashed proves nothing, so it must not count as one that was stopped."""
    if done.stdout not in (b"true\n", b"false\n"):
        raise _broken(done)
    return done.stdout == b"true\n"


def _broken(done: Completed) -> SandboxError:
    return SandboxError(
        f"The probe ended with code {done.exit_code} ({_last_line(done.stderr)}). "
        "Run `orchestrator image build`, and check any seccomp profile of your own."
    )


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2][:200]
