"""JSON that is read or written in steps comes out as it does in one go."""

import hashlib
import json
import time
from unittest.mock import patch

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import tasks
from orchestrator.guard import long_json, strict_json
from tests.proof.test_strict_json_properties import nest, objects, slots, values, wrappers

# In a string, pieces end after 1,024 escapes or 128 KiB of text.
EDGES = [b"\\n" * 1023, b"\\n" * 1024, b"x" * 127, b"x" * (2**17 - 1), b"x" * (2**17 - 2)]
AT_AN_EDGE = [
    *("é€😀".encode()[:size] for size in range(1, 10)),
    *(rb"\ud83d\ude00\ud83d\n"[:size] for size in range(1, 21)),
    *(rb"\"", rb"\\", rb"\ud83d\ud83d\ude00", rb"\ude00", b"\x80", b"\n", rb"\x", rb'\u","a'),
]


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def in_steps(data):
    with patch.object(long_json, "PIECE", 0):
        return finish(long_json.parse_object(bytearray(data)))


def agree(data):
    try:
        whole = strict_json.parse_object(data)
    except ValueError:
        with pytest.raises(ValueError):
            in_steps(data)
        return False
    assert repr(in_steps(data)) == repr(whole)
    return True


@given(objects, st.booleans(), st.sampled_from([None, 1]))
def test_ordinary_json(value, ascii_only, indent):
    assert agree(json.dumps(value, ensure_ascii=ascii_only, indent=indent).encode())


@given(
    values, st.integers(0), st.binary(max_size=2) | st.sampled_from(AT_AN_EDGE), st.integers(0, 3)
)
def test_damaged_json(value, place, damage, dropped):
    data = json.dumps({"a": value, "b": [1.5, None]}).encode()
    place %= len(data)
    agree(data[:place] + damage + data[place + dropped :])


NEAR_MISSES = '[1,] [,1] [1""] {"a":1,} {"a"} {1:1} {"a":1,"\\u0061":1} [} {] 01 1. - NaN 1e999 1}{'


@pytest.mark.parametrize(
    "text",
    [*NEAR_MISSES.split(), "", "0." + "1" * 70_000, "0." + "1" * 5000, "tru", "[1 1]"],
    ids=len,
)
def test_near_misses(text):
    assert not agree(b'{"top":%s}' % text.encode())


@pytest.mark.parametrize("edge", EDGES, ids=len)
def test_whatever_stands_where_a_piece_ends(edge):
    outcomes = {agree(b'{"a":"%s%s"}' % (edge, rest)) for rest in AT_AN_EDGE}
    assert outcomes == {True, False}


@given(st.lists(wrappers, min_size=1, max_size=4), st.sampled_from([0, 1, 2000]))
def test_depth(pattern, excess):
    layers = (pattern * 3000)[: strict_json.MAX_DEPTH - 1 + excess]
    assert agree(nest("0", layers)) == (not excess)


@given(objects, st.sampled_from([0, 1]))
def test_the_number_of_values(value, excess):
    with patch.object(strict_json, "MAX_VALUES", slots(value) - excess):
        assert agree(json.dumps(value).encode()) == (not excess)


@given(values, st.sampled_from([1, 3, 500, 2**18]))
def test_a_line_is_written_as_json_writes_it(value, piece):
    with patch.object(long_json, "PIECE", piece):
        assert b"".join(long_json.line(value)) == json.dumps(value).encode() + b"\n"


@given(values, st.sampled_from([1, 3, 500, 2**18]))
def test_a_digest_is_that_of_the_whole_with_its_keys_sorted(value, piece):
    whole = hashlib.sha256(json.dumps(value, sort_keys=True).encode() + b"\n").digest()
    with patch.object(long_json, "PIECE", piece):
        assert finish(long_json.digest(value)) == whole


@given(objects, st.sampled_from(["", "😀" + "x" * 3000]), st.booleans(), st.integers(1, 9))
def test_weight_does_not_depend_on_the_pieces(value, text, ascii_only, piece):
    data = json.dumps([value, text], ensure_ascii=ascii_only).encode()
    whole = finish(long_json.weight(data))
    with patch.object(long_json, "PIECE", piece):
        assert finish(long_json.weight(data)) == whole >= finish(long_json.size(text))


@pytest.mark.parametrize(
    "value", ["x" * 2**22, "\n" * 2**20, [0] * 2**17, [10**4000] * 500, {"k" * 2**22: 1}], ids=type
)
def test_python_never_gets_more_than_a_piece_at_once(value):
    lengths, data = [], json.dumps({"a": value}).encode()

    def measured(function, length):
        return lambda given: lengths.append(length(given)) or function(given)

    with patch.object(strict_json, "_read", measured(strict_json._read, len)):
        assert finish(long_json.parse_object(data)) == {"a": value}
    with patch.object(json, "dumps", measured(json.dumps, lambda given: len(repr(given)) // 2)):
        assert max(map(len, long_json.line(value))) < 4 * long_json.PIECE
    assert max(lengths) < 2 * long_json.PIECE


async def test_other_tasks_have_turns_during_long_work():
    turns = []

    def work():
        give_up = time.monotonic() + 10
        while len(turns) < 3 and time.monotonic() < give_up:
            yield
        return len(turns)

    async def neighbour():
        while True:
            turns.append(await anyio.lowlevel.checkpoint())

    async with tasks.background(neighbour):
        assert await tasks.paced(work()) >= 3
