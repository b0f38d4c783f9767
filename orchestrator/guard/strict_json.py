"""Parses JSON from the container so that it has one meaning and a bounded cost."""

import json
import math
import re
from typing import Any

# A parsed value takes up to some 200 bytes however short its text, so the size of the text
# alone does not bound memory. A full context window holds a few tens of thousands of values.
MAX_VALUES = 500_000
# Well inside Python's recursion limit, so that whatever walks the result cannot overflow.
MAX_DEPTH = 100
_LONGEST_NUMBER = 4300  # Python's own limit for whole ones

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
        value = _read(data.decode())
    except RecursionError:
        raise too_deep() from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    if openings > MAX_DEPTH:
        _check_depth(value)
    return value


def parse_scalar(data: bytes) -> Any:
    """A string, a number or one of JSON's three words."""
    return _read(data.decode())


def encoded(value: object) -> bytes:
    """With no blanks and no needless escapes, as JavaScript writes it."""
    return _write(value).encode(errors="backslashreplace")  # as JSON writes a lone surrogate


def most_values(data: bytes | bytearray) -> int:
    """An upper bound, as it counts the brackets and commas inside strings too."""
    return len(data.translate(None, _NO_MARKS))


def too_deep() -> ValueError:
    return ValueError(f"it is nested more than {MAX_DEPTH} deep")


def too_many() -> ValueError:
    return ValueError(f"it holds more than {MAX_VALUES:,} values")


def _count_values(data: bytes | bytearray) -> None:
    """Count again, leaving out the brackets and commas that are inside strings."""
    values = strings = 0
    for found in _STRING_OR_MARK.finditer(data):
        values += found.lastindex is not None
        strings += found.lastindex is None
        if values > MAX_VALUES or strings > 2 * MAX_VALUES + 2:
            raise too_many()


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
    raise too_deep()


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("it gives one key twice")
    return found


def _finite(text: str) -> float:
    if len(text) > _LONGEST_NUMBER:
        raise ValueError("it holds a number that is too long")
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("it holds a number that is not finite")
    return number


_read = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_constant=_finite, parse_float=_finite
).decode
