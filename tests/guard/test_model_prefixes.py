"""A count that the provider gave covers only what it counted."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.gateway import GatewaySettings
from orchestrator.guard.model.prefixes import Prefixes, Prompt
from orchestrator.guard.model.prices import Usage
from orchestrator.guard.model.screen import screen
from tests.gateway.rig import MARKER, count, request


def bound(body, counts, indent=None):
    return screen(json.dumps(body, indent=indent).encode(), GatewaySettings(), counts=counts)


def rich():
    call = {"type": "tool_use", "id": "t", "name": "Big", "input": {"cache_control": "word"}}
    inner = {"type": "text", "text": "word" * 3000}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [inner]}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "word" * 3000}]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    tool = {"name": "Big", "description": "word" * 3000, "input_schema": {"cache_control": {}}}
    system = [{"type": "text", "text": "word" * 3000}]
    body = request(messages=messages, system=system, tools=[tool], tool_choice={"type": "auto"})
    return {**body, "metadata": {"user_id": "word" * 3000}}


def holders(value):
    """Every object in a body."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from holders(item)


@given(st.data())
def test_no_edit_hides_new_text_under_an_old_count(data):
    """The first body is padded and its text is cheap. The second is neither, and is shorter."""
    old, dear = rich(), "#" * 12_000
    counts = {bound(old, {}, indent=40).prompt.digest: count(old)}
    new = copy.deepcopy(old)
    for _ in range(data.draw(st.integers(1, 3))):
        holder = data.draw(st.sampled_from(list(holders(new))[1:]))
        key = data.draw(st.sampled_from(["text", "description", "cache_control", "extra", "id"]))
        match data.draw(st.sampled_from(["set", "mark", "append", "repeat", "drop"])):
            case "set":
                holder[key] = dear
            case "mark":
                holder["cache_control"] = {**MARKER, key: dear}
            case "append":
                new["messages"].append({"role": "user", "content": dear})
            case "repeat":
                new["messages"] += copy.deepcopy(new["messages"])
            case "drop":
                new["metadata"] = {}
    assert bound(new, counts).input_tokens >= count(new)


def test_markers_may_move_anywhere():
    old, new = rich(), rich()
    old["system"][0]["cache_control"] = old["messages"][0]["content"][0]["cache_control"] = MARKER
    new["messages"][0]["content"] = new["messages"][0]["content"][0]["text"]
    (result,) = new["messages"][2]["content"]
    for holder in (new, new["tools"][0], result, result["content"][0]):
        holder["cache_control"] = {**MARKER, "ttl": "1h"}
    assert bound(old, {}).prompt.digest == bound(new, {}).prompt.digest


@pytest.mark.parametrize(
    ("block", "least"),
    [
        ({"type": "image", "source": {"type": "base64", "data": "AAAA"}}, 4784),
        ({"type": "document", "source": {"type": "base64", "data": "AAAA"}}, 900_000),
        ({"type": "tool_reference", "tool_name": "Big"}, 12_000),
    ],
)
def test_what_is_added_counts_for_more_than_its_bytes(block, least):
    body = rich() | {"metadata": {}}
    counts = {bound(body, {}).prompt.digest: 100}
    body["messages"].append({"role": "user", "content": [block]})
    assert least < bound(body, counts).input_tokens < bound(body, {}).input_tokens + (least > 1e5)


def test_a_count_holds_for_one_model_and_only_if_the_provider_cleared_nothing():
    counts = {bound(rich(), {}).prompt.digest: 100}
    assert bound(rich(), counts).input_tokens < 15_000
    assert bound(rich() | {"model": "claude-sonnet-5"}, counts).input_tokens > 48_000
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    assert bound(rich() | {"context_management": edits}, {}).prompt is None


def test_only_attempts_that_follow_one_another_share_a_cache_write():
    prefixes, prompt = Prefixes(), Prompt(b"digest", cached=True)
    attempts = [(0, 60), (61, 120), (100, 130), (131, 399), (399, 401), (402, 403)]
    shared = [prefixes.lost_again(prompt, False, *times) for times in attempts]
    assert shared == [False, True, False, True, False, True]  # one overlaps, one is too late
    assert not prefixes.lost_again(prompt, True, 404, 405)  # for another length of time


def test_a_run_remembers_only_so_much():
    prefixes = Prefixes()
    for number in range(2000):
        prefixes.answered(Prompt(b"%d" % number, cached=False), Usage(input=1))
    assert len(prefixes.counts) == 512
    assert b"1999" in prefixes.counts
