"""Starts one hardened container, hands over its pipe, and removes it.

Nothing runs until the engine's record of the container has been checked. However a launch ends,
by an error, a cancellation or the death of this process, it leaves no container behind.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Self

import anyio
from anyio.lowlevel import RunVar
from anyio.streams.buffered import BufferedByteReceiveStream

from orchestrator.backends import ownership, seccomp
from orchestrator.backends.base import Isolation, warn_once
from orchestrator.backends.docker import api, diagnosis, image, watchdog
from orchestrator.backends.docker.address import Address
from orchestrator.backends.docker.attach import Attachment
from orchestrator.backends.docker.engine import Engine, described, removal, with_runtime
from orchestrator.backends.docker.find_image import find_image
from orchestrator.config.base import MIB
from orchestrator.config.limits import Limits
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.guard.isolation import docker_check, docker_request, gvisor
from orchestrator.guard.isolation.wanted import Json, Wanted
from orchestrator.tasks import shielded, stage

log = logging.getLogger(__name__)

# An engine given a hundred jobs at once finishes them all late. In turns, most finish early.
_AT_ONCE = 16
_REMOVAL_SECONDS = 60  # on an engine that answers; one that is gone is given up at once
_FAREWELL_SECONDS = 8
_EXIT_SECONDS = 3
_TRIAL_SECONDS = 60
_SHOW_KERNEL = ("/bin/sh", "-c", "cat /proc/version")

_starts: RunVar[anyio.Semaphore] = RunVar("starts")
_removals: RunVar[anyio.Semaphore] = RunVar("removals")
# An engine that shuts down removes a container but not its volume. The next launch does that.
_stranded: dict[Address, list[str]] = {}


@asynccontextmanager
async def launch(wanted: Wanted) -> AsyncIterator["DockerContainer"]:
    async with AsyncExitStack() as stack:
        try:
            async with _turn(_starts):
                engine = await with_runtime(wanted.runtime)
                for volume in _stranded.pop(engine.address, []):
                    with suppress(OrchestratorError):  # then it is left to `gc`
                        await engine.call("DELETE", f"/volumes/{volume}")
                container = DockerContainer(engine, wanted, await _is_gvisor(engine, wanted))
                _warn_if_lowered(wanted.limits, container.limits)
                await stack.enter_async_context(container.running())
        except SandboxError:
            described.clear()  # it may have been replaced or set up anew
            raise
        except OSError as error:
            raise SandboxError(
                f"Cannot start a sandbox: {error.strerror}. Run fewer at once, or raise `ulimit`."
            ) from None
        yield container


def _turn(queue: RunVar[anyio.Semaphore]) -> anyio.Semaphore:
    if queue.get(None) is None:
        queue.set(anyio.Semaphore(_AT_ONCE))
    return queue.get()


def _warn_if_lowered(asked: Limits, given: Limits) -> None:
    if "memory" in asked.model_fields_set and given.memory < asked.memory:
        warn_once(
            f"limits.memory is {asked.memory // MIB} MiB, but the engine can spare only "
            f"{given.memory // MIB} MiB, so that is the limit. "
            "Give the engine more memory, or lower the setting."
        )


async def _is_gvisor(engine: Engine, wanted: Wanted) -> bool:
    """If the engine cannot say, an empty sandbox is asked for its kernel, once."""
    runtime = wanted.runtime or engine.info["DefaultRuntime"]
    if (known := gvisor.by_record(engine.info["Runtimes"][runtime])) is not None:
        return known
    if runtime not in engine.tried_runtimes:
        empty = replace(wanted, command=_SHOW_KERNEL, lifetime=_TRIAL_SECONDS, limits=Limits())
        async with DockerContainer(engine, empty, gvisor=None).running() as trial:
            try:
                with anyio.fail_after(_TRIAL_SECONDS):
                    line = await BufferedByteReceiveStream(trial.pipe).receive_until(b"\n", 4096)
            except (TimeoutError, anyio.IncompleteRead, anyio.DelimiterNotFound):
                raise await trial.diagnose() or SandboxError(
                    f"A container under the runtime {runtime!r} did not name its kernel. "
                    "Check that runtime, or set `runtime` to another."
                ) from None
            engine.tried_runtimes[runtime] = gvisor.by_kernel(line.decode(errors="replace"))
    return engine.tried_runtimes[runtime]


class DockerContainer:
    pipe: Attachment
    isolation: Isolation

    def __init__(self, engine: Engine, wanted: Wanted, gvisor: bool | None) -> None:
        """`gvisor` is None for the trial that finds that out."""
        self.limits = docker_request.fitted(wanted.limits, engine.info)
        self._engine, self._wanted, self._gvisor = engine, wanted, gvisor
        self._name = ownership.new_name()
        self._path = f"/containers/{self._name}"
        self._volumes: list[str] = []
        self._started = self._removed = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        engine, wanted = self._engine, self._wanted
        stage("find image")
        asked = docker_request.request(
            wanted,
            image=await find_image(engine, wanted.image),
            info=engine.info,
            seccomp=seccomp.load(wanted.seccomp, engine.architecture),
            marks=ownership.labels(wanted.lifetime),
            gvisor=bool(self._gvisor),
        )
        attach = engine.target(f"{self._path}/attach?stream=1&stdin=1&stdout=1&stderr=1")
        async with AsyncExitStack() as stack:
            watch = stack.enter_context(ExitStack())
            watch.enter_context(
                watchdog.watching(engine.address, engine.target(removal(self._name)))
            )
            stack.push_async_callback(self._remove)
            stage("create")
            await self._create(asked)
            stage("attach")  # first, or the earliest output would be lost
            stream = await stack.enter_async_context(api.connected(engine.address))
            self.pipe = Attachment(stream, await api.upgrade(engine.address, stream, attach))
            stage("start")
            await engine.call("POST", f"{self._path}/start")
            self._started = True
            watch.close()
            yield self

    async def diagnose(self) -> OrchestratorError | None:
        if self._removed:
            return None
        return await diagnosis.ask(self._engine, self.isolation.container, self.pipe, self.limits)

    async def _create(self, asked: Json) -> None:
        engine = self._engine
        with shielded():  # the engine finishes a creation that we abandon, after our removal
            made = await engine.call("POST", f"/containers/create?name={self._name}", asked)
        applied = await engine.call("GET", f"{self._path}/json")
        verdict = docker_check.judge(asked, applied, made.get("Warnings") or [], engine.info)
        if not verdict.allowed:
            raise SandboxError(f"{verdict.reason} {verdict.mend}")
        self._volumes = [one["Name"] for one in applied["Mounts"] if one["Type"] == "volume"]
        self.isolation = Isolation(
            backend="docker",
            container=applied["Id"],
            image=self._wanted.image or image.default_name(),
            image_digest=applied["Image"],
            runtime=applied["HostConfig"]["Runtime"],
            seccomp=self._wanted.seccomp,
            gvisor=bool(self._gvisor),
        )

    async def _remove(self) -> None:
        self._removed, engine = True, self._engine
        try:
            with shielded():
                async with _turn(_removals):
                    if not self._started:
                        with anyio.fail_after(_REMOVAL_SECONDS):
                            return await engine.remove(self._name)
                    # The engine finishes removing one that has run, whether or not we stay.
                    with anyio.move_on_after(_FAREWELL_SECONDS):
                        await self._let_gvisor_exit()
                        await engine.remove(self._name)
        except (OrchestratorError, OSError):
            _stranded.setdefault(engine.address, []).extend(self._volumes)
            log.warning("The engine may still hold %s. If so, run `orchestrator gc`.", self._name)

    async def _let_gvisor_exit(self) -> None:
        """A gVisor sandbox that is killed while it exits can stall containerd for a minute."""
        if self._gvisor is not False:
            with anyio.move_on_after(_EXIT_SECONDS), suppress(OrchestratorError):
                await self._engine.call("POST", f"{self._path}/wait?condition=removed")
