"""Strict JSON agrees with `json` on what it accepts, and its limits fall exactly where stated."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.guard import strict_json
from orchestrator.guard.strict_json import MAX_DEPTH, parse_object

# Rich in the characters that could fool a count of brackets and commas.
texts = st.text('[]{},"\\: aé\u2028', max_size=8) | st.text(max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | texts
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)
objects = st.dictionaries(texts, values, max_size=4)
wrappers = st.sampled_from([("[", "]"), ('{"k":', "}"), ('["]}",', "]")])


def nest(text, layers):
    for opening, closing in layers:
        text = opening + text + closing
    return f'{{"top":{text}}}'.encode()


def slots(value):
    """One for each member of a container, and one for an empty container."""
    if not isinstance(value, dict | list):
        return 0
    members = value.values() if isinstance(value, dict) else value
    return max(len(members), 1) + sum(map(slots, members))


@given(objects, st.booleans(), st.sampled_from([None, 1]))
def test_ordinary_json_is_read_as_written(value, ascii_only, indent):
    text = json.dumps(value, ensure_ascii=ascii_only, indent=indent)
    assert parse_object(text.encode()) == value


@given(objects, st.integers(0), st.binary(max_size=3), st.integers(0, 3))
def test_damaged_json_is_refused_or_has_the_usual_meaning(value, place, damage, dropped):
    data = json.dumps(value).encode()
    place %= len(data)
    data = data[:place] + damage + data[place + dropped :]
    try:
        parsed = parse_object(data)
    except ValueError:
        return
    assert parsed == json.loads(data)


@given(values.filter(lambda value: not isinstance(value, dict)))
def test_only_an_object_is_accepted(value):
    with pytest.raises(ValueError, match="not a JSON object"):
        parse_object(json.dumps(value).encode())


@given(texts, st.lists(wrappers, max_size=5))
def test_a_repeated_key_is_refused_however_spelt_and_however_deep(key, layers):
    units = key.encode("utf-16-be").hex(" ", 2).split()
    escaped = "".join(f"\\u{unit}" for unit in units)
    with pytest.raises(ValueError, match="twice"):
        parse_object(nest(f'{{{json.dumps(key, ensure_ascii=False)}:1,"{escaped}":1}}', layers))


@given(st.sampled_from(["NaN", "Infinity", "-Infinity", "1e999"]), st.lists(wrappers, max_size=5))
def test_numbers_that_other_parsers_read_differently_are_refused(number, layers):
    with pytest.raises(ValueError, match="not finite"):
        parse_object(nest(number, layers))


@given(st.lists(wrappers, min_size=1, max_size=4), st.sampled_from([0, 1, 900, 20_000]))
def test_depth_is_limited_exactly(pattern, excess):
    layers = (pattern * (MAX_DEPTH + excess))[: MAX_DEPTH - 1 + excess]
    data = nest("0", layers)
    if excess:
        with pytest.raises(ValueError, match="nested"):
            parse_object(data)
    else:
        assert parse_object(data) == json.loads(data)


@given(objects)
def test_values_are_counted_exactly_whatever_the_strings_hold(value):
    data = json.dumps(value).encode()
    with patch.object(strict_json, "MAX_VALUES", slots(value)):
        assert parse_object(data) == value
    with (
        patch.object(strict_json, "MAX_VALUES", slots(value) - 1),
        pytest.raises(ValueError, match="values"),
    ):
        parse_object(data)
