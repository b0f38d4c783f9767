"""The control protocol: what becomes of each kind of message, and the types of its requests.

The binary and the SDKs ship weekly, so each table says what happens to a name that it lacks.
tests/agent/test_sdk_contract.py fails when the installed ones have such a name.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import AliasPath, Field, InstanceOf, PlainValidator, ValidationError, WrapValidator

from orchestrator.guard.verdict import Denied

T = TypeVar("T")
Json = dict[str, Any]
Route = Literal["request", "cancel", "response", "transcript", "pass", "drop"]

# Ids and names are a few dozen characters. The bound keeps them cheap to store and to match.
MAX_NAME = 512


def by_name(rows: dict[T, str]) -> dict[str, T]:
    return {each: fate for fate, names in rows.items() for each in names.split()}


# A new type from the agent passes, with any subtype: an SDK hands it to the program as data. But a
# new `control_` type is dropped, since a newer SDK might act on it past the gate.
FROM_AGENT: dict[str, Route] = by_name(
    {
        "request": "control_request",
        "cancel": "control_cancel_request",
        "response": "control_response",
        "transcript": "transcript_mirror",
        "drop": "end error",  # the Python SDK's own markers, which would fake the stream's end
        "pass": """active_goal assistant auth_status autocompact_state conversation_reset keep_alive
        prompt_suggestion rate_limit_event result stream_event system tool_progress
        tool_use_summary user""",
    }
)
# The program is trusted, so a new type from it passes.
FROM_PROGRAM: dict[str, Route] = by_name(
    {
        "request": "control_request",
        "response": "control_response",
        "pass": "user control_cancel_request keep_alive",
    }
)
# So does a new request of the program's. The host's permissions stay as they are, so it can open
# no host tool. If it is meant to close one, only the binary obeys until it has a row here.
PROGRAM_REQUESTS: dict[str, Literal["start", "follow", "redact", "refuse", "pass"]] = by_name(
    {
        "start": "initialize",
        "follow": """set_permission_mode apply_flag_settings mcp_set_servers mcp_toggle
        set_mcp_permission_mode_override""",
        "redact": "mcp_message",  # a host server's log line, or its question
        "refuse": "claim_session",  # it would bring a folder and rules that the host has not read
        "pass": """background_tasks cancel_async_message file_suggestions get_binary_version
        get_context_usage get_hooks_listing get_session_cost get_settings get_task_output get_usage
        interrupt list_models list_permission_rules mcp_call mcp_read_resource mcp_reconnect
        mcp_status read_file register_repo_root reload_output_styles reload_plugins reload_skills
        rename_session rewind_files seed_read_state set_color set_has_subscribers
        set_max_thinking_tokens set_model stop_task update_settings""",
    }
)
# A new MCP method is denied: no hook or rule could check it. Those that pass run no tool and read
# no data. They are the handshake and the catalogues.
MCP_METHODS: dict[str, Literal["tool", "resource", "pass"]] = by_name(
    {
        "tool": "tools/call",
        "resource": "resources/read",
        "pass": """initialize server/discover ping notifications/initialized notifications/cancelled
        tools/list prompts/list resources/list resources/templates/list""",
    }
)


def route_from_agent(message: Json) -> Route:
    kind = text(message.get("type"))
    return FROM_AGENT.get(kind, "drop" if kind.startswith("control_") else "pass")


def _or_none(value: object, validate: pydantic.ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


def _as_name(value: object) -> str:
    if not name(value):
        raise ValueError("not a name")
    return text(value)


# pydantic's own check of a length refuses a lone surrogate, which JSON and file names can hold.
Name = Annotated[str, PlainValidator(_as_name)]
Maybe = Annotated[T | None, WrapValidator(_or_none)]
"""A value of another type counts as absent."""


class Claimed(pydantic.BaseModel, strict=True, defer_build=True):
    """The fields of a request that the gate decides on. What it forwards is the JSON as it came."""

    if_malformed: ClassVar[str] = "The request does not describe a tool call."

    @classmethod
    def read(cls, value: object) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError:
            raise Denied(cls.if_malformed) from None


class HookInput(Claimed):
    hook_event_name: Maybe[Name] = None
    tool_name: Maybe[Name] = None
    tool_input: Maybe[InstanceOf[Json]] = None
    tool_response: Any = None
    session_id: Maybe[Name] = None
    agent_type: Maybe[Name] = None
    agent_id: Maybe[Name] = None
    cwd: Maybe[str] = None


class HookCallback(Claimed):
    if_malformed = "No such hook is registered for this event."
    callback_id: Name
    tool_use_id: Maybe[Name] = None
    input: HookInput


class CanUseTool(HookInput):
    tool_use_id: Maybe[Name] = None
    tool_input: Maybe[InstanceOf[Json]] = Field(None, alias="input")


class McpMessage(Claimed):
    if_malformed = "The request does not hold an MCP message."
    server_name: Name
    message: Annotated[InstanceOf[Json], Field(min_length=1)]


class ToolsCallParams(Claimed):
    name: Name
    arguments: InstanceOf[Json] = {}
    call_id: Maybe[Name] = Field(None, validation_alias=AliasPath("_meta", "claudecode/toolUseId"))


class Elicitation(Claimed):
    """A question for the user, from an MCP server inside."""


class UserDialog(Claimed):
    dialog_kind: Any = None


# A new request of the agent's is denied: it would run the program's code, and nothing checks it.
AGENT_REQUESTS: dict[str, type[Claimed]] = {
    "hook_callback": HookCallback,
    "can_use_tool": CanUseTool,
    "mcp_message": McpMessage,
    "elicitation": Elicitation,
    "request_user_dialog": UserDialog,
}


def build_validators() -> None:
    """Takes a few milliseconds, once. If nobody calls it, the first request does the work."""
    ToolsCallParams.model_rebuild()
    for kind in AGENT_REQUESTS.values():
        kind.model_rebuild()


def table(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def text(value: object) -> str:
    return value if isinstance(value, str) else ""


def name(value: object) -> str:
    return value if isinstance(value, str) and len(value) <= MAX_NAME else ""


def response(request_id: str, outcome: Json | str) -> Json:
    """An object is the answer, and a text says why there is none."""
    subtype, key = ("error", "error") if isinstance(outcome, str) else ("success", "response")
    body = {"subtype": subtype, "request_id": request_id, key: outcome}
    return {"type": "control_response", "response": body}
