"""Starts one pod and hands over its pipe.

The pipe is handed over only after the pod as admitted has been checked and its network shown to be
closed. A launch that fails or is cancelled deletes its pod; if this process dies, the pod ends.
"""

import asyncio
import functools
import logging
import secrets
from contextlib import aclosing, suppress

import anyio

from orchestrator.backends import ownership
from orchestrator.backends.base import Isolation, Launch
from orchestrator.backends.faults import out_of_memory
from orchestrator.backends.kubernetes import faults, manifest, report
from orchestrator.backends.kubernetes.api import Api
from orchestrator.backends.kubernetes.manifest import Json
from orchestrator.backends.kubernetes.pipe import ExecPipe
from orchestrator.backends.teardown import to_its_end
from orchestrator.config import SandboxConfig
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError, OrchestratorError, SandboxError
from orchestrator.guard.isolation import admission, gvisor
from orchestrator.text import one_line

log = logging.getLogger(__name__)

_REPORT_SECONDS = 60  # the network probe takes five at most, but a busy node is slow to exec
_DIAGNOSIS_SECONDS = 6  # the kubelet looks at its containers once a second, then tells the server
_REMOVAL_SECONDS = 15

_PIPE_ENDED = (anyio.EndOfStream, anyio.BrokenResourceError)


async def launch(config: SandboxConfig, what: Launch) -> "Pod":
    # We choose the name, so that we can delete the pod even if we never hear that it was made.
    name = f"orchestrator-{secrets.token_hex(8)}"
    asked = manifest.build(config, what, name, ownership.labels(manifest.lifetime(config, what)))
    if config.limits.processes != Limits().processes:
        _warn_once("A pod cannot apply limits.processes. Set podPidsLimit on the nodes' kubelets.")
    pod = Pod(await Api.connect(config.kubernetes), config, name)
    try:
        await pod.start(asked)
    except BaseException:
        await pod.destroy()
        raise
    return pod


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class Pod:
    pipe: ExecPipe
    isolation: Isolation

    def __init__(self, api: Api, config: SandboxConfig, name: str) -> None:
        self._api, self._config, self._name = api, config, name
        self.limits = config.limits
        self._kills_reported = 0
        self._destruction: asyncio.Task[None] | None = None

    async def start(self, asked: Json) -> None:
        admitted = await self._api.create(asked)
        _require_unchanged(asked, admitted)
        running = await self._wait_until_running(admitted)
        _require_unchanged(asked, running)  # a controller may have changed it since
        seen = await self._connect()
        if refusal := report.refusal(seen):
            raise ConfigError(refusal)
        for shortfall in report.shortfalls(seen, self._config):
            _warn_once(shortfall)
        self.isolation = _isolation(running, seen)

    async def _wait_until_running(self, pod: Json) -> Json:
        warned = False
        with anyio.move_on_after(self._config.kubernetes.start_timeout):
            async with aclosing(self._api.follow(self._name)) as changes:
                async for change in changes:
                    pod = change or pod
                    if fault := faults.ended(change, self._config) or faults.cannot_start(pod):
                        raise fault
                    if faults.running(pod):
                        return pod
                    if (reason := faults.unschedulable(pod)) and not warned:
                        log.warning("Waiting for a node: %s.", reason)
                        warned = True
        warnings = []
        with anyio.move_on_after(_DIAGNOSIS_SECONDS), suppress(OrchestratorError):
            warnings = await self._api.warnings(self._name)
        raise faults.too_slow(pod, warnings, self._config)

    async def _connect(self) -> report.Report:
        self.pipe = ExecPipe(await self._api.execute(self._name, manifest.program("hand_over")))
        try:
            with anyio.fail_after(_REPORT_SECONDS):
                line = await self.pipe.receive_line(2**14)
        except (*_PIPE_ENDED, TimeoutError):
            raise await self.diagnose() or SandboxError(
                "The pod did not report on its network. Check the node's health."
            ) from None
        return report.read(line)

    async def diagnose(self) -> OrchestratorError | None:
        if self._destruction:
            return None  # all that the cluster would tell of is our own delete
        with anyio.move_on_after(_DIAGNOSIS_SECONDS):
            try:
                if not self.pipe.ended and await self._killed_for_memory():
                    return out_of_memory(self._config.limits)
                async with aclosing(self._api.follow(self._name)) as changes:
                    async for pod in changes:
                        fault = faults.ended(pod, self._config, self.pipe.stderr)
                        if fault or not self.pipe.ended:
                            return fault
            except OrchestratorError as error:
                return error
        return faults.lost() if self.pipe.ended else None

    async def _killed_for_memory(self) -> bool:
        """Whether there is a new kill. A pod's status tells of one only if the whole pod died."""
        with suppress(OrchestratorError, ValueError, *_PIPE_ENDED):
            session = await self._api.execute(self._name, manifest.program("oom_kills"))
            async with ExecPipe(session) as answer:
                kills = int(await answer.receive_line(20))
            earlier, self._kills_reported = self._kills_reported, kills
            return kills > earlier
        return False

    async def destroy(self) -> None:
        self._destruction = self._destruction or asyncio.create_task(self._remove())
        await to_its_end(self._destruction)

    async def _remove(self) -> None:
        try:
            if hasattr(self, "pipe"):
                await self.pipe.aclose()
            if self._api.may_have_made_pod:
                with anyio.fail_after(_REMOVAL_SECONDS):
                    await self._api.delete(self._name)
        except (OrchestratorError, TimeoutError):
            log.warning("Could not delete the pod %s. Run `orchestrator gc`.", self._name)
        finally:
            await self._api.aclose()


def _require_unchanged(asked: Json, admitted: Json) -> None:
    if found := admission.differences(asked, admitted):
        raise ConfigError(
            f"Refused a pod that the cluster's admission rules changed: "
            f"{one_line(', '.join(found), 400)}. Exempt the namespace "
            f"{admitted['metadata']['namespace']} from the webhook or policy that does so."
        )


def _isolation(pod: Json, seen: report.Report) -> Isolation:
    spec = pod["spec"]
    profile = spec["securityContext"]["seccompProfile"]
    return Isolation(
        backend="kubernetes",
        container=f"{pod['metadata']['namespace']}/{pod['metadata']['name']}",
        image=spec["containers"][0]["image"],
        image_digest=faults.container_status(pod)["imageID"].rpartition("@")[2],
        runtime=spec.get("runtimeClassName", "default"),
        seccomp="/".join(filter(None, [profile["type"], profile.get("localhostProfile")])),
        gvisor=gvisor.by_kernel(seen.kernel),
    )
