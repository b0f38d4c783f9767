"""The walk over a request's body, whatever its shape."""

import json

from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.gateway import GatewaySettings
from orchestrator.guard.model import known, walk
from orchestrator.guard.model.screen import screen
from orchestrator.guard.verdict import Denied
from tests.gateway.rig import request
from tests.gateway.test_screening import IMAGE, URL, encoded

WORDS = "type source url file file_id content model tools tool definition text image name edits"
names = st.sampled_from([*WORDS.split(), "tool_addition", "tool_result", "document", "Type"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    max_leaves=12,
)


@given(values)
def test_what_a_tool_takes_is_never_mistaken_for_a_source(data):
    data = {"source": URL, "file_id": "f", "Any Key": data}
    body = request(
        [{"type": "tool_use", "id": "t", "name": "Mine", "input": data}],
        tools=[{"name": "web_fetch", "input_schema": data, "input_examples": [data]}],
        output_config={"format": {"type": "json_schema", "schema": data}},
    )
    assert screen(encoded(body), GatewaySettings()).features == set()


@given(st.sampled_from(["system", "tools", "context_management", "thinking", "messages"]), values)
def test_any_shape_gets_a_verdict_and_never_hides_a_url(field, value):
    blocks = [{"type": kind, "tool": value, "source": value} for kind in ("image", "tool_addition")]
    for body in [request(**{field: value}), request([value]), *(request([b]) for b in blocks)]:
        for hidden in ([], [{"role": "user", "content": [IMAGE]}]):
            messages = body["messages"] + hidden if isinstance(body["messages"], list) else hidden
            try:
                passed = screen(encoded({**body, "messages": messages}), GatewaySettings())
            except Denied:
                continue
            assert not hidden
            assert screen(passed.data, GatewaySettings()).left_out == ()


def test_nesting_does_not_multiply_the_work(monkeypatch):
    block = {"type": "text", "model": "claude-opus-5-6"}
    for _ in range(12):
        tool = {"name": "t", "source": {"type": "content", "content": [block]}}
        block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    checks = []
    monkeypatch.setattr(walk, "fnmatchcase", lambda *pair: checks.append(pair) or True)
    screen(encoded(request([block])), GatewaySettings())
    assert len(checks) == 3  # the request's own model, twice, and the innermost one


def test_what_is_left_out_takes_nothing_off_the_bound():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 100_000}}
    wrapped = {"type": "image", "content": [image], "source": {"type": "bucket"}}
    data = json.dumps(request([wrapped, {"type": "text", "text": "x" * 50_000}])).encode()
    assert screen(data, GatewaySettings()).input_tokens > 50_000


def test_each_field_in_anthropics_own_package_has_been_decided():
    headers = {"betas", "user_profile_id", "workspace_id"}
    read = {"context_management", "messages", "system", "tools"}
    fields = MessageCreateParamsStreaming.__annotations__.keys() - headers - read
    # The first is the host's to say, and the second continues a turn that the host cannot see.
    assert fields - known.FIELDS - known.FEATURES == {"billing_policy", "resumption"}
