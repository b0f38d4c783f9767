"""One agent process and its exchange with an SDK. It tells the gate of every message, and obeys."""

import logging
import signal
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from orchestrator.agent.history import calls, transcripts
from orchestrator.agent.host_servers import HostServers, Launch
from orchestrator.agent.options.command import Command
from orchestrator.agent.outbox import Outbox
from orchestrator.agent.process import AgentExited, AgentProcess, StderrCallback
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.guard import long_json
from orchestrator.guard.gate import actions as act
from orchestrator.guard.gate.machine import Gate
from orchestrator.guard.gate.protocol import Json, response, table
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import Verdict
from orchestrator.policy.policy import Policy
from orchestrator.records.audit import AuditTrail
from orchestrator.tasks import Signal, background, paced
from orchestrator.wire.process import Process

log = logging.getLogger(__name__)

# The binary mirrors the last of its transcript as it exits, so it gets a moment to do that.
_EXIT_SECONDS = 3


class Owner(Protocol):
    """What a session tells, and asks of, the run that it is part of."""

    def stop(self, error: OrchestratorError) -> None: ...

    async def explain(self, error: OrchestratorError) -> OrchestratorError: ...

    def note_prompt(self, message: Json) -> None: ...

    async def note_call(self, call: str) -> None: ...

    def note_message(self, message: Json) -> None: ...

    async def note_transcript(self, file: str, entries: list[Json]) -> None: ...

    async def note_result(self, result: Json) -> None: ...


class Turns:
    """Whether the agent still owes work."""

    def __init__(self) -> None:
        self.result: Json | None = None
        """The newest result."""
        self.owes_result = self._working = False

    @property
    def busy(self) -> bool:
        """A turn, or a background subagent that will start one, may still need the host."""
        return self.owes_result or self._working

    def note_prompt(self, message: Json) -> None:
        self.owes_result |= message.get("shouldQuery") is not False

    def note_received(self, message: Json) -> None:
        if message.get("type") == "result":
            self.result = message
            self.owes_result = bool(message.get("queued_turn_count"))
        elif (message.get("type"), message.get("subtype")) == ("system", "session_state_changed"):
            self._working = message.get("state") != "idle"


class Session:
    _steps: TaskGroup  # from `run` on

    def __init__(
        self,
        process: Process,
        command: Command,
        *,
        policy: Policy,
        redactor: Redactor,
        trail: AuditTrail,
        limits: Limits,
        owner: Owner,
        on_stderr: StderrCallback,
        servers: Sequence[Launch] = (),
        briefing: str = "",
        reword: Callable[[str], str] = str,
        max_message: int | None = None,
        mirror_to: Path | None = None,
    ) -> None:
        """Nothing happens until `run`. `max_message` can only lower the limit."""
        self.turns = Turns()
        self.error: OrchestratorError | None = None
        """Why the session ended, if it did not end well."""
        longest = min(max_message or limits.message, limits.message)
        self._process, self._agent = process, AgentProcess(process, longest, on_stderr, reword)
        self._servers = HostServers(servers, trail, limits.message)
        self._gate = Gate(command.permissions, redactor, limits, briefing, self._servers.names)
        self._outbox = Outbox(limits.message)
        self._asking_servers: dict[str, anyio.TaskHandle[None]] = {}
        self._translate, self._mirror_to = command.translate_request, mirror_to
        self._policy, self._trail, self._owner = policy, trail, owner
        self._replies, self._reply_due = deque[act.SendReply](), Signal()
        self._input_over = self._closing = False
        self._reading, self._over = anyio.CancelScope(), anyio.Event()

    async def run(self) -> None:
        """Holds all of the session's tasks, until it is over. A fault goes to `error`."""
        try:
            async with background(self._agent.read_stderr):
                async with background(self._send_replies) as self._steps:
                    await self._read()
                if not self._closing:  # closing its streams would drop its last words
                    await self._agent.stderr_tail()
                self._process.close()
                await self._agent.stderr_tail()  # the callback gets a moment, and no more
        finally:
            self._process.close()
            self._replies.clear()
            self._over.set()

    async def aclose(self, error: OrchestratorError | None = None) -> None:
        """Stop the agent, and wait for `run`. With `error`, that is how `messages` ends."""
        if not (self._closing or self._over.is_set()):
            self._closing = True
            self._end(error)
            self._reading.deadline = anyio.current_time() + _EXIT_SECONDS
            # Without its stdin a turn would fail call after call, and be paid for.
            if self.turns.busy or error:
                self._process.kill(signal.SIGTERM)
            else:
                await self._process.stdio.send_eof()
        await self._over.wait()

    async def send(self, message: Json) -> None:
        if self.error:
            raise self.error
        if message.get("type") == "user":
            self._owner.note_prompt(message)
            self.turns.note_prompt(message)
        elif message.get("type") == "control_request":
            request = table(message.get("request"))
            try:
                message = {**message, "request": self._translate(request)}
            except ConfigError as error:
                if request.get("subtype") == "initialize":  # no prompt may follow without the hooks
                    self._owner.stop(error)
                    raise
                self._outbox.post(response(message["request_id"], str(error)))
                return
        if message:
            await self._perform(self._gate.from_program(message))

    async def end_input(self) -> None:
        """The gate's hook needs the agent's stdin, so that closes only once the agent is idle."""
        self._input_over = True
        if not self.turns.busy:
            await self._agent.end_input()

    def lose_sdk(self) -> None:
        """The SDK can answer nothing more."""
        for stop in self._gate.lose_program():
            self._owner.stop(stop.error)

    async def messages(self) -> AsyncIterator[Json]:
        """What the SDK should see. Raises if the session ends badly."""
        while (message := await self.receive()) is not None:
            yield message

    async def receive(self) -> Json | None:
        """The next of `messages`, or None after the last."""
        message = await self._outbox.take()
        if message is None and self.error:
            raise self.error
        return message

    async def _perform(self, actions: Iterable[act.Action]) -> None:
        for action in actions:
            match action:
                case act.Deliver(message, weight):
                    await self._deliver(message, weight)
                case act.AskPolicy(call) if self._policy.may_wait(call):
                    self._steps.start_soon(self._take_step, action)
                case act.SendReply():
                    self._replies.append(action)
                    self._reply_due.notify()
                case act.GateStep():
                    await self._take_step(action)
                case act.ToAgent(message):
                    await self._agent.send(message)
                case act.ToServer({"request_id": number, "request": request}):
                    asking = self._steps.start_soon(self._ask_server, number, request)
                    self._asking_servers[number] = asking
                case act.ToServer({"request_id": withdrawn}):
                    self._asking_servers.pop(withdrawn).cancel()
                case act.ToProgram(message):
                    self._outbox.post(message)
                case act.Transcribe(message) if batch := transcripts.mirrored(message):
                    await self._owner.note_transcript(*batch)
                    if self._mirror_to:
                        self._outbox.post({**message, "filePath": str(self._mirror_to / batch[0])})
                case act.StopRun(error):
                    self._owner.stop(error)
                case act.LogFailure(bug):
                    log.error("The gate failed on a request and refused it.", exc_info=bug)

    async def _ask_server(self, request_id: str, request: Json) -> None:
        answer = await self._servers.answer(request, self._steps)
        self._asking_servers.pop(request_id, None)
        await self._perform(self._gate.from_program(response(request_id, answer)))

    async def _send_replies(self) -> None:
        """The agent may be slow to read them. The gate bounds how many wait."""
        while True:
            await self._reply_due.until(lambda: self._replies)
            await self._take_step(self._replies.popleft())

    async def _take_step(self, step: act.GateStep) -> None:
        outcome: Verdict | bytes | None = None
        try:
            match step:
                case act.AskPolicy(call):
                    outcome = await self._policy.decide(call)
                case act.Digest(input):
                    outcome = await paced(long_json.digest(input))
                case act.SendReply(message):
                    await self._agent.send(message)
                case act.NoteTools(tools):
                    self._policy.note_tools(tools)
                case act.RecordVerdict(call, verdict, host_tool):
                    self._trail.record(
                        "tool.verdict",
                        # Of any other call, we know only what the container told us.
                        source="host" if host_tool else "container",
                        tool=call.tool,
                        input=call.input,
                        tool_use_id=call.tool_use_id,
                        agent=call.agent,
                        host_tool=host_tool,
                        decision=verdict.decision,
                        reason=verdict.reason,
                        by=verdict.by,
                    )
        except Exception as error:
            await self._perform(self._gate.failed(step, error))
        else:
            await self._perform(self._gate.done(step, outcome))

    async def _deliver(self, message: Json, weight: int) -> None:
        self.turns.note_received(message)
        if self._input_over and not self.turns.busy:
            await self._process.stdio.send_eof()
        self._owner.note_message(message)
        if message.get("type") == "result":
            await self._owner.note_result(message)
        self._outbox.post(message, weight)

    async def _read(self) -> None:
        failure: OrchestratorError | None = None
        with self._reading:
            try:
                async with aclosing(self._agent.messages()) as messages:
                    async for message, weight in messages:
                        if not self._closing and (call := calls.beginning(message)):
                            await self._owner.note_call(call)
                        await self._perform(self._gate.from_agent(message, weight))
                        await self._outbox.room()  # a slow program slows the agent
                if not self._closing:
                    await self._check_exit()
            except OrchestratorError as error:
                self._process.kill()
                failure = await self._owner.explain(error)
            except Exception as error:
                self._process.kill()
                reason = f"A message from the agent could not be handled: {error!r}"
                failure = OrchestratorError(reason)
            finally:
                self._end(failure)

    async def _check_exit(self) -> None:
        code = None
        with anyio.move_on_after(_EXIT_SECONDS):
            code = await self._process.wait()
        if code is None:
            raise OrchestratorError(
                "The agent closed its control channel and kept running, so it was stopped."
            )
        unfinished = self.turns.owes_result or not (self.turns.result or self._input_over)
        if code or unfinished:
            how = "without a result" if unfinished else "after its result"
            message = f"The agent process exited with code {code} {how}."
            raise AgentExited(message, code, await self._agent.stderr_tail())

    def _end(self, error: OrchestratorError | None) -> None:
        if not self._outbox.ended:
            self.error = error
            self._outbox.end()
            self._gate.close()
