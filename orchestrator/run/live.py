"""What a run's owner can do with it. Each method may be awaited on any loop."""

import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import anyio

from orchestrator.errors import ConfigError
from orchestrator.records.run import Run
from orchestrator.run import runloop
from orchestrator.run.agents import Agents
from orchestrator.run.container import BootedContainer
from orchestrator.run.egress import Egress
from orchestrator.run.lifecycle import Lifecycle, State
from orchestrator.run.plan import Plan
from orchestrator.run.saver import Saver
from orchestrator.run.verification import Verification, Verifier
from orchestrator.tasks import shielded
from orchestrator.wire.process import Process, Window
from orchestrator.workspace.changes import Changes

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class LiveRun:
    plan: Plan
    life: Lifecycle
    record: Run
    container: BootedContainer
    egress: Egress
    saver: Saver
    agents: Agents
    verifier: Verifier
    _process: int = field(default_factory=os.getpid)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self.aclose(error)

    async def at_home(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work` on the runs' loop."""
        if self._process != os.getpid():
            work.close()
            raise ConfigError("This sandbox was opened before a fork. Open one in each process.")
        return await runloop.call(work)

    async def do(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work` there unless the run stops first. Then raise what stopped it."""

        async def explained() -> T:
            try:
                return await work()
            except Exception:
                if not self.container.guest.alive:  # the run is about to stop, and will know why
                    await anyio.sleep_forever()
                raise

        return await self.at_home(self.life.while_running(explained))

    async def command(
        self,
        argv: Sequence[str],
        attend: Callable[[Process], Awaitable[T]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        window: Window | None = None,
        known_as: Sequence[str] = (),
    ) -> T:
        """Run a command for the host. `attend` serves its streams and waits for it."""
        recorded = [*map(str, known_as or argv)]

        async def work() -> T:
            self.record.trail.record("command.started", argv=recorded)
            self.container.discard_waiting_agent()  # it would not see what the command changes
            starting = self.container.guest.spawn(argv, env=env, cwd=cwd, window=window)
            async with await starting as process:
                outcome = await attend(process)
            self.saver.note_change()
            code = process.exit_code
            self.record.trail.record("command", source="container", argv=recorded, exit_code=code)
            await self.agents.look_for_fault(code)
            if self.life.fault:
                raise self.life.reason()
            return outcome

        return await self.do(work)

    async def publish(self, pair: str) -> tuple[int, Callable[[], Coroutine[Any, Any, None]]]:
        """The host's port, and how to close it before the run does."""
        return await self.do(lambda: self.egress.publish(pair))

    async def read_file(self, path: str) -> bytes:
        limit = self.plan.config.limits.output
        return await self.do(lambda: self.container.guest.read_file(path, limit))

    async def write_file(self, path: str, data: bytes) -> None:
        async def work() -> None:
            self.container.discard_waiting_agent()  # it would not see the file
            await self.container.guest.write_file(path, data)
            self.saver.note_change()

        await self.do(work)

    async def changes(self) -> Changes:
        """Saved afresh while the run lasts. After that, as of its last save."""
        if self.life.state is State.RUNNING:
            return await self.do(self.saver.save)
        await self.at_home(self.life.ended())
        return self.saver.changes

    async def verify(self, argv: Sequence[str], protect: Sequence[str]) -> Verification:
        """Check the changes as they are now, in a fresh sandbox."""
        changes = await self.do(self.saver.save)
        return await self.do(lambda: self.verifier.verify(changes, argv, protect))

    async def aclose(self, error: BaseException | None = None) -> None:
        """End the run. Raises a fault that nobody has been told of, such as a failed last save."""

        async def end() -> None:
            self.life.close(error)
            with shielded():
                await self.life.ended()
            told = self.agents.have_raised(self.life.fault)
            self.life.raise_untold(fault_too=error is None and not told)

        try:
            await self.at_home(end())
        finally:
            await runloop.release(self)

    async def interrupt(self) -> None:
        await self.aclose(KeyboardInterrupt())

    async def abandon(self) -> None:
        """End a run that its program has walked away from. It is done if its answer had come."""
        await (self.aclose() if self.agents.result else self.interrupt())
