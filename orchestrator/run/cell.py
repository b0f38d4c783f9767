"""A started container that is bound to no run yet.

Until a run claims it, it can reach nothing: the host closes every connection that it opens, and
reads nothing from an agent process that waits in it.
"""

import asyncio
import copy
from typing import TYPE_CHECKING, Self

from anyio.abc import ByteStream

from orchestrator import backends
from orchestrator.agent.options.command import Command
from orchestrator.backends.base import Container, Launch
from orchestrator.backends.teardown import to_its_end
from orchestrator.config import SandboxConfig
from orchestrator.egress import offline
from orchestrator.errors import OrchestratorError
from orchestrator.guard.model import routes
from orchestrator.layout import GATEWAY_PORT, PROXY_PORT
from orchestrator.wire.guest import BOOT_COMMAND, Guest
from orchestrator.wire.process import PipeEnded, Process
from orchestrator.workspace.inbound.session import Workspace, copy_in
from orchestrator.workspace.inbound.source import Source

if TYPE_CHECKING:
    from orchestrator.proxy.setup import Setup

# A container outlives its run's time limit by this much, so that the work can still be saved.
GRACE_SECONDS = 180


class Cell:
    def __init__(self, config: SandboxConfig, container: Container, guest: Guest) -> None:
        self.config = config
        self.container = container
        self.guest = guest
        self.proxy: Setup | None = None
        self.workspace: Workspace | None = None
        self._source: Source | None = None
        self._waiting: tuple[Command, Process] | None = None
        self._copied: set[str] = set()

    @classmethod
    async def start(cls, config: SandboxConfig, *, idle_seconds: float = 0) -> Self:
        """`idle_seconds` is how long it may have to wait for a run."""
        lifetime = idle_seconds + config.limits.timeout + GRACE_SECONDS
        container = await backends.launch(config, Launch(BOOT_COMMAND, lifetime))
        guest = None
        try:
            try:
                guest = await Guest.boot(container.pipe, config.limits, lifetime=lifetime)
                cell = cls(config, container, guest)
                await cell._prepare_egress()
                return cell
            except PipeEnded as error:
                raise await container.diagnose() or error from None
        except BaseException:
            await to_its_end(asyncio.create_task(_destroy(guest, container)))
            raise

    async def load(self, source: Source) -> None:
        self._source = source
        in_force = self.config.model_copy(update={"limits": self.container.limits})
        self.workspace = await Workspace.load(self.guest, source, in_force)

    async def start_agent_ahead(self, command: Command) -> None:
        # Before its workspace is here it must wait, or it would miss CLAUDE.md and git's state.
        wait = [] if self.workspace else ["--await-initialize"]
        self._waiting = copy.deepcopy(command), await self._spawn(command, wait)

    async def agent(self, command: Command, resume: str | None) -> Process:
        """The agent that was started ahead if it is the one wanted, else a new one."""
        waiting, self._waiting = self._waiting, None
        if waiting and waiting[0] == command and not resume and waiting[1].exit_code is None:
            return waiting[1]
        if waiting:
            waiting[1].close()
        # A resumed session may rerun a deferred call at once, so its hooks must be there first.
        resuming = [f"--resume={resume}", "--await-initialize"] if resume else []
        return await self._spawn(command, resuming)

    def discard_waiting_agent(self) -> None:
        if self._waiting:
            self._waiting[1].close()
            self._waiting = None

    def cut_off(self) -> None:
        self.guest.listen(GATEWAY_PORT, _hang_up)
        self.guest.listen(PROXY_PORT, _hang_up)

    async def explain(self, error: OrchestratorError) -> OrchestratorError:
        """The engine's account of a lost container, if it has a better one than `error`."""
        if self.guest.alive:
            return error
        ended = await self.guest.wait_ended()
        return ended if self.guest.breached else await self.container.diagnose() or ended

    async def destroy(self) -> None:
        if self._source:
            self._source.release()
        await to_its_end(asyncio.create_task(_destroy(self.guest, self.container)))

    async def _prepare_egress(self) -> None:
        self.guest.environment |= routes.environment(GATEWAY_PORT)
        self.cut_off()
        if self.config.network.mode == "proxy":
            from orchestrator.proxy import setup

            self.proxy = await setup.prepare(self.guest, self.config.network, PROXY_PORT)
            self.guest.environment |= self.proxy.environment
        else:
            self.guest.environment |= offline.environment(PROXY_PORT)

    async def _spawn(self, command: Command, more_arguments: list[str]) -> Process:
        for host_path, inside in command.copies.items():
            if inside not in self._copied:
                await copy_in(self.guest, host_path, inside, self.config)
                self._copied.add(inside)
        for path, data in command.files.items():
            await self.guest.write_file(path, data)
        return await self.guest.spawn([*command.argv, *more_arguments], env=command.environment)


async def _hang_up(stream: ByteStream) -> None:
    await stream.aclose()


async def _destroy(guest: Guest | None, container: Container) -> None:
    try:
        if guest:
            await guest.aclose()
    finally:
        await container.destroy()
