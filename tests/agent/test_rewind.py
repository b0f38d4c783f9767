"""Where a conversation is cut. test_checkpoints.py shows that the binary accepts the result."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.agent.history import calls
from orchestrator.agent.history.rewind import as_told, close_turn, rewind


def said(reply, call=None):
    block = {"type": "tool_use", "id": call} if call else {"type": "text", "text": reply}
    return {"type": "assistant", "uuid": reply, "message": {"id": reply, "content": [block]}}


def result(call, at="1"):
    block = {"type": "tool_result", "tool_use_id": call, "content": "done"}
    return {"type": "user", "uuid": call, "timestamp": at, "message": {"content": [block]}}


PROMPT = {"type": "user", "uuid": "p", "message": {"content": "Go"}}
FIRST = [PROMPT, said("1", "a"), result("a")]


def after(entries, *saved):
    rewound = rewind({"main": entries}, saved)
    return rewound.conversation["main"], [use["id"] for use in rewound.undone]


def test_a_reply_whose_call_is_unsaved_goes_whole_and_so_does_all_after_it():
    title = {"type": "custom-title"}
    later = [said("2"), said("2", "b"), result("b"), said("3", "c"), title]
    assert after([*FIRST, *later], "a") == ([*FIRST, title], ["b", "c"])
    assert after([*FIRST, *later[:3]], "a", "b") == ([*FIRST, *later[:3]], [])


def test_a_call_with_no_result_goes_unless_the_conversation_has_moved_on():
    begun = {"type": "call-started", "toolUseId": "b"}
    assert after([*FIRST, begun, said("2", "b")], "a") == (FIRST, ["b"])
    moved_on = [*FIRST, said("2", "b"), PROMPT, said("3")]
    assert after(moved_on, "a") == (moved_on, [])


def test_nothing_is_kept_from_after_a_subagents_unsaved_call():
    report = {**PROMPT, "timestamp": "3"}
    conversation = {"main": [*FIRST, report], "helper": [said("h", "x"), result("x", at="2")]}
    assert rewind(conversation, {"a"}).conversation == {"main": FIRST, "helper": []}
    assert rewind(conversation, {"a", "x"}).conversation == conversation


def test_a_result_that_was_once_taken_back_does_not_return_from_a_programs_store():
    stored = {"main": [PROMPT, said("1", "a"), said("1", "b"), result("a"), result("b")]}
    ours = rewind(stored, {"a"}).conversation
    assert ours != stored
    assert as_told(stored, ours) == ours


KEYS = ["type", "uuid", "id", "message", "content", "timestamp", "tool_use_id", "attachment"]
WORDS = st.sampled_from(["assistant", "user", "tool_use", "tool_result", "call-started", "a"])
JSON = st.recursive(
    WORDS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=12,
)
CALL = st.sampled_from("abc")
ENTRY = st.one_of(
    st.builds(said, st.sampled_from("123"), CALL),
    st.builds(result, CALL, st.sampled_from("123")),
    st.dictionaries(st.sampled_from(KEYS), JSON, max_size=4),
)


@given(st.lists(ENTRY, max_size=8), st.sets(CALL))
def test_whatever_a_container_wrote_no_unsaved_call_is_left_as_done(entries, saved):
    rewound = rewind({"main": entries}, saved).conversation["main"]
    done = [entry for entry in close_turn(rewound) if "done" in str(entry)]
    assert set(calls.results(done)) <= saved
