"""One agent process and its conversation with an SDK, every message by way of the gate."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

from orchestrator.agent import calls, transcripts
from orchestrator.agent.gate import Gate
from orchestrator.agent.messages import Json
from orchestrator.agent.outbox import Outbox
from orchestrator.agent.process import AgentExited, AgentProcess
from orchestrator.agent.relay import Relay
from orchestrator.agent.turns import Turns
from orchestrator.config.limits import Limits
from orchestrator.errors import OrchestratorError

# The binary mirrors the last of its transcript as it exits, so it gets a moment to do that.
_EXIT_SECONDS = 3
# The SDK's own markers for the end of its stream. From the container they could fake a clean end.
_SDK_SENTINELS = ("end", "error")


class Owner(Protocol):
    """What a session tells, and asks of, the run that it is part of."""

    def stop(self, error: OrchestratorError) -> None: ...

    async def explain(self, error: OrchestratorError) -> OrchestratorError: ...

    def note_prompt(self, message: Json) -> None: ...

    async def note_call(self, call: str) -> None: ...

    def note_message(self, message: Json) -> None: ...

    async def note_transcript(self, file: str, entries: list[Json]) -> None: ...

    async def note_result(self, result: Json) -> None: ...


class Session:
    def __init__(
        self, agent: AgentProcess, gate: Gate, limits: Limits, owner: Owner, mirror_to: Path | None
    ) -> None:
        self.turns = Turns()
        self.error: OrchestratorError | None = None
        """Why the session ended, if it did not end well."""
        self._agent = agent
        self._owner = owner
        self._mirror_to = mirror_to
        self._outbox = Outbox(limits.message)
        self._input_over = self._closing = self._ended = False
        self._relay = Relay(
            gate, limits, to_sdk=self._outbox.post, to_agent=agent.send, on_fault=owner.stop
        )
        self._reader = asyncio.create_task(self._read())

    async def send(self, message: Json) -> None:
        if self._ended and self.error:
            raise self.error
        try:
            onward = self._relay.from_sdk(message)
        except OrchestratorError as error:  # its hooks are not in place, so no prompt may follow
            self._owner.stop(error)
            raise
        if onward:
            if onward.get("type") == "user":
                self._owner.note_prompt(onward)
            self.turns.note_sent(onward)
            await self._agent.send(onward)

    async def end_input(self) -> None:
        """The gate's hook needs the agent's stdin, so that closes only once the agent is idle."""
        self._input_over = True
        if not self.turns.busy:
            await self._agent.end_input()

    def lose_sdk(self) -> None:
        """The SDK can answer nothing more."""
        self._relay.lose_sdk()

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

    async def aclose(self, error: OrchestratorError | None = None) -> None:
        """Stop the agent. With `error`, that is how `messages` ends."""
        if self._closing:
            await asyncio.wait([self._reader])
            return
        self._closing = True
        self._end(error)
        # Without its stdin a turn would fail call after call, and be paid for.
        if self.turns.busy or error:
            self._agent.process.kill(signal.SIGTERM)
        else:
            await self._agent.process.stdio.send_eof()
        try:
            await self._relay.aclose()
            await asyncio.wait([self._reader], timeout=_EXIT_SECONDS)
        finally:
            self._reader.cancel()
            await self._agent.aclose()
            await asyncio.wait([self._reader])

    def _end(self, error: OrchestratorError | None) -> None:
        if not self._ended:
            self._ended, self.error = True, error
            self._outbox.end()

    async def _read(self) -> None:
        failure: OrchestratorError | None = None
        try:
            async with aclosing(self._agent.messages()) as messages:
                async for message, weight in messages:
                    await self._take(message, weight)
                    await self._outbox.room()  # a slow program slows the agent
            if not self._closing:
                await self._check_exit()
        except OrchestratorError as error:
            self._agent.process.kill()
            failure = await self._owner.explain(error)
        except Exception as error:
            self._agent.process.kill()
            failure = OrchestratorError(f"A message from the agent could not be handled: {error!r}")
        finally:
            self._end(failure)

    async def _take(self, message: Json, weight: int) -> None:
        kind = message.get("type")
        if kind == "transcript_mirror":
            if batch := transcripts.mirrored(message):
                await self._owner.note_transcript(*batch)
                if self._mirror_to:
                    self._outbox.post({**message, "filePath": str(self._mirror_to / batch[0])})
            return
        if not self._closing and (call := calls.beginning(message)):
            await self._owner.note_call(call)
        if self._closing or kind in _SDK_SENTINELS or await self._relay.from_agent(message, weight):
            return
        self.turns.note_received(message)
        if self._input_over and not self.turns.busy:
            await self._agent.process.stdio.send_eof()
        self._owner.note_message(message)
        if kind == "result":
            await self._owner.note_result(message)
        self._outbox.post(message, weight)

    async def _check_exit(self) -> None:
        try:
            code = await asyncio.wait_for(self._agent.process.wait(), _EXIT_SECONDS)
        except TimeoutError:
            raise OrchestratorError(
                "The agent closed its control channel and kept running, so it was stopped."
            ) from None
        unfinished = self.turns.owes_result or not (self.turns.result or self._input_over)
        if code or unfinished:
            how = "without a result" if unfinished else "after its result"
            message = f"The agent process exited with code {code} {how}."
            raise AgentExited(message, code, await self._agent.stderr_tail())
