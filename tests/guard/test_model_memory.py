"""Screening with a memory of earlier requests gives what screening afresh gives."""

import copy
import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.gateway import GatewaySettings
from orchestrator.guard import strict_json
from orchestrator.guard.model import memory as remembering
from orchestrator.guard.model import walk
from orchestrator.guard.model.ids import CLAUDE, NAME, CloudIds
from orchestrator.guard.model.memory import Memory
from orchestrator.guard.model.screen import screen
from orchestrator.guard.strict_json import encoded
from orchestrator.guard.verdict import Denied
from tests.gateway.rig import MARKER, request

PLAIN = GatewaySettings()
FETCHED = {"type": "image", "source": {"type": "url", "url": "https://example.com/"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
TOOLS = [
    {"name": "Big", "description": "word " * 50, "input_schema": {"tools": [{"a": 1e-7}]}},
    {"name": "Small", "description": "\ufdfa \ud83d", "cache_control": {**MARKER, "ttl": "1h"}},
    {"name": "Third"},
    SEARCH,
    {"type": "newer_20300101", "name": "newer"},
]
BLOCKS = [
    {"type": "text", "text": 'caf\xe9 \u3300 "messages":[{"a":1},{'},
    {"type": "text", "text": "kept", "cache_control": {**MARKER, "ttl": "1h"}},
    {"type": "tool_use", "id": "t", "name": "Big", "input": {"tools": [*TOOLS[:3], FETCHED]}},
    {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "out"}]},
    {"type": "image", "source": {"type": "base64", "data": "A" * 40}},
    {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
    {"type": "tool_reference", "tool_name": "Big"},
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[0]}},
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH}},
    {"type": "text", "text": "", "model": "other-makers-model"},
    {"type": "newer"},
    FETCHED,
]
ARGUMENTS = [
    {"settings": GatewaySettings(allow=["web_search", "url_source"])},
    {"settings": PLAIN},
    {"settings": GatewaySettings(models=["claude-*"])},
    {"settings": PLAIN, "documents": False},
    {"settings": PLAIN, "generates": False},
    {"settings": PLAIN, "ids": CloudIds(NAME, CLAUDE, {"other-makers-model"}, ["*"])},
    {"settings": PLAIN, "ids": CloudIds(NAME, CLAUDE, set(), ["*"])},
]


def outcome(data, settings=PLAIN, **arguments):
    try:
        return screen(data, settings, **arguments)
    except Denied as denied:
        return denied.verdict


def said(*blocks):
    return {"role": "user", "content": list(blocks)}


def conversation(turns, topic="Turn"):
    """As Claude Code sends it: only the newest message has a cache marker."""
    blocks = [{"type": "text", "text": f"{topic} {turn} " * 100} for turn in range(turns)]
    blocks[-1]["cache_control"] = MARKER
    return request(messages=[said(block) for block in blocks], tools=TOOLS[:3])


def changed(body, draw):
    """What an agent does between two requests."""
    body, anything = copy.deepcopy(body), st.sampled_from
    match draw(anything(["say", "say", "say", "mark", "cut", "edit", "tools", "order", "swap"])):
        case "say":
            body["messages"] += [said(b) for b in draw(st.lists(anything(BLOCKS), max_size=3))]
        case "mark" if body["messages"]:
            block = draw(anything(body["messages"]))["content"][0]
            block.pop("cache_control", None) or block.update(cache_control=MARKER)
        case "cut":
            del body["messages"][draw(st.integers(1, 6)) :]
        case "edit" if body["messages"]:
            draw(anything(body["messages"]))["content"] = [draw(anything(BLOCKS))]
        case "tools":
            body["tools"] = [*body["tools"][: draw(st.integers(0, 4))], draw(anything(TOOLS))]
        case "order":
            body = dict(draw(st.permutations([*body.items()])))
        case "swap":
            body["tools"] = [*body["messages"], *body["tools"]]
    return copy.deepcopy(body)


def forged(body, draw):
    """Its bytes, as they are or as a sender would arrange them to get something past a memory."""
    data, lists = encoded(body), encoded({k: body[k] for k in ("messages", "tools")})
    match draw(st.sampled_from([*["honest"] * 4, "decoy", "twice", "splice", "blanks"])):
        case "decoy":
            real = body | {"messages": [said(FETCHED)]}
            return b'{"output_format":{"schema":%s},%s' % (lists, encoded(real)[1:])
        case "twice":
            return lists[:-1] + b"," + data[1:]
        case "splice":
            at = draw(st.sampled_from([n for n, byte in enumerate(data) if byte in b'[]{},"']))
            new = st.sampled_from(
                [b"", b",", b"]", b"}", b'"', b"\\", b" ", b"\xff", b"],[", b"{},"]
            )
            return data[:at] + draw(new) + data[at + draw(st.integers(0, 40)) :]
        case "blanks":
            return json.dumps(body).encode()
    return data


@settings(max_examples=300)
@given(st.data())
def test_a_memory_never_changes_what_screening_gives(data):
    draw, memory, counts, body = data.draw, Memory(), {}, conversation(3)
    arguments = draw(st.sampled_from(ARGUMENTS))
    for _ in range(draw(st.integers(2, 8))):
        sent = forged(body, draw)
        afresh = outcome(sent, counts=counts, **arguments)
        assert outcome(sent, counts=counts, memory=memory, **arguments) == afresh
        if getattr(afresh, "prompt", None) and draw(st.booleans()):
            counts[afresh.prompt.digest] = 10
        body = changed(body, draw)
        arguments = draw(st.just(arguments) | st.sampled_from(ARGUMENTS))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("first", ARGUMENTS)
def test_what_passed_under_some_rules_is_judged_anew_under_others(first, block):
    memory, data = Memory(), encoded(request(messages=[said(block), said(), said()]))
    for arguments in ARGUMENTS:
        outcome(data, memory=memory, **first)
        assert outcome(data, memory=memory, **arguments) == outcome(data, **arguments)


def test_no_edit_of_one_byte_hides_under_an_old_tally():
    body = request(messages=[said({"type": "text", "text": "a"})] * 3, tools=[TOOLS[2]] * 3)
    memory, data = Memory(), encoded(body)
    for at in range(len(data)):
        for new in (b"", b"X", b",", b"]", b'"', b"{"):
            screen(data, PLAIN, memory=memory)
            edited = data[:at] + new + data[at + 1 :]
            assert outcome(edited, memory=memory) == outcome(edited)


@pytest.mark.parametrize(
    "forge",
    [
        lambda old, rest: b'{"messages":[%s,],%s' % (old, rest),
        lambda old, rest: b'{"metadata":{"messages":[%s,{}]},"messages":[],%s' % (old, rest),
        lambda old, rest: b'{"metadata":"\\"messages":[%s,{}]","messages":[],%s' % (old, rest),
        lambda old, rest: b'{"tools":[%s,{}],%s' % (old, rest),
    ],
)
def test_old_bytes_in_a_new_place_are_read_again(forge):
    old = {"type": "web_fetch", **said(BLOCKS[2], BLOCKS[4])}
    memory, rest = Memory(), b'"model":"claude-opus-5-6","max_tokens":9}'
    screen(b'{"messages":[%s,{}],%s' % (encoded(old), rest), PLAIN, memory=memory)
    data = forge(encoded(old), rest)
    assert outcome(data, memory=memory) == outcome(data)


def test_values_that_are_cut_out_still_count_towards_the_limit():
    memory, early, late = Memory(), encoded(conversation(40)), encoded(conversation(42))
    most = strict_json.most_values(early)
    with (
        patch.object(strict_json, "MAX_VALUES", most),
        patch.object(remembering, "MAX_VALUES", most),
    ):
        screen(early, PLAIN, memory=memory)
        assert "values" in outcome(late, memory=memory).reason


def test_the_work_follows_what_is_new_in_each_of_several_conversations():
    memory, read = Memory(), []
    with patch.object(
        walk, "parse_object", lambda data: read.append(len(data)) or json.loads(data)
    ):
        for turns in range(2, 120, 2):
            for topic in range(12):
                data = encoded(conversation(turns, f"Topic {topic}"))
                screen(data, PLAIN, memory=memory)
    assert len(data) > 100_000
    assert max(read) < 5_000


def test_a_memory_holds_only_so_much():
    memory = Memory()
    for number in range(100):
        tools = [{"name": f"{number} {each} " + "x" * 200 * number} for each in range(20)]
        screen(encoded(request(tools=tools)), PLAIN, memory=memory)
    assert 0 < sum(each.tally.found.input.weight() for each in memory._kept) < remembering.ROOM


@pytest.mark.parametrize("message", [{}, said({"type": "text", "text": "\U00020000" * 5000})])
def test_tallying_gives_up_on_more_than_a_context_window_holds(message):
    memory, most = Memory(), 20_000 if not message else 199
    for count in (most - 2, most + 9, most + 12):
        data = encoded(request(messages=[message] * count + [said(BLOCKS[5])]))
        screened = screen(data, PLAIN, memory=memory)
        assert screened == screen(data, PLAIN)
        assert screened.documents
        assert (screened.prompt is None) == (count > most)
