"""Starts one pod, hands over its pipe, and deletes it.

The pipe is handed over only after the pod as admitted has been checked and its network shown to be
closed. A launch that fails or is cancelled deletes its pod; if this process dies, the pod ends.
One that has tampered with its pipe, as `kill -9 -1` does, then lasts until its deadline or `gc`.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Self

import anyio

from orchestrator.backends import ownership
from orchestrator.backends.base import ImageSettings, Isolation, out_of_memory, warn_once
from orchestrator.backends.kubernetes import faults
from orchestrator.backends.kubernetes.api import LABELS, Api
from orchestrator.backends.kubernetes.pipe import ExecPipe
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError, OrchestratorError, SandboxError
from orchestrator.guard.isolation import gvisor, pod_check, pod_request
from orchestrator.guard.isolation.wanted import Json, Wanted
from orchestrator.guard.verdict import Denied, Verdict
from orchestrator.layout import KIT, KIT_PYTHON, PYTHON
from orchestrator.tasks import background, stage
from orchestrator.wire import programs

log = logging.getLogger(__name__)

_UNCLAIMED_SECONDS = 60  # a live host connects within a second or two of the pod's start
_REPORT_SECONDS = 60  # the network probe takes five at most, but a busy node is slow to exec
_DIAGNOSIS_SECONDS = 6  # the kubelet looks at its containers once a second, then tells the server
_REMOVAL_SECONDS = 15

_PIPE_ENDED = (anyio.EndOfStream, anyio.BrokenResourceError)
# An autoscaler would otherwise evict a sandbox in mid-run to empty its node.
_STAY = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


@asynccontextmanager
async def launch(wanted: Wanted, settings: KubernetesSettings) -> AsyncIterator["Pod"]:
    async with AsyncExitStack() as stack:
        try:
            asked = manifest(wanted, settings)
            if wanted.limits.processes != Limits().processes:
                warn_once(
                    "A pod cannot apply limits.processes. Set podPidsLimit on the nodes' kubelets."
                )
            api = await stack.enter_async_context(aclosing(await Api.connect(settings)))
            pod = await stack.enter_async_context(Pod(api, wanted, settings, asked).running())
        except Denied as denial:
            raise _refusal(denial.verdict) from None
        yield pod


def manifest(wanted: Wanted, settings: KubernetesSettings) -> Json:
    """The pod to ask for. Its command waits behind inside/first.py."""
    if not wanted.image:
        raise ConfigError(
            "The Kubernetes back end needs `image`, because a cluster cannot use the local one. "
            "Run `orchestrator image build`, push the result to your registry and set `image`."
        )
    if wanted.packages:
        flags = " ".join(f"--package {name}" for name in wanted.packages)
        raise ConfigError(
            f"A cluster cannot add environment.packages. Run `orchestrator image build {flags}`, "
            "push the result, set `image` to it, and set environment.packages = []."
        )
    marks = ownership.labels(pod_request.deadline(wanted, settings))
    metadata = {"name": ownership.new_name(), "labels": LABELS, "annotations": marks | _STAY}
    patience = str(min(_UNCLAIMED_SECONDS, settings.start_timeout))
    command = (*_program("first", wanted), patience, *wanted.command)
    make_kit = [PYTHON, *programs.arguments("kit"), KIT]
    return pod_request.request(replace(wanted, command=command), settings, metadata, make_kit)


class Pod:
    pipe: ExecPipe
    isolation: Isolation
    image_settings: ImageSettings
    has_layer = False

    def __init__(self, api: Api, wanted: Wanted, settings: KubernetesSettings, asked: Json) -> None:
        self.limits = wanted.limits
        self._api, self._wanted, self._settings, self._asked = api, wanted, settings, asked
        self._name: str = asked["metadata"]["name"]
        self._kills_reported = 0
        self._deleted = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        try:
            stage("create")
            admitted = await self._api.create(self._asked)
            _require(pod_check.judge_admission(self._asked, admitted))
            stage("start")
            running = await self._wait_until_running(admitted)
            # A controller may have changed it since.
            _require(pod_check.judge_admission(self._asked, running))
            stage("attach")
            self.pipe = await self._execute("hand_over")
            async with self.pipe, background(self.pipe.keep_alive):
                seen = pod_check.read_report(await self._report())
                _require(pod_check.judge_report(seen))
                for shortfall in faults.shortfalls(seen, self._wanted):
                    warn_once(shortfall)
                self.isolation = _isolation(running, seen)
                self.image_settings = ImageSettings(seen.variables, seen.folder)
                yield self
        finally:
            await self._delete()

    async def gauge_disk(self, free_room: Callable[[], Awaitable[int]]) -> None:
        """The kubelet does its own measuring."""

    async def overflow(self) -> OrchestratorError:
        """The kubelet evicts such a pod."""
        await anyio.sleep_forever()
        raise AssertionError

    async def diagnose(self) -> OrchestratorError | None:
        if self._deleted:
            return None
        with anyio.move_on_after(_DIAGNOSIS_SECONDS):
            try:
                if not self.pipe.ended and await self._killed_for_memory():
                    return out_of_memory(self.limits)
                async with aclosing(self._api.follow(self._name)) as changes:
                    async for pod in changes:
                        fault = faults.ended(pod, self.limits, self.pipe.stderr)
                        if fault or not self.pipe.ended:
                            return fault
            except OrchestratorError as error:
                return error
        return faults.lost() if self.pipe.ended else None

    async def _wait_until_running(self, pod: Json) -> Json:
        warned = False
        with anyio.move_on_after(self._settings.start_timeout):
            async with aclosing(self._api.follow(self._name)) as changes:
                async for change in changes:
                    pod = change or pod
                    if fault := faults.ended(change, self.limits) or faults.cannot_start(pod):
                        raise fault
                    if faults.running(pod):
                        return pod
                    if (reason := faults.unschedulable(pod)) and not warned:
                        log.warning("Waiting for a node: %s.", reason)
                        warned = True
        warnings = []
        with anyio.move_on_after(_DIAGNOSIS_SECONDS), suppress(OrchestratorError):
            warnings = await self._api.warnings(self._name)
        raise faults.too_slow(pod, warnings, self._settings.start_timeout)

    async def _execute(self, program: str) -> ExecPipe:
        return ExecPipe(await self._api.execute(self._name, _program(program, self._wanted)))

    async def _report(self) -> bytes:
        with suppress(*_PIPE_ENDED), anyio.move_on_after(_REPORT_SECONDS):
            return await self.pipe.receive_line(2**18)
        raise await self.diagnose() or SandboxError(
            "The pod did not report on its network. Check the node's health."
        )

    async def _killed_for_memory(self) -> bool:
        """Whether there is a new kill. A pod's status tells of one only if the whole pod died."""
        with suppress(OrchestratorError, ValueError, *_PIPE_ENDED):
            async with await self._execute("oom_kills") as said:
                kills = int(await said.receive_line(20))
            earlier, self._kills_reported = self._kills_reported, kills
            return kills > earlier
        return False

    async def _delete(self) -> None:
        self._deleted = True
        try:
            if self._api.may_have_made_pod:
                with anyio.fail_after(_REMOVAL_SECONDS, shield=True):
                    await self._api.delete(self._name)
        except (OrchestratorError, TimeoutError):
            log.warning("Could not delete the pod %s. Run `orchestrator gc`.", self._name)


def _program(name: str, wanted: Wanted) -> tuple[str, ...]:
    """The command that runs one of the files in `inside`."""
    python = KIT_PYTHON if wanted.plain_image else (PYTHON,)
    return *python, *programs.FLAGS, programs.source(f"{__package__}.inside.{name}")


def _require(verdict: Verdict) -> None:
    if not verdict.allowed:
        raise _refusal(verdict)


def _refusal(verdict: Verdict) -> ConfigError:
    return ConfigError(f"{verdict.reason} {verdict.mend}")


def _isolation(pod: Json, seen: pod_check.PodReport) -> Isolation:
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
