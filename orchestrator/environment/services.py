"""Runs each service in a sandbox of its own, and joins its port to the run's over the two pipes.

A service's container has no network either, and no file, variable or way out of the run's.
"""

import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
from anyio.abc import ByteStream, TaskStatus

from orchestrator.backends.base import Container, ImageSettings
from orchestrator.config import SandboxConfig
from orchestrator.config.environment import Service
from orchestrator.environment import boot
from orchestrator.environment.output import Output
from orchestrator.errors import ConfigError, LimitError, OrchestratorError, Status
from orchestrator.records.run import Run
from orchestrator.tasks import background, task_group
from orchestrator.text import one_line
from orchestrator.wire.guest import Guest

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.03
_LAST_WORDS = 300


@asynccontextmanager
async def running(
    config: SandboxConfig, record: Run, client: Guest, stop: Callable[[OrchestratorError], None]
) -> AsyncIterator[None]:
    """The block begins once all accept connections. One that dies later goes to `stop`."""
    async with background() as lives:
        async with task_group() as starts:
            for service in config.environment.services:
                starts.start_soon(lives.start, _Service(config, service, record, client, stop).live)
        yield


@dataclass
class _Service:
    config: SandboxConfig
    service: Service
    record: Run
    client: Guest
    stop: Callable[[OrchestratorError], None]
    ready: bool = False

    async def live(self, *, task_status: TaskStatus[None]) -> None:
        config, service = self.config, self.service
        output = Output(self.record, f"service-{service.name}", config.limits.log)
        starting = boot.booted(config, boot.Placement(), service=service)
        try:
            async with output.kept(), starting as (container, guest):
                try:
                    await self._attend(container, guest, output, task_status)
                except OrchestratorError as error:
                    raise await boot.explain(container, guest, error) from None
        except OrchestratorError as error:
            last = one_line(output.brief.rstrip()[-_LAST_WORDS:].rpartition("\n")[2])
            said = f"Service {service.name}: {error}" + (f" It last said: {last}" if last else "")
            fault = error.of_run(self.record.id, output.brief, said)
            if not self.ready:
                raise fault from None
            self.stop(fault)

    async def _attend(
        self, container: Container, guest: Guest, output: Output, task_status: TaskStatus[None]
    ) -> None:
        from orchestrator.proxy.tunnel import splice  # most runs do not wait for this import

        service, trail, image = self.service, self.record.trail, container.image_settings
        argv = _command(service, image)
        isolation = vars(container.isolation)
        trail.record(
            "service.started", name=service.name, port=service.port, argv=argv, **isolation
        )
        log.info("Service %s is starting.", service.name)
        boot.export(guest, service.variables)

        async def relay(stream: ByteStream) -> None:
            trail.record("service.connection", name=service.name)
            async with guest.connect(service.port) as server:
                if server:
                    await splice(stream, server)

        async def offer() -> None:
            await self._until_open(guest)
            output.stop_showing()
            self.client.listen(service.port, relay)
            self.ready = True
            task_status.started()

        process = await guest.spawn(argv, cwd=image.folder if service.image else None)
        async with process, background(offer):
            code = await output.follow(process)
        trail.record("service.ended", source="container", name=service.name, exit_code=code)
        if code == 128 + signal.SIGKILL and (fault := await container.diagnose()):
            raise fault
        mend = "" if code else " It must stay in the foreground."
        raise OrchestratorError(f"it exited with code {code}.{mend}")

    async def _until_open(self, guest: Guest) -> None:
        with anyio.move_on_after(seconds := self.service.start_timeout):
            while True:
                async with guest.connect(self.service.port) as server:
                    if server:
                        return
                await anyio.sleep(_POLL_SECONDS)
        raise LimitError(
            f"nothing listened on port {self.service.port} within {seconds:g} s. Check its `port`, "
            "or raise its `start_timeout`.",
            Status.TIMED_OUT,
        )


def _command(service: Service, image: ImageSettings) -> list[str]:
    """As Docker puts it together. The run's own image has nothing to say of a service."""
    image = image if service.image else ImageSettings()
    if service.entrypoint is None:
        argv = [*image.entrypoint, *(service.command or image.command)]
    else:
        argv = [*filter(None, service.entrypoint), *service.command]
    if not argv:
        raise ConfigError("its image's own command is not known. Set `entrypoint` or `command`.")
    return argv
