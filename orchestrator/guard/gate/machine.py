"""The gate: a message or an outcome goes in, and a list of actions comes out.

Every request from the container is a claim. It runs its script in `checks`, which stops at each
thing that it needs from outside. What it is stopped at is its state:

    state       leaves on               for                        if the agent cancels it
    (new)       `from_agent`            its first stop, or (gone)
    ASKING      the program's response  its next stop              (gone), and the program is told
    WAITING     `done`                  its next stop              WITHDRAWN
                `failed`                REPLYING, with an error
    REPLYING    `done` or `failed`      (gone)                     WITHDRAWN
    WITHDRAWN   `done` or `failed`      (gone)                     stays

Until it is gone, a request keeps its id and counts against the limits. An outcome reaches only the
request that waits for that very step, and the program sees only ids that were made here. If the
container could choose them, the answer about a harmless call could be taken for that of another.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from orchestrator.config.limits import Limits
from orchestrator.errors import OrchestratorError
from orchestrator.guard.gate import actions as act
from orchestrator.guard.gate import protocol
from orchestrator.guard.gate.actions import Action, GateStep
from orchestrator.guard.gate.checks import AskProgram, Checks, Script
from orchestrator.guard.gate.permissions import Permissions
from orchestrator.guard.gate.protocol import Json, name, table, text
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import Denied, Verdict

# Each hook gets its own copy of a tool's input or output, so a large one is in flight many times.
_MESSAGES_IN_FLIGHT = 3
_SDK_LOST = "The SDK closed the control channel while the agent needed it, so the run was stopped."
# The TypeScript SDK serves requests that ride on a response, unseen by the gate.
_RESPONSE_FIELDS = ("subtype", "request_id", "response", "error")

_State = Enum("_State", "ASKING WAITING REPLYING WITHDRAWN")


@dataclass
class _InFlight:
    id: str
    message: Json  # keeping it keeps it in the memory budget
    weight: int
    script: Script[Json]
    state: _State = _State.WAITING
    question: Json | None = None  # while ASKING
    put: type[act.ToProgram | act.ToServer] = act.ToProgram


class Gate:
    def __init__(
        self,
        permissions: Permissions,
        redactor: Redactor,
        limits: Limits,
        briefing: str = "",
        servers: Collection[str] = (),
    ) -> None:
        """The agent is told `briefing` with its first prompt. The host answers for `servers`."""
        self._servers = servers
        self._permissions, self._redactor, self._limits = permissions, redactor, limits
        self._checks = Checks(permissions, redactor, briefing)
        self._requests: dict[str, _InFlight] = {}
        self._awaited: dict[GateStep | str, _InFlight] = {}  # by step, or by the id of a question
        self._ids = (f"orchestrator_{number}" for number in itertools.count())
        self._program_lost = self._closed = False

    def from_agent(self, message: Json, weight: int) -> list[Action]:
        route = protocol.route_from_agent(message)
        if route == "transcript":  # the last of it comes as the agent exits
            return [act.Transcribe(message)]
        if route == "drop" or self._closed:
            return []
        if route == "request":
            return self._admit(name(message.get("request_id")), message, weight)
        if route == "cancel":
            request = self._requests.get(name(message.get("request_id")))
            return self._withdraw(request) if request else []
        if route == "response":
            response = table(message.get("response"))
            self._permissions.note_response(response)
            message["response"] = {k: response[k] for k in _RESPONSE_FIELDS if k in response}
        return [act.Deliver(message, weight)]

    def from_program(self, message: Json) -> list[Action]:
        route = protocol.FROM_PROGRAM.get(text(message.get("type")))
        if route == "request":
            return self._follow(message, table(message.get("request")))
        if route != "response":
            return [act.ToAgent(message)]
        response = table(message.get("response"))
        if request := self._awaited.get(text(response.get("request_id"))):
            self._end_question(request)
            return self._advance(request, response)
        return []

    def done(self, step: GateStep, outcome: Verdict | bytes | None = None) -> list[Action]:
        """`outcome` is the policy's verdict or the digest, where the step was to get one."""
        request = self._end_step(step)
        return self._advance(request, outcome) if request else []

    def failed(self, step: GateStep, error: Exception) -> list[Action]:
        return self._fail(self._end_step(step), error)

    def lose_program(self) -> list[act.StopRun]:
        """From now on, a request that needs the program's answer stops the run."""
        self._program_lost = True
        asking = any(
            r.state is _State.ASKING and r.put is act.ToProgram for r in self._requests.values()
        )
        return [act.StopRun(OrchestratorError(_SDK_LOST))] if asking else []

    def close(self) -> None:
        """No request goes any further, and no new one is taken."""
        self._closed = True
        for request in [*self._requests.values()]:
            self._withdraw(request)
        self._requests.clear()  # their steps may never end, and they count against the sandbox
        self._awaited.clear()

    def _follow(self, message: Json, request: Json) -> list[Action]:
        notes: list[act.NoteTools] = []
        match protocol.PROGRAM_REQUESTS.get(text(request.get("subtype"))):
            case "start":
                request, notes = self._checks.initialize(request)
            case "follow":
                self._permissions.follow(message["request_id"], request)
            case "redact":
                request = {**request, "message": self._redactor.redact(request.get("message"))}
            case "refuse":
                reason = (
                    "prewarm() is not supported in a sandbox, which takes its workspace when it "
                    "starts. Use startup()."
                )
                return [act.ToProgram(protocol.response(message["request_id"], reason))]
        return [*notes, act.ToAgent({**message, "request": request})]

    def _admit(self, request_id: str, message: Json, weight: int) -> list[Action]:
        in_flight = sum(request.weight for request in self._requests.values())
        if not request_id or request_id in self._requests:
            refusal = "The request's id is missing or in use."
        elif len(self._requests) >= self._limits.callbacks:
            refusal = "Too many requests to the host are in flight (limits.callbacks)."
        elif in_flight > _MESSAGES_IN_FLIGHT * self._limits.message:
            refusal = "The requests in flight to the host are too large together (limits.message)."
        else:
            script = self._checks.answer(table(message.get("request")))
            self._requests[request_id] = _InFlight(request_id, message, weight, script)
            return self._advance(self._requests[request_id], None)
        return [act.ToAgent(protocol.response(request_id, refusal))]

    def _advance(self, request: _InFlight, outcome: object) -> list[Action]:
        try:
            stop = request.script.send(outcome)
        except StopIteration as end:
            return self._reply(request, end.value)
        except Denied as denial:
            return self._reply(request, self._redactor.redact(str(denial)))
        except Exception as error:
            return self._fail(request, error)
        if not isinstance(stop, AskProgram):
            request.state, self._awaited[stop] = _State.WAITING, request
            return [stop]
        ours = stop.body["subtype"] == "mcp_message" and stop.body["server_name"] in self._servers
        request.put = act.ToServer if ours else act.ToProgram
        if self._program_lost and not ours:
            return self._fail(request, OrchestratorError(_SDK_LOST))
        our_id = next(self._ids)
        request.state, self._awaited[our_id] = _State.ASKING, request
        request.question = {"type": "control_request", "request_id": our_id, "request": stop.body}
        return [request.put(request.question)]

    def _reply(self, request: _InFlight, outcome: Json | str) -> list[Action]:
        step = act.SendReply(protocol.response(request.id, outcome))
        request.state, self._awaited[step] = _State.REPLYING, request
        return [step]

    def _fail(self, request: _InFlight | None, error: Exception) -> list[Action]:
        report: Action
        if isinstance(error, OrchestratorError):
            report, reason = act.StopRun(error), "The host has stopped the run."
        else:
            report, reason = act.LogFailure(error), "The host could not check this request."
        return [report, *self._reply(request, reason)] if request else [report]

    def _withdraw(self, request: _InFlight) -> list[Action]:
        if request.state is _State.ASKING:
            del self._requests[request.id]
            cancel = {"type": "control_cancel_request", "request_id": self._end_question(request)}
            return [request.put(cancel)]
        request.state = _State.WITHDRAWN
        return []

    def _end_step(self, step: GateStep) -> _InFlight | None:
        """The request that waited for it, if that has further to go."""
        request = self._awaited.pop(step, None)
        if request and request.state is not _State.WAITING:
            del self._requests[request.id]
            return None
        return request

    def _end_question(self, request: _InFlight) -> str:
        assert request.question
        request.question["request"] = {"subtype": "withdrawn"}  # the SDK keeps the last it read
        del self._awaited[request.question["request_id"]]
        return text(request.question["request_id"])
