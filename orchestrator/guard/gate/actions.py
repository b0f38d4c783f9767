"""All that the gate can have its session do."""

from dataclasses import dataclass

from orchestrator.errors import OrchestratorError
from orchestrator.guard.gate.protocol import Json
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.verdict import Verdict


@dataclass
class ToAgent:
    message: Json


@dataclass
class ToProgram:
    """A message that the gate made."""

    message: Json


@dataclass
class ToServer:
    """As ToProgram, for one of `host_servers`. Its answer goes to `Gate.from_program`."""

    message: Json


@dataclass
class Deliver:
    """Hand the program a message of the conversation."""

    message: Json
    weight: int


@dataclass
class Transcribe:
    message: Json


@dataclass
class StopRun:
    error: OrchestratorError


@dataclass
class LogFailure:
    error: Exception


class GateStep:
    """An action that a request waits for. Its end goes to `Gate.done` or `Gate.failed`."""


@dataclass(eq=False)
class AskPolicy(GateStep):
    call: ToolCall


@dataclass(eq=False)
class Digest(GateStep):
    """Work out the `long_json.digest` of a long input, without holding up other sandboxes."""

    input: Json


@dataclass(eq=False)
class RecordVerdict(GateStep):
    call: ToolCall
    verdict: Verdict
    host_tool: bool = False


@dataclass(eq=False)
class NoteTools(GateStep):
    """Tell the policy the arguments of each tool that a host server has listed."""

    tools: dict[str, Json]


@dataclass(eq=False)
class SendReply(GateStep):
    message: Json


Action = ToAgent | ToProgram | ToServer | Deliver | Transcribe | StopRun | LogFailure | GateStep
