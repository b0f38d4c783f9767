"""Turns Bedrock's and Vertex's requests into Messages requests, and screened ones back.

Of the sandbox's path only the model's id is kept, and it is moved into the body to be screened.
The path that goes out is built here, from the host's own values and that id.
"""

import base64
import json
import re
from urllib.parse import quote, unquote

from orchestrator.guard.model.known import Json
from orchestrator.guard.model.routes import ModelRoute, not_served
from orchestrator.guard.model.screen import Screened
from orchestrator.guard.strict_json import encoded, parse_object
from orchestrator.guard.verdict import Denied

_ID = r"(?P<model>[A-Za-z0-9_.:@%-]{1,768})"
_BEDROCK = re.compile(rf"/model/{_ID}/(?P<verb>invoke(-with-response-stream)?|count-tokens)")
_VERTEX = re.compile(rf"{_ID}:(rawPredict|streamRawPredict)")
_VERTEX_COUNT = "count-tokens:rawPredict"
_GEOGRAPHY = re.compile(r"^[a-z-]+\.(?=anthropic\.)")


def bedrock_route(method: str, target: str) -> ModelRoute:
    if method == "GET" and target.startswith("/inference-profiles"):
        # The binary would take any profile that it found, and so choose the geography.
        raise Denied("inference profiles are not listed.", by="lookup")  # the binary does without
    if method != "POST" or not (found := _BEDROCK.fullmatch(target)):
        raise not_served(method, target, "a model's invoke and count-tokens")
    model, verb = unquote(found["model"]), found["verb"]
    return ModelRoute(verb != "count-tokens", model=model, stream=verb.endswith("stream"))


def from_bedrock(route: ModelRoute, body: bytes) -> bytes:
    if route.generates:
        return _with({"model": route.model, "stream": route.stream}, body)
    try:
        inner = base64.b64decode(parse_object(body)["input"]["invokeModel"]["body"], validate=True)
    except (ValueError, LookupError, TypeError):
        raise Denied("only input.invokeModel.body, in base64, is counted.", "shape") from None
    return _with({"model": route.model}, inner)


def to_bedrock(route: ModelRoute, request: Screened) -> tuple[str, bytes]:
    if route.generates:
        verb = "invoke-with-response-stream" if request.stream else "invoke"
        body = _without({"model": request.model, "stream": request.stream}, request.data)
        return f"/model/{quote(request.model, safe=':')}/{verb}", body
    # Its counter takes no inference profile, and wants a max_tokens above the thinking budget.
    counted = json.loads(request.data)
    del counted["model"]
    match counted:
        case {"thinking": {"budget_tokens": int(budget)}}:
            counted.setdefault("max_tokens", budget + 1)
    counted.setdefault("max_tokens", 1)
    inner = base64.b64encode(encoded(counted)).decode()
    model = quote(_GEOGRAPHY.sub("", request.model), safe=":")
    return f"/model/{model}/count-tokens", encoded({"input": {"invokeModel": {"body": inner}}})


def vertex_models(project: str, region: str) -> str:
    return f"/projects/{project}/locations/{region}/publishers/anthropic/models/"


def vertex_route(method: str, target: str, models: str) -> ModelRoute:
    """`models` is the path that the sandbox was told. It may not so much as ask for another."""
    rest = target[len(models) :] if method == "POST" and target.startswith(models) else ""
    if rest == _VERTEX_COUNT:
        return ModelRoute(generates=False)
    if not (found := _VERTEX.fullmatch(rest)):
        raise not_served(method, target, f"a model below {models}")
    return ModelRoute(generates=True, model=unquote(found["model"]))


def from_vertex(route: ModelRoute, body: bytes) -> bytes:
    return _with({"model": route.model}, body) if route.generates else body


def to_vertex(route: ModelRoute, request: Screened, models: str) -> tuple[str, bytes]:
    if not route.generates:
        return models + _VERTEX_COUNT, request.data
    verb = "streamRawPredict" if request.stream else "rawPredict"
    body = _without({"model": request.model}, request.data)
    return f"{models}{quote(request.model, safe='@')}:{verb}", body


def _with(fields: Json, body: bytes) -> bytes:
    """With these first. A body that has one of its own then has it twice, and so is refused."""
    if not (body := body.lstrip(b" \t\r\n")).startswith(b"{"):
        raise Denied("the body is not a JSON object.", "shape")
    return _opening(fields) + body[1:]


def _without(fields: Json, data: bytes) -> bytes:
    """The reverse. They are still first and spelt alike, as a body is rewritten by `encoded`."""
    if not data.startswith(start := _opening(fields)):
        raise Denied("the body does not start with its model.", "shape")
    return b"{" + data[len(start) :]


def _opening(fields: Json) -> bytes:
    return encoded(fields)[:-1] + b","
