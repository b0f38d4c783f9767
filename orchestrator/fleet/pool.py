"""Sandboxes started ahead of need. Each serves one run and is then destroyed."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from os import PathLike
from typing import Any, Self

from claude_agent_sdk import ClaudeAgentOptions

from orchestrator.agent.options.fields import command_for
from orchestrator.backends.teardown import to_its_end
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.gateway import upstream
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore
from orchestrator.run import runloop
from orchestrator.run.cell import Cell
from orchestrator.run.opening import workspace_folder
from orchestrator.run.sandbox import Sandbox, in_cell
from orchestrator.workspace.inbound.source import Source

log = logging.getLogger(__name__)

# An unclaimed sandbox is then replaced, so that it has a deadline like any other container.
_IDLE_SECONDS = 30 * 60
# Starting a container takes more CPU than a warm start does, so a refill lets that go first.
_REFILL_DELAY = 0.3
_RETRY_DELAYS = (1, 30)  # the first and the longest


class SandboxPool:
    """Keeps `size` sandboxes ready, each with an agent started for `options`.

    With `workspace`, each holds a copy of that folder as it was when the sandbox started. A client
    whose options would give the binary other arguments gets a new agent, which takes longer.
    Hooks and the functions behind tools are not arguments, so they may differ freely.
    """

    def __init__(
        self,
        config: SandboxConfig | None = None,
        options: ClaudeAgentOptions | None = None,
        *,
        size: int = 4,
        workspace: str | PathLike[str] | None = None,
    ) -> None:
        if size < 1:
            raise ConfigError(f"A pool's size must be at least 1, not {size}.")
        options = options or ClaudeAgentOptions()
        self._config = config or SandboxConfig.load()
        self._workspace = workspace_folder(workspace or options.cwd)
        self._command = command_for(options, self._workspace, self._config)
        self._size = size
        self._idle: dict[Cell, asyncio.Event] = {}  # the event says that it has been claimed
        self._keepers: list[asyncio.Task[None]] = []
        self._fault: Exception | None = None
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        return await runloop.keep(self._open(), SandboxPool._close)

    async def __aexit__(self, *_: object) -> None:
        """Destroys the unclaimed sandboxes. A claimed one lasts until its own block ends."""
        try:
            await runloop.call(self._close())
        finally:
            await runloop.release(self)

    async def ready(self) -> None:
        """Wait until the pool is full. Raises what keeps it from filling."""
        await runloop.call(self._fill())

    async def _open(self) -> Self:
        # What a process does only once, so that the first run need not: migrations, TLS roots.
        await asyncio.to_thread(RunStore, self._config.records)
        with suppress(ConfigError):  # a client's options may yet bring the key
            await upstream.prepare(self._config.gateway)
        self._process = os.getpid()
        self._keepers = [asyncio.create_task(self._keep_one()) for _ in range(self._size)]
        return self

    async def _close(self) -> None:
        keepers, self._keepers = self._keepers, []

        async def stop() -> None:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)

        self._changed.set()
        await to_its_end(asyncio.create_task(stop()))

    async def _fill(self) -> None:
        while len(self._idle) < self._size:
            self._require_open()
            if self._fault:
                raise self._fault
            self._changed.clear()
            await self._changed.wait()

    @asynccontextmanager
    async def acquire(
        self,
        *,
        workspace: str | PathLike[str] | None = None,
        principal: Principal | None = None,
        policy: Mapping[str, Any] | None = None,
        budget: Mapping[str, Any] | None = None,
        on_event: Callable[[dict[str, Any]], None] | None = None,
    ) -> AsyncIterator[Sandbox]:
        """A sandbox for one run. If none is ready, one is started: this never queues.

        Keys in `policy` and `budget` replace those in the pool's config, for this run.
        """
        self._require_open()
        if self._workspace and workspace and workspace_folder(workspace) != self._workspace:
            raise ConfigError(
                f"This pool's sandboxes already hold {self._workspace}. "
                "To choose a workspace for each run, give the pool none."
            )
        sections = {"policy": policy, "budget": budget}
        changes = {name: dict(section) for name, section in sections.items() if section}
        box = Sandbox(
            self._config.changed(**changes) if changes else self._config,
            workspace=workspace or self._workspace,
            principal=principal,
            on_event=on_event,
        )
        async with in_cell(box, self._claim):
            yield box

    def _require_open(self) -> None:
        if not self._keepers:
            raise ConfigError("The pool is not open. Use it in an `async with` block.")
        if self._process != os.getpid():
            raise ConfigError("This pool was opened before a fork. Open one in each process.")

    def _claim(self) -> Cell | None:
        cell = next((cell for cell in self._idle if cell.guest.alive), None)
        if cell:
            self._idle.pop(cell).set()
        return cell

    async def _keep_one(self) -> None:
        delay, longest = _RETRY_DELAYS
        while True:
            try:
                await self._offer_one()
                delay = _RETRY_DELAYS[0]
                await asyncio.sleep(_REFILL_DELAY)
            except Exception as error:
                log.warning("The pool could not start a sandbox, and will try again. %s", error)
                self._fault = error
                self._changed.set()
                await asyncio.sleep(delay)
                delay = min(2 * delay, longest)

    async def _offer_one(self) -> None:
        """Start a sandbox, and return once it is claimed, dead or too old."""
        claimed = asyncio.Event()
        cell = await Cell.start(self._config, idle_seconds=_IDLE_SECONDS)
        ends = [asyncio.create_task(claimed.wait()), asyncio.create_task(cell.guest.wait_ended())]
        try:
            await self._prepare(cell)
            self._idle[cell], self._fault = claimed, None
            self._changed.set()
            await asyncio.wait(ends, timeout=_IDLE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for end in ends:
                end.cancel()
            if not claimed.is_set():
                self._idle.pop(cell, None)
                await cell.destroy()

    async def _prepare(self, cell: Cell) -> None:
        try:
            if self._workspace:
                await cell.load(await asyncio.to_thread(Source.scan, self._workspace, self._config))
            if self._workspace or self._command.may_start_early:
                await cell.start_agent_ahead(self._command)
        except OrchestratorError as error:
            raise await cell.explain(error) from None
