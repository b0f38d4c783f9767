"""OpenTelemetry spans, all derived from audit events, so they hold no secret that those do not.

Only the API package is used. Prompts, tool arguments and paths are never attributes.
"""

from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from orchestrator.guard.trail import Event

# Event fields, and the attributes that they become: a semantic convention's name if there is one.
_VERDICT = {"decision": "orchestrator.decision", "reason": "orchestrator.reason"}
_WHO = {"run": "orchestrator.run", "user": "user.id", "tenant": "orchestrator.tenant"}
_ATTRIBUTES = {
    "sandbox.ready": {
        "backend": "orchestrator.backend",
        "runtime": "container.runtime.name",
        "container": "container.id",
        "image_digest": "container.image.id",
    },
    "tool.verdict": {
        "tool": "gen_ai.tool.name",
        "tool_use_id": "gen_ai.tool.call.id",
        "by": "orchestrator.decided_by",
        **_VERDICT,
    },
    "model.request": {"model": "gen_ai.request.model", **_VERDICT},
    "model.reply": {
        "status": "http.response.status_code",
        "model": "gen_ai.response.model",
        "all_input_tokens": "gen_ai.usage.input_tokens",
        "cache_read_input_tokens": "gen_ai.usage.cache_read.input_tokens",
        "cache_creation_input_tokens": "gen_ai.usage.cache_creation.input_tokens",
        "output_tokens": "gen_ai.usage.output_tokens",
        "cost_usd": "orchestrator.cost_usd",
    },
    "network.request": {
        "host": "server.address",
        "port": "server.port",
        "method": "http.request.method",
        **_VERDICT,
    },
    "run.ended": {"status": "orchestrator.status", "cost_usd": "orchestrator.cost_usd"},
}
_PROVIDERS = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "foundry": "azure.ai.inference"}
# Anthropic's input_tokens leaves out what was cached, and the convention's does not.
_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def observer() -> Callable[[Event], None] | None:
    """What turns one run's events into spans, or None if the program has set up no tracing."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return _Spans(provider.get_tracer("orchestrator")).add


class _Spans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        self._run: Span = trace.INVALID_SPAN
        self._awaiting_reply: dict[object, Span] = {}

    def add(self, event: Event) -> None:
        kind, data = event["kind"], event["data"]
        attributes = _named(_ATTRIBUTES.get(kind, {}), data | _usage(data.get("usage") or {}))
        if kind == "model.request":
            attributes["gen_ai.provider.name"] = _PROVIDERS.get(data.get("provider"), "anthropic")
        match kind:
            case "run.started":  # a child of whatever span the program has open
                attributes = _named(_WHO, event | event["principal"])
                self._run = self._tracer.start_span("orchestrator.run", attributes=attributes)
            case "sandbox.ready":
                self._run.set_attributes(attributes)
            case "model.request" if _gets_reply(data):
                attributes["gen_ai.operation.name"] = "chat"
                span = self._child(kind, attributes, SpanKind.CLIENT)
                self._awaiting_reply[data.get("request")] = span
            case "tool.verdict" | "network.request" | "model.request":
                self._child(kind, attributes).end()
            case "model.reply" if data.get("request") in self._awaiting_reply:
                span = self._awaiting_reply.pop(data.get("request"))
                if reason := data.get("stop_reason"):
                    attributes["gen_ai.response.finish_reasons"] = [reason]
                _end(span, attributes, failed=data.get("status") != 200)
            case "run.ended":
                for span in self._awaiting_reply.values():
                    _end(span, {}, failed=True)
                _end(self._run, attributes, failed=data["status"] != "done")

    def _child(
        self, kind: str, attributes: dict[str, Any], role: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        parent = trace.set_span_in_context(self._run)
        return self._tracer.start_span(f"orchestrator.{kind}", parent, role, attributes)


def _gets_reply(request: dict[str, Any]) -> bool:
    """No reply is recorded for a request that is refused, or that only counts tokens."""
    return request["decision"] == "allow" and not request.get("counting")


def _usage(reported: dict[str, Any]) -> dict[str, Any]:
    parts = [count for name in _INPUT if isinstance(count := reported.get(name), int)]
    return reported | {"all_input_tokens": sum(parts) if parts else None}


def _named(names: dict[str, str], fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: fields[field]
        for field, name in names.items()
        if isinstance(fields.get(field), str | int | float)
    }


def _end(span: Span, attributes: dict[str, Any], *, failed: bool) -> None:
    span.set_attributes(attributes)
    if failed:
        span.set_status(StatusCode.ERROR)
    span.end()
