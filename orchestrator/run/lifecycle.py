"""Where a run stands, and why it stopped.

    STARTING -> RUNNING -> STOPPING -> ENDED

The first fault stops a run, and so does its owner. Whatever is waiting then raises that fault.
"""

from collections.abc import Awaitable, Callable
from enum import Enum
from typing import TypeVar

import anyio

from orchestrator.errors import OrchestratorError, SandboxError, Status
from orchestrator.tasks import Signal

T = TypeVar("T")


class State(Enum):
    STARTING = "its record, its container and its files are being made ready"
    RUNNING = "its ways out are open, and it takes agents and commands"
    STOPPING = "ways out closed, agents stopped, work saved, container removed, trail sealed"
    ENDED = "its status is final, and nothing of it is left but its record"


def status_of(error: BaseException) -> Status:
    if isinstance(error, OrchestratorError):
        return error.status
    return Status.FAILED if isinstance(error, Exception) else Status.INTERRUPTED


class Lifecycle:
    def __init__(self) -> None:
        self.state = State.STARTING
        self.status = Status.RUNNING
        self.fault: OrchestratorError | None = None
        self.owners_error: BaseException | None = None
        """What ended its owner's block."""
        self._name = "The run"
        self._fault_told = False
        self._failure: BaseException | None = None
        self._work: set[anyio.CancelScope] = set()
        self._moved = Signal()

    def begin(self, run_id: str) -> None:
        self._name = f"Run {run_id}"
        if self.state is State.STARTING:
            self._move(State.RUNNING)

    def stop(self, fault: OrchestratorError) -> None:
        """Once it is stopping, much else fails for that reason alone, so that is ignored."""
        if self.state in (State.STARTING, State.RUNNING):
            self.fail(fault)

    def fail(self, fault: OrchestratorError) -> None:
        """Like `stop`, but it counts while the run is stopping too."""
        self.fault = self.fault or fault
        self.close(None)

    def close(self, owners_error: BaseException | None) -> None:
        if self.state in (State.STARTING, State.RUNNING):
            self.owners_error = owners_error
            self._move(State.STOPPING)
            for work in self._work:
                work.cancel()

    def end(self, status: Status, failure: BaseException | None) -> None:
        """`failure` is what went wrong as it ended, and so is in no record."""
        self.status, self._failure = status, failure
        self.owners_error = None  # its traceback leads to the owner, and so back here
        self._move(State.ENDED)

    async def stopping(self) -> None:
        await self._moved.until(lambda: self.state in (State.STOPPING, State.ENDED))

    async def idle(self) -> None:
        """Wait for the work of `while_running`, which may outlast its cancellation in a thread."""
        await self._moved.until(lambda: not self._work)

    async def ended(self) -> None:
        await self._moved.until(lambda: self.state is State.ENDED)

    async def while_running(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work` unless the run stops first. Then raise what stopped it."""
        if self.state is State.RUNNING:
            with anyio.CancelScope() as scope:
                self._work.add(scope)
                try:
                    return await work()
                finally:
                    self._work.remove(scope)
                    if self.state is not State.RUNNING:
                        self._moved.notify()
        raise self.reason()

    def reason(self) -> OrchestratorError:
        self._fault_told = True
        return self.fault or SandboxError(f"{self._name} has ended. Open a new sandbox.")

    def raise_untold(self, *, fault_too: bool) -> None:
        """Each is raised once, so an ended run can be closed again."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        if fault_too and self.fault and not self._fault_told:
            raise self.reason()

    def _move(self, state: State) -> None:
        self.state = state
        self._moved.notify()
