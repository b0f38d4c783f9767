"""Reads, measures and writes JSON of any length in short steps.

Python's own parser keeps every thread waiting until it is done, and a process's sandboxes share
one. So it gets a long text only in pieces, and between two of them the caller can do other work.
What is accepted, and what it means, is as in `strict_json`.
"""

import json
import re
import sys
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from orchestrator.guard import strict_json

T = TypeVar("T")
Steps = Generator[None, None, T]

PIECE = 2**18  # bytes, which take about a millisecond

# A parsed value takes up to this much however short its text.
_VALUE_BYTES = 200

_BLANKS = re.compile(rb"[ \t\r\n]{1,65536}")
_WORD = re.compile(rb"[-+.\w]{1,65536}")
# Part of a string. It never ends inside a character, an escape or a pair of escaped surrogates.
_TEXT = re.compile(
    rb"""(?: [^"\\]{1,128}+ [\x80-\xbf]{0,3}+
           | \\u[dD][89abAB].. \\u[dD][c-fC-F]..
           | \\u....
           | \\.
         ){1,1024}+""",
    re.DOTALL | re.VERBOSE,
)


def parse_object(data: bytes | bytearray) -> Steps[dict[str, Any]]:
    """Raises ValueError, saying why it is not acceptable."""
    if len(data) <= PIECE:
        return strict_json.parse_object(data)
    reader = _Reader(data)
    value = yield from reader.value(1)
    if (yield from reader.peek()):
        raise ValueError("something follows it")
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def weight(data: bytes | bytearray) -> Steps[int]:
    """About the most bytes of memory that `data` takes once parsed."""
    width = values = 1
    for start in range(0, len(data), PIECE):
        piece = data[start : start + PIECE + 1]
        # For one character outside the basic plane, Python keeps a whole string at 4 bytes each.
        width = width if piece.isascii() and b"\\u" not in piece else 4
        values += strict_json.most_values(piece[:PIECE])
        yield
    return width * len(data) + _VALUE_BYTES * min(values, strict_json.MAX_VALUES)


def size(value: object) -> Steps[int]:
    """The bytes of memory that a parsed value does take, which is often a quarter of its weight."""
    total, waiting = 0, [value]
    while waiting:
        total += sys.getsizeof(each := waiting.pop())
        if isinstance(each, dict | list):
            waiting += [*each, *each.values()] if isinstance(each, dict) else each
        yield
    return total


def line(value: object) -> Steps[list[bytes]]:
    """What `json.dumps` gives and a newline, in pieces. Its keys must be strings."""
    pieces, last = [], bytearray()
    for text in _written(value):
        if len(last) > PIECE:
            pieces.append(bytes(last))
            last.clear()
        last += text.encode()
        yield
    return [*pieces, bytes(last + b"\n")]


def _written(value: object) -> Iterator[str]:
    if _is_short(value):
        yield json.dumps(value)
    elif isinstance(value, str):
        yield '"'
        for start in range(0, len(value), PIECE):
            yield json.dumps(value[start : start + PIECE])[1:-1]
        yield '"'
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield ", " if number else "{"
            yield from _written(key)
            yield ": "
            yield from _written(item)
        yield "}"
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield ", " if number else "["
            yield from _written(item)
        yield "]"


def _is_short(value: object) -> bool:
    room, waiting = PIECE, [value]
    while waiting:
        if isinstance(each := waiting.pop(), str):
            room -= len(each)
        elif isinstance(each, dict | list) and (room := room - _VALUE_BYTES * len(each)) >= 0:
            waiting += [*each, *each.values()] if isinstance(each, dict) else each
        if room < 0:
            return False
    return True


class _Reader:
    """It reads brackets, commas and colons itself, and leaves all else to `strict_json`."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self._at, self._values = data, 0, 0

    def value(self, depth: int) -> Steps[Any]:
        if (mark := (yield from self.peek())) == b'"':
            return (yield from self._string())
        if mark not in (b"{", b"["):
            return strict_json.parse_scalar(self._take(_WORD))
        if depth > strict_json.MAX_DEPTH:
            raise strict_json.too_deep()
        table: dict[str, Any] = {}
        items, end = [], b"}" if mark == b"{" else b"]"
        self._count()
        more = (yield from self.peek()) != end
        while more:
            if mark == b"[":
                items.append((yield from self.value(depth + 1)))
            elif (key := (yield from self._string())) in table:
                raise ValueError("it gives one key twice")
            else:
                yield from self._expect(b":")
                table[key] = yield from self.value(depth + 1)
            if more := (yield from self.peek()) == b",":
                self._count()
        yield from self._expect(end)
        return table if mark == b"{" else items

    def peek(self) -> Steps[bytes]:
        """The next byte that is not blank, if there is one."""
        yield
        while self._take(_BLANKS):
            yield
        return bytes(self._data[self._at : self._at + 1])

    def _string(self) -> Steps[str]:
        yield from self._expect(b'"')
        pieces = []
        while piece := self._take(_TEXT):
            pieces.append(strict_json.parse_scalar(b'"%s"' % piece))
            yield
        yield from self._expect(b'"')
        return "".join(pieces)

    def _expect(self, mark: bytes) -> Steps[None]:
        if (yield from self.peek()) != mark:
            raise ValueError(f"byte {self._at:,} should be {mark.decode()}")
        self._at += 1

    def _count(self) -> None:
        """Step over an opening bracket or a comma."""
        self._at, self._values = self._at + 1, self._values + 1
        if self._values > strict_json.MAX_VALUES:
            raise strict_json.too_many()

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        if not (found := pattern.match(self._data, self._at)):
            return b""
        self._at = found.end()
        return found[0]
