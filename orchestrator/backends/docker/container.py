"""Starts one hardened container and hands over its pipe.

Nothing runs until the engine's record of the container has been checked. However a launch ends,
by an error, a cancellation or the death of this process, it leaves no container behind.
"""

import asyncio
import contextlib
import functools
import logging
import secrets

import anyio
import tenacity
from anyio.lowlevel import RunVar
from anyio.streams.buffered import BufferedByteReceiveStream

from orchestrator.backends import ownership, seccomp
from orchestrator.backends.base import Isolation, Launch
from orchestrator.backends.docker import api, diagnosis, image, watchdog
from orchestrator.backends.docker.address import Address, find
from orchestrator.backends.docker.attach import Attachment
from orchestrator.backends.docker.engine import Engine, describe
from orchestrator.backends.teardown import to_its_end
from orchestrator.config import SandboxConfig
from orchestrator.config.base import MIB
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError, OrchestratorError, SandboxError
from orchestrator.guard.isolation import gvisor, hardening
from orchestrator.guard.isolation.hardening import Json
from orchestrator.guard.isolation.verification import weaknesses

log = logging.getLogger(__name__)

PREFIX = "orchestrator-"

# An engine given a hundred jobs at once finishes them all late. In turns, most finish early.
_AT_ONCE = 16
_REMOVAL_SECONDS = 60  # on an engine that answers; one that is gone is given up at once
_FAREWELL_SECONDS = 8
_EXIT_SECONDS = 3
_DIAGNOSIS_SECONDS = 5
_SHOW_KERNEL = Launch(["/bin/sh", "-c", "cat /proc/version"], lifetime=60)

_starts: RunVar[anyio.Semaphore] = RunVar("starts")
_removals: RunVar[anyio.Semaphore] = RunVar("removals")
_engines: dict[Address, Engine] = {}
# An engine that shuts down removes a container but not its volume. The next launch does that.
_stranded: dict[Address, list[str]] = {}


async def launch(config: SandboxConfig, what: Launch) -> "DockerContainer":
    async with _turn(_starts):
        try:
            engine = await _engine_with(config.runtime)
            await _remove_stranded(engine)
            container = DockerContainer(engine, config, await _is_gvisor(engine, config))
            if "memory" in config.limits.model_fields_set:
                _warn_if_lowered(config.limits.memory, container.limits.memory)
            await container.start(what)
        except SandboxError:
            _engines.clear()  # it may have been replaced or set up anew
            raise
        except OSError as error:
            raise SandboxError(
                f"Cannot start a sandbox: {error.strerror}. Run fewer at once, or raise `ulimit`."
            ) from None
    return container


@functools.cache
def _warn_if_lowered(asked: int, given: int) -> None:
    if given < asked:
        log.warning(
            "limits.memory is %d MiB, but the engine can spare only %d MiB, so that is the limit. "
            "Give the engine more memory, or lower the setting.",
            asked // MIB,
            given // MIB,
        )


async def _is_gvisor(engine: Engine, config: SandboxConfig) -> bool:
    """If the engine cannot say, an empty sandbox is asked for its kernel, once."""
    runtime = config.runtime or engine.info["DefaultRuntime"]
    if (known := gvisor.by_record(engine.info["Runtimes"][runtime])) is not None:
        return known
    if runtime not in engine.tried_runtimes:
        trial = DockerContainer(engine, config.changed(limits=Limits()), gvisor=None)
        await trial.start(_SHOW_KERNEL)
        try:
            with anyio.fail_after(_SHOW_KERNEL.lifetime):
                line = await BufferedByteReceiveStream(trial.pipe).receive_until(b"\n", 4096)
        except (TimeoutError, anyio.IncompleteRead, anyio.DelimiterNotFound):
            raise await trial.diagnose() or SandboxError(
                f"A container under the runtime {runtime!r} did not name its kernel. "
                "Check that runtime, or set `runtime` to another."
            ) from None
        else:
            engine.tried_runtimes[runtime] = gvisor.by_kernel(line.decode(errors="replace"))
        finally:
            await trial.destroy()
    return engine.tried_runtimes[runtime]


def _turn(queue: RunVar[anyio.Semaphore]) -> anyio.Semaphore:
    if queue.get(None) is None:
        queue.set(anyio.Semaphore(_AT_ONCE))
    return queue.get()


async def _remove_stranded(engine: Engine) -> None:
    for volume in _stranded.pop(engine.address, []):
        with contextlib.suppress(OrchestratorError):  # then it is left to `gc`
            await engine.call("DELETE", f"/volumes/{volume}")


async def _engine_with(runtime: str | None) -> Engine:
    """The engine, which is asked about itself only once unless it seems to lack the runtime."""
    address = find()
    engine = _engines.get(address)
    if engine is None or (runtime and runtime not in engine.info["Runtimes"]):
        engine = _engines[address] = await describe(address)
    if runtime and runtime not in engine.info["Runtimes"]:
        register = "`orchestrator engine start`" if engine.private else "`sudo runsc install`"
        mend = f"Set `runtime` to one of {', '.join(sorted(engine.info['Runtimes']))}."
        if runtime == "runsc":  # it may be there under another name
            mend += f" Or install gVisor (`apt-get install runsc`) and register it with {register}."
        raise ConfigError(f"The engine at {engine.url} has no runtime {runtime!r}. {mend}")
    return engine


class DockerContainer:
    pipe: Attachment
    isolation: Isolation

    def __init__(self, engine: Engine, config: SandboxConfig, gvisor: bool | None) -> None:
        """`gvisor` is None for the trial that finds that out."""
        self.limits = hardening.fitted(config.limits, engine.info)
        self._engine = engine
        self._config = config
        self._gvisor = gvisor
        # We choose the name, so that we can remove it even if we never hear that it was made.
        self._name = f"{PREFIX}{secrets.token_hex(8)}"
        self._path = f"/containers/{self._name}"
        self._creation: asyncio.Task[Json] | None = None
        self._volumes: list[str] = []
        self._started = False
        self._destruction: asyncio.Task[None] | None = None

    async def start(self, what: Launch) -> None:
        engine, config = self._engine, self._config
        asked = hardening.request(
            config,
            what,
            image=await image.resolve(engine, config.image),
            info=engine.info,
            seccomp=seccomp.load(config.seccomp, engine.architecture),
            marks=ownership.labels(what.lifetime),
            gvisor=bool(self._gvisor),
        )
        with watchdog.watching(engine.address, engine.target(_removal(self._name))):
            try:
                await self._create(asked)
                await self._attach()  # first, or the earliest output would be lost
                await engine.call("POST", f"{self._path}/start")
                self._started = True
            except BaseException:
                await self.destroy()
                raise

    async def _create(self, asked: Json) -> None:
        engine = self._engine
        # The engine finishes a creation that we abandon, so `destroy` must be able to wait for it.
        self._creation = asyncio.create_task(
            engine.call("POST", f"/containers/create?name={self._name}", asked)
        )
        warnings = (await asyncio.shield(self._creation)).get("Warnings") or []
        applied = await engine.call("GET", f"{self._path}/json")
        if found := weaknesses(asked, applied, warnings, engine.info):
            raise SandboxError(
                f"The engine would run a weaker sandbox than was asked for: {'; '.join(found)}. "
                "Mend the engine's settings or kernel, or use another engine."
            )
        self._volumes = [one["Name"] for one in applied["Mounts"] if one["Type"] == "volume"]
        self.isolation = Isolation(
            backend="docker",
            container=applied["Id"],
            image=self._config.image or image.default_name(),
            image_digest=applied["Image"],
            runtime=applied["HostConfig"]["Runtime"],
            seccomp=self._config.seccomp,
            gvisor=bool(self._gvisor),
        )

    async def _attach(self) -> None:
        target = self._engine.target(f"{self._path}/attach?stream=1&stdin=1&stdout=1&stderr=1")
        reply = await api.upgrade(self._engine.address, target)
        self.pipe = Attachment(reply.stream, reply.trailing)

    async def diagnose(self) -> OrchestratorError | None:
        if self._destruction:
            return None  # all that the engine would tell of is our own kill
        try:
            with anyio.fail_after(_DIAGNOSIS_SECONDS):
                wait = 2 if self.pipe.ended else 0.5
                events = await diagnosis.recent_events(self._engine, self.isolation.container, wait)
                if not events:  # all is well, or a restart made the engine forget
                    await self._engine.call("GET", f"{self._path}/json")
        except api.Refused as refusal:
            return self._engine_lost() if refusal.code == 404 else None
        except (api.Unreachable, TimeoutError):
            return self._engine_lost()
        spare = hardening.spare_memory(self._engine.info)
        return diagnosis.explain(events, self.pipe.stderr, self.limits, spare)

    def _engine_lost(self) -> SandboxError:
        return SandboxError(
            f"The Docker engine at {self._engine.url} stopped, hung or restarted during the run. "
            "Check its log, then resume the run or start it again."
        )

    async def destroy(self) -> None:
        self._destruction = self._destruction or asyncio.create_task(self._remove())
        await to_its_end(self._destruction)

    async def _remove(self) -> None:
        try:
            if hasattr(self, "pipe"):
                await self.pipe.aclose()
            async with _turn(_removals):
                # The engine finishes removing one that has run, whether or not we stay to see it.
                with (
                    anyio.move_on_after(_FAREWELL_SECONDS)
                    if self._started
                    else anyio.fail_after(_REMOVAL_SECONDS)
                ):
                    await self._settle()
                    await remove(self._engine, self._name)
        except (OrchestratorError, OSError):
            _stranded.setdefault(self._engine.address, []).extend(self._volumes)
            log.warning("The engine may still hold %s. If so, run `orchestrator gc`.", self._name)

    async def _settle(self) -> None:
        """Wait for what a removal must not overtake."""
        with contextlib.suppress(OrchestratorError):
            if self._creation:
                await self._creation
            # A gVisor sandbox that is killed while it exits can stall containerd for a minute.
            if self._started and self._gvisor is not False:
                with anyio.move_on_after(_EXIT_SECONDS):
                    await self._engine.call("POST", f"{self._path}/wait?condition=removed")


@tenacity.retry(
    # A conflict means that the engine is already removing it.
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, api.Refused) and e.code == 409),
    wait=tenacity.wait_random_exponential(multiplier=0.02, max=0.5),
    stop=tenacity.stop_after_delay(_REMOVAL_SECONDS),
    reraise=True,
)
async def remove(engine: Engine, name: str) -> None:
    """Return once the container and its volume are gone, whoever removed them."""
    try:
        await engine.call("DELETE", _removal(name))
    except api.Refused as refusal:
        if refusal.code != 404:
            raise


def _removal(name: str) -> str:
    return f"/containers/{name}?force=1&v=1"
