"""Parses JSON from the container so that it has one meaning and a bounded cost."""

import json
import math
import re
import sys
from typing import Any

# A parsed value takes up to some 200 bytes however short its text, so the size of the text
# alone does not bound memory. A full context window holds a few tens of thousands of values.
MAX_VALUES = 500_000
_VALUE_BYTES = 200
# Well inside Python's recursion limit, so that whatever walks the result cannot overflow.
MAX_DEPTH = 100

# A string cut off by the end of the text matches too: else each later quote would scan again.
_STRING_OR_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([\[{,])', re.DOTALL)
_NO_MARKS = bytes(set(range(256)) - set(b"[{,"))

_write = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def parse_object(data: bytes | bytearray) -> dict[str, Any]:
    """Return the JSON object in `data`, or raise ValueError saying why it is not acceptable."""
    openings = data.count(b"[") + data.count(b"{")
    if openings + data.count(b",") > MAX_VALUES:
        _count_values(data)
    try:
        value = json.loads(
            data.decode(),
            object_pairs_hook=_unique_keys,
            parse_constant=_finite,
            parse_float=_finite,
        )
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    if openings > MAX_DEPTH:
        _check_depth(value)
    return value


def encoded(value: object) -> bytes:
    """With no blanks and no needless escapes, as JavaScript writes it."""
    return _write(value).encode(errors="backslashreplace")  # as JSON writes a lone surrogate


def most_values(data: bytes | bytearray) -> int:
    """An upper bound, as it counts the brackets and commas inside strings too."""
    return len(data.translate(None, _NO_MARKS))


def weight(data: bytes | bytearray) -> int:
    """About the most bytes of memory that `data` takes once parsed."""
    # One character outside the basic plane makes Python keep its whole string at four bytes each.
    width = 1 if data.isascii() and b"\\u" not in data else 4
    values = 1 + data.count(b"[") + data.count(b"{") + data.count(b",")
    return width * len(data) + _VALUE_BYTES * min(values, MAX_VALUES)


def size(value: object) -> int:
    """The bytes of memory that a parsed value does take, which is often a quarter of its weight."""
    total, level = 0, [value]
    while level:
        total += sum(map(sys.getsizeof, level))
        tables = [each for each in level if isinstance(each, dict)]
        level = [child for each in level if isinstance(each, (dict, list)) for child in each]
        level += [child for each in tables for child in each.values()]
    return total


def _count_values(data: bytes | bytearray) -> None:
    """Count again, leaving out the brackets and commas that are inside strings."""
    values = strings = 0
    for found in _STRING_OR_MARK.finditer(data):
        values += found.lastindex is not None
        strings += found.lastindex is None
        if values > MAX_VALUES or strings > 2 * MAX_VALUES + 2:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")


def _check_depth(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("it gives one key twice")
    return found


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("it holds a number that is not finite")
    return number
