"""A run while it lasts: holds it to its limits, saves its work, and ends it exactly once.

The first fault stops the run. Whatever is waiting then raises that fault, and the run winds down
without waiting for its owner: ways out closed, agents stopped, work saved, container removed.

It lives on the loop that opened it. `guard`, `command`, `open_session`, `changes` and `aclose` may
be awaited from any other.
"""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from orchestrator.agent.history import transcripts
from orchestrator.agent.history.transcripts import Conversation
from orchestrator.agent.options.command import Command
from orchestrator.agent.process import AgentExited, StderrCallback
from orchestrator.agent.session import Session
from orchestrator.backends.teardown import to_its_end
from orchestrator.errors import LimitError, OrchestratorError, SandboxError, Status
from orchestrator.guard.gate.protocol import Json
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.policy.policy import Policy
from orchestrator.records.run import Run
from orchestrator.run import runloop
from orchestrator.run.cell import Cell
from orchestrator.run.conversations import Conversations
from orchestrator.run.egress import Egress
from orchestrator.run.notices import Notices
from orchestrator.run.saver import Saver
from orchestrator.wire.process import NoRoom, Process
from orchestrator.workspace.changes import Changes

log = logging.getLogger(__name__)

T = TypeVar("T")
_KILLED = 128 + signal.SIGKILL


def status_of(error: BaseException) -> Status:
    if isinstance(error, OrchestratorError):
        return error.status
    return Status.FAILED if isinstance(error, Exception) else Status.INTERRUPTED


class LiveRun:
    def __init__(
        self,
        cell: Cell,
        run: Run,
        workspace: Path | None,
        policy: Policy,
        redactor: Redactor,
        conversations: Conversations,
        notices: Notices | None,
    ) -> None:
        self.cell, self.run, self.config, self.workspace = cell, run, cell.config, workspace
        self.status = Status.RUNNING
        self.result: Json = {}
        """The newest result message, as the container reported it."""
        self.egress = Egress(cell, run, self.stop)
        self.saver = Saver(cell, run, conversations)
        self._policy, self._redactor, self._conversations = policy, redactor, conversations
        self._notices = notices
        self._sessions: list[Session] = []
        self._running: list[asyncio.Task[None]] = []
        self._fault: OrchestratorError | None = None
        self._fault_raised = False
        self._stopped = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._life = asyncio.create_task(self._live())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self.aclose(error)

    def stop(self, error: OrchestratorError) -> None:
        if not self._stopped.is_set():
            self._fault = error
            self._stopped.set()

    async def at_home(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work` on the run's own loop."""
        return await runloop.call(work, self._loop)

    async def guard(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work` unless the run stops first. Then raise what stopped it."""
        return await self.at_home(self._guard(work))

    async def _guard(self, work: Coroutine[Any, Any, T]) -> T:
        if self._stopped.is_set():
            work.close()
            raise self._reason()
        task, stopped = asyncio.create_task(work), asyncio.create_task(self._stopped.wait())
        try:
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
            if task.done() and (self.cell.guest.alive or not task.exception()):
                return task.result()
            await stopped
            raise self._reason()
        finally:
            task.cancel()
            stopped.cancel()
            await asyncio.gather(task, stopped, return_exceptions=True)

    async def command(
        self,
        argv: Sequence[str],
        attend: Callable[[Process], Coroutine[Any, Any, T]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> T:
        """Run a command for the host. `attend` serves its streams and waits for it."""

        async def work() -> T:
            self.run.trail.record("command.started", argv=[*map(str, argv)])
            self.cell.discard_waiting_agent()  # it would not see what the command changes
            async with await self.cell.guest.spawn(argv, env=env, cwd=cwd) as process:
                outcome = await attend(process)
            self.saver.note_change()
            code = process.exit_code
            self.run.trail.record("command", source="container", argv=argv, exit_code=code)
            if code == _KILLED:
                await self._look_for_fault()
            return outcome

        outcome = await self.guard(work())
        if self._fault:
            raise self._reason()
        return outcome

    async def open_session(
        self,
        command: Command,
        *,
        variables: Mapping[str, str],
        on_stderr: StderrCallback,
        max_message: int | None = None,
        stored: tuple[str, Conversation] | None = None,
        mirror_to: Path | None = None,
    ) -> Session:
        """Start an agent behind its own gate. `variables` may hold the model's key and URL."""

        async def start() -> tuple[Process, str]:
            await self.egress.use_model_settings(variables)
            resume, briefing = await self._conversations.restore(
                command, stored, self.saver.inherit
            )
            return await self.cell.agent(command, resume), briefing

        async def open_it() -> Session:
            process, briefing = await self._guard(start())
            if self._stopped.is_set():
                raise self._reason()
            session = Session(
                process,
                command,
                policy=self._policy,
                redactor=self._redactor,
                trail=self.run.trail,
                limits=self.config.limits,
                owner=self,
                on_stderr=on_stderr,
                briefing=briefing,
                reword=self.egress.gateway.trouble.reword,
                max_message=max_message,
                mirror_to=mirror_to,
            )
            self._sessions.append(session)
            self._running.append(asyncio.create_task(session.run()))
            return self._sessions[-1]

        return await self.at_home(open_it())

    async def changes(self) -> Changes:
        """Saved afresh while the run lasts. After that, as of its last save."""
        if not self._stopped.is_set():
            return await self.guard(self.saver.save())
        await self.at_home(asyncio.wait([self._life]))
        return self.saver.changes

    async def explain(self, error: OrchestratorError) -> OrchestratorError:
        """Why a session ended. Only an agent's own bad exit leaves the run standing."""
        if not self.cell.guest.alive:
            await self._stopped.wait()
        elif not isinstance(error, AgentExited):
            self.stop(error)
        elif error.exit_code == _KILLED:
            await self._look_for_fault()
        return self._reason() if self._fault else error

    def note_prompt(self, message: Json) -> None:
        self._conversations.note_prompt(message)

    async def note_call(self, call: str) -> None:
        await self.saver.before_call(call)

    def note_message(self, message: Json) -> None:
        if message.get("type") == "user":
            self.saver.note_results([message], transcribed=False)
        elif message.get("subtype") == "task_notification":  # background work has ended
            self.saver.note_change()

    async def note_transcript(self, file: str, entries: list[Json]) -> None:
        await self._conversations.note(file, entries)
        self.saver.note_results(entries, transcribed=True)
        for text in transcripts.tool_results(entries):
            self.egress.note_output(text)
        if self._notices:
            self._notices.note_entries(entries)

    async def note_result(self, result: Json) -> None:
        """The turn's work is on the host before the program hears that the turn is over."""
        self.result = result
        facts = {key: result.get(key) for key in ("subtype", "is_error", "num_turns", "result")}
        self.run.trail.record("agent.result", source="container", **facts)
        await self.saver.save_or_warn()
        if self._notices:
            self._notices.note_changes(self.saver.changes)

    async def aclose(self, error: BaseException | None = None) -> None:
        """End the run. Raises a fault that nobody has been told of, such as a failed last save."""
        try:
            await self.at_home(self._end(error))
        finally:
            await runloop.release(self)

    async def interrupt(self) -> None:
        await self.aclose(asyncio.CancelledError())

    async def abandon(self) -> None:
        """End a run that its program has walked away from. It is done if its answer had come."""
        await (self.aclose() if self.result else self.interrupt())

    async def _end(self, error: BaseException | None) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(error))
        await to_its_end(self._closing)
        self._closing.result()
        if self._fault and not self._fault_raised and error is None:
            raise self._reason()

    def _reason(self) -> OrchestratorError:
        self._fault_raised = True
        return self._fault or SandboxError(f"Run {self.run.id} has ended. Open a new sandbox.")

    async def _look_for_fault(self) -> None:
        if fault := await self.cell.container.diagnose():
            self.stop(fault)

    async def _live(self) -> None:
        watchers = [self._watch_clock(), self._watch_pipe(), self._watch_work()]
        tasks = [asyncio.create_task(watcher) for watcher in watchers]
        try:
            await self._stopped.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._wind_down()
        if self._notices and self._closing is None:  # its program may have dropped the client
            self._closing = asyncio.create_task(self._close(None))
            self._closing.add_done_callback(lambda _: runloop.forget(self))

    async def _watch_clock(self) -> None:
        seconds = self.config.limits.timeout
        await asyncio.sleep(seconds)
        message = f"The run reached its time limit of {seconds:g} s. Raise limits.timeout."
        self.stop(LimitError(message + self.egress.gateway.trouble.lately, Status.TIMED_OUT))

    async def _watch_work(self) -> None:
        try:
            await self.saver.follow()
        except ExceptionGroup as group:
            self.stop(SandboxError(f"No more checkpoints could be made: {group.exceptions[0]!r}"))

    async def _watch_pipe(self) -> None:
        self.stop(await self.cell.explain(await self.cell.guest.wait_ended()))

    async def _wind_down(self) -> None:
        try:
            endings = [session.aclose(self._fault) for session in self._sessions]
            outcomes = await asyncio.gather(*endings, self.egress.aclose(), return_exceptions=True)
            if self.cell.guest.alive:
                await self._save_last()
            elif not self._fault:  # it was lost just before the end, and some work with it
                raise await self.cell.guest.wait_ended()
            for outcome in filter(None, outcomes):  # only now, or it would cost the work
                raise outcome
        except OrchestratorError as error:
            if self._fault:
                log.warning("The run could not be wound down in full. %s", error)
            self._fault = self._fault or await self.cell.explain(error)
        except Exception as error:
            self._fault = self._fault or SandboxError(f"The run did not end cleanly: {error!r}")
            raise
        finally:
            await self.cell.destroy()
            await self.saver.salvage()
            await self._policy.aclose()

    async def _save_last(self) -> None:
        try:
            await self.saver.save(last=True)
        except NoRoom as error:  # a flood of processes must not cost the work
            self._fault = self._fault or error
            self.cell.guest.kill_everyone()
            await self.saver.save(last=True)

    async def _close(self, error: BaseException | None) -> None:
        last = self._sessions[-1] if self._sessions else None
        cut_short = last is not None and last.turns.owes_result and last.error is None
        self._stopped.set()
        try:
            await self._life
        finally:
            self._fault_raised |= any(s.error is self._fault for s in self._sessions)
            cause = self._fault or error or (last.error if last else None)
            if cause:
                self.status = status_of(cause)
            elif cut_short:
                self.status = Status.INTERRUPTED
            else:
                self.status = Status.FAILED if self.result.get("is_error") else Status.DONE
            await self._finish(cause)

    async def _finish(self, cause: BaseException | None) -> None:
        changes, text = self.saver.changes, self.result.get("result")
        if self._notices:
            self._notices.note_changes(changes)
        self.egress.report_blocked()
        await asyncio.to_thread(
            lambda: self.run.finish(
                self.status,
                error=str(cause or "") or None,
                result=text if isinstance(text, str) else None,
                cost_usd=self.egress.gateway.cost_usd,
                changed_files=changes.files,
                patch_sha256=changes.sha256 if changes else None,
            )
        )
