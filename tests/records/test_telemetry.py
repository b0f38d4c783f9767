import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import Sandbox, SandboxConfig
from orchestrator.errors import Status
from orchestrator.records import telemetry
from orchestrator.testing import Reply
from tests.gateway.conftest import stand_in  # noqa: F401
from tests.gateway.rig import Rig
from tests.support.agents import ask, bash

NAMES = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "foundry": "azure.ai.inference"}


@pytest.fixture
def exporter(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # the real one is set once
    return exporter


def test_without_a_provider_no_event_is_looked_at():
    assert telemetry.observer() is None


def test_a_run_is_a_span_with_its_decisions_and_requests_inside(exporter, store, ada):
    with trace.get_tracer_provider().get_tracer("app").start_as_current_span("request") as outer:
        run = store.begin(ada, prompt="PRIVATE")
    record = run.trail.record
    record("sandbox.ready", runtime="runsc")
    for number in (1, 2):
        record("model.request", request=number, model=f"m{number}", decision="allow")
    record("model.reply", request=1, status=200, usage={"input_tokens": 7}, cost_usd=0.25)
    record("tool.verdict", tool="Bash", input={"command": "PRIVATE"}, decision="deny", by="rule 1")
    record("network.request", host="example.com", port=443, path="/PRIVATE", decision="deny")
    run.finish(Status.TIMED_OUT, error="PRIVATE", cost_usd=0.25)

    answered, tool, network, unanswered, whole = spans = exporter.get_finished_spans()[1:]
    assert whole.parent == outer.get_span_context()
    assert [span.parent for span in spans[:-1]] == [whole.context] * 4
    assert whole.attributes == {
        "orchestrator.run": run.id,
        "user.id": "ada",
        "orchestrator.tenant": "acme",
        "container.runtime.name": "runsc",
        "orchestrator.status": "timed_out",
        "orchestrator.cost_usd": 0.25,
    }
    assert answered.attributes["gen_ai.request.model"] == "m1"
    assert answered.attributes["gen_ai.usage.input_tokens"] == 7
    assert (tool.name, tool.attributes["gen_ai.tool.name"]) == ("orchestrator.tool.verdict", "Bash")
    assert network.attributes["server.address"] == "example.com"
    assert [span for span in spans if not span.status.is_ok] == [unanswered, whole]
    assert not any("PRIVATE" in span.to_json() for span in spans)


@pytest.mark.engine
async def test_a_real_run_makes_its_spans(exporter, script):
    cached = Reply(["Done"], input_tokens=3, cache_read_tokens=98_000, cache_write_tokens=2000)
    script(bash("true"), cached)
    async with Sandbox(SandboxConfig()) as box:
        await ask(box)
    spans = [span for span in exporter.get_finished_spans() if span.name.startswith("orchestrator")]
    assert sorted(span.name.removeprefix("orchestrator.") for span in spans) == (
        ["model.request", "model.request", "run", "tool.verdict"]
    )
    assert all(span.status.is_ok for span in spans)
    assert sum(span.attributes.get("gen_ai.usage.output_tokens", 0) for span in spans) == 40
    last = [span for span in spans if span.name.endswith("model.request")][-1]
    assert {name: value for name, value in last.attributes.items() if "gen_ai" in name} == {
        "gen_ai.provider.name": "anthropic",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "claude-opus-5-6",
        "gen_ai.response.model": "claude-opus-5-6",
        "gen_ai.response.finish_reasons": ("end_turn",),
        "gen_ai.usage.input_tokens": 100_003,
        "gen_ai.usage.cache_read.input_tokens": 98_000,
        "gen_ai.usage.cache_creation.input_tokens": 2000,
        "gen_ai.usage.output_tokens": 20,
    }


@pytest.mark.parametrize("stand_in", NAMES, indirect=True)
async def test_a_span_names_its_provider_and_a_count_waits_for_no_reply(exporter, stand_in):  # noqa: F811
    async with Rig() as rig:
        for count in (True, False):
            assert (await rig.ask(stand_in, count=count)).status_code == 200
    counted, answered = exporter.get_finished_spans()[:2]
    assert ["gen_ai.operation.name" in span.attributes for span in (counted, answered)] == [0, 1]
    for span in (counted, answered):
        assert span.status.is_ok
        assert span.attributes["gen_ai.provider.name"] == NAMES[stand_in.name]
