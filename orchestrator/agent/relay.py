"""Carries control requests between the container and the SDK, by way of the gate.

The SDK sees only request ids that were made here. If the container could choose them, it could
reuse one, and the answer about a harmless call would be taken for the answer about another.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable

from orchestrator.agent import messages
from orchestrator.agent.gate import Gate
from orchestrator.agent.messages import Json, Refused, name, table
from orchestrator.config.limits import Limits
from orchestrator.errors import ConfigError, OrchestratorError

log = logging.getLogger(__name__)

# Each hook gets its own copy of a tool's input or output, so a large one is in flight many times.
_MESSAGES_IN_FLIGHT = 3
_SDK_LOST = "The SDK closed the control channel while the agent needed it, so the run was stopped."


class Relay:
    def __init__(
        self,
        gate: Gate,
        limits: Limits,
        *,
        to_sdk: Callable[[Json], None],
        to_agent: Callable[[Json], Awaitable[None]],
        on_fault: Callable[[OrchestratorError], None],
    ) -> None:
        self._gate = gate
        self._limits = limits
        self._to_sdk = to_sdk
        self._to_agent = to_agent
        self._on_fault = on_fault
        self._ids = (f"orchestrator_{number}" for number in itertools.count())
        self._serving: dict[str, tuple[asyncio.Task[None], int]] = {}  # with the request's weight
        self._waiting: dict[str, asyncio.Future[Json]] = {}
        self._bypass_request: str | None = None
        self._sdk_lost = False

    def from_sdk(self, message: Json) -> Json | None:
        """What to send on to the container, if anything."""
        if message.get("type") == "control_response":
            response = table(message.get("response"))
            waiting = self._waiting.get(response.get("request_id", ""))
            if waiting and not waiting.done():
                waiting.set_result(response)
            return None
        if message.get("type") != "control_request":
            return message
        request = table(message.get("request"))
        try:
            request = self._gate.from_program(request)
        except ConfigError as error:
            if request.get("subtype") == "initialize":  # no prompt may follow without the hooks
                raise
            self._to_sdk(messages.failure(message["request_id"], str(error)))
            return None
        if request.get("subtype") == "set_permission_mode":
            # A stricter mode holds at once. The binary may refuse this one, so it waits for that.
            bypass = request["mode"] == "bypassPermissions"
            self._bypass_request = message["request_id"] if bypass else None
            if not bypass:
                self._gate.permissions.mode = request["mode"]
        return {**message, "request": request}

    async def from_agent(self, message: Json, weight: int) -> bool:
        """Whether the message was ours to handle. If not, it goes to the SDK as it is."""
        request_id = name(message.get("request_id")) or ""
        match message.get("type"):
            case "control_request":
                await self._accept(request_id, message, weight)
                return True
            case "control_cancel_request":
                if request_id in self._serving:
                    self._serving[request_id][0].cancel()
                return True
            case "control_response":
                response = table(message.get("response"))
                if self._bypass_request and response.get("request_id") == self._bypass_request:
                    self._bypass_request = None
                    if response.get("subtype") == "success":
                        self._gate.permissions.mode = "bypassPermissions"
                # The TypeScript SDK serves requests that ride on a response, unseen by the gate.
                message["response"] = {
                    key: response[key]
                    for key in ("subtype", "request_id", "response", "error")
                    if key in response
                }
        return False

    def lose_sdk(self) -> None:
        """From now on, a request that needs the program's answer stops the run."""
        self._sdk_lost = True
        if any(not waiting.done() for waiting in self._waiting.values()):
            self._on_fault(OrchestratorError(_SDK_LOST))

    async def aclose(self) -> None:
        tasks = [task for task, _ in self._serving.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _accept(self, request_id: str, message: Json, weight: int) -> None:
        held = sum(weight for _, weight in self._serving.values())
        if not request_id or request_id in self._serving:
            refusal = "The request's id is missing or in use."
        elif len(self._serving) >= self._limits.callbacks:
            refusal = "Too many requests to the host are in flight (limits.callbacks)."
        elif held > _MESSAGES_IN_FLIGHT * self._limits.message:
            refusal = "The requests in flight to the host are too large together (limits.message)."
        else:
            task = asyncio.create_task(self._serve(request_id, message))
            task.add_done_callback(lambda _: self._serving.pop(request_id))
            self._serving[request_id] = task, weight
            return
        await self._to_agent(messages.failure(request_id, refusal))

    async def _serve(self, request_id: str, message: Json) -> None:
        request = table(message.get("request"))  # keeping `message` keeps it in the memory budget
        try:
            reply = messages.success(request_id, await self._gate.answer(request, self._ask))
        except Refused as error:
            reply = messages.failure(request_id, str(error))
        except OrchestratorError as error:
            self._on_fault(error)
            reply = messages.failure(request_id, "The host has stopped the run.")
        except Exception:
            log.exception("The gate failed on a request and refused it.")
            reply = messages.failure(request_id, "The host could not check this request.")
        await self._to_agent(reply)

    async def _ask(self, request: Json) -> Json:
        if self._sdk_lost:
            raise OrchestratorError(_SDK_LOST)
        request_id = next(self._ids)
        self._waiting[request_id] = asyncio.get_running_loop().create_future()
        self._to_sdk(asked := messages.request(request_id, request))
        try:
            response = await self._waiting[request_id]
        except asyncio.CancelledError:
            self._to_sdk({"type": "control_cancel_request", "request_id": request_id})
            raise
        finally:
            del self._waiting[request_id]
            asked["request"] = {"subtype": "withdrawn"}  # the SDK keeps the last one that it read
        if response.get("subtype") != "success":
            raise Refused(str(response.get("error")))
        if not isinstance(response.get("response"), dict):
            raise Refused("The callback did not answer with an object.")
        return table(response["response"])
