"""A container that is started ahead of need, and kept by a task of its own until it is given up."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio
from anyio.abc import TaskStatus

from orchestrator.agent.options.command import Command
from orchestrator.config import SandboxConfig
from orchestrator.run import runloop
from orchestrator.run.container import BootedContainer
from orchestrator.tasks import in_thread, shielded
from orchestrator.workspace.inbound.source import Source


@dataclass(frozen=True, eq=False)
class Spare:
    """A run uses it in an `async with` block, like a container of its own starting."""

    container: BootedContainer
    _given_up: anyio.Event
    _removed: anyio.Event

    @classmethod
    async def start(
        cls, config: SandboxConfig, folder: Path | None, command: Command, idle_seconds: float
    ) -> Self:
        given_up, removed = anyio.Event(), anyio.Event()

        async def life(*, task_status: TaskStatus[Self]) -> None:
            async with AsyncExitStack() as at_end:
                at_end.callback(removed.set)
                async with BootedContainer.start(config, idle_seconds=idle_seconds) as container:
                    if folder:
                        source = await in_thread(Source.scan, folder, config)
                        at_end.callback(source.release)
                        await container.load(source)
                    await container.start_agent_ahead(command)
                    task_status.started(cls(container, given_up, removed))
                    await given_up.wait()

        spare: Self = await runloop.start(life)
        return spare

    async def aclose(self) -> None:
        self._given_up.set()
        with shielded():
            await self._removed.wait()

    async def __aenter__(self) -> BootedContainer:
        return self.container

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
