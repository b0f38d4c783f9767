"""Reads, measures, hashes and writes JSON of any length in short steps.

Python's own parser keeps every thread waiting until it is done, and a process's sandboxes share
one. So it gets a long text only in pieces, and between two of them the caller can do other work.
What is accepted, and what it means, is as in `strict_json`.
"""

import hashlib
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
_STEP_BYTES = 512  # as many small values as that holds take a millisecond too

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


def digest(value: object) -> Steps[bytes]:
    """The SHA-256 of its `line`, with the keys sorted."""
    hashed = hashlib.sha256()
    for piece in line(value, sort_keys=True):
        hashed.update(piece)
        yield
    return hashed.digest()


def line(value: object, sort_keys: bool = False) -> Iterator[bytes]:
    """What `json.dumps` gives and a newline, a piece in each step. Its keys must be strings."""
    if is_short(value):
        yield json.dumps(value, sort_keys=sort_keys).encode() + b"\n"
        return
    unfinished, texts, room = [_parts(value, sort_keys)], [], PIECE
    while unfinished:
        if (part := next(unfinished[-1], None)) is None:
            unfinished.pop()
        elif not isinstance(part, str):
            unfinished.append(part)
        else:
            texts.append(part)
            if (room := room - len(part) - _VALUE_BYTES) < 0:
                yield "".join(texts).encode()
                texts, room = [], PIECE
    yield "".join(texts).encode() + b"\n"


def _parts(value: object, sort_keys: bool) -> Iterator[Any]:
    """Its text, with the parts of each value in it in that value's place."""
    if isinstance(value, str) and len(value) > PIECE:
        yield '"'
        for start in range(0, len(value), PIECE):
            yield json.dumps(value[start : start + PIECE])[1:-1]
        yield '"'
    elif isinstance(value, dict) and value:
        for number, key in enumerate(sorted(value) if sort_keys else value):
            yield from (", " if number else "{", _parts(key, sort_keys), ": ")
            yield _parts(value[key], sort_keys)
        yield "}"
    elif isinstance(value, list) and value:
        for number, item in enumerate(value):
            yield from (", " if number else "[", _parts(item, sort_keys))
        yield "]"
    else:
        yield json.dumps(value)


def is_short(value: object) -> bool:
    room, waiting = PIECE, [value]
    while waiting and room >= 0:
        if not isinstance(each := waiting.pop(), dict | list):
            room -= sys.getsizeof(each) * (8 if isinstance(each, int) else 1)  # digits are slow
        elif (room := room - _VALUE_BYTES * len(each)) >= 0:
            waiting += [*each, *each.values()] if isinstance(each, dict) else each
    return room >= 0


class _Reader:
    """It reads brackets, commas and colons itself, and leaves all else to `strict_json`."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self._at, self._values, self._step_ends = data, 0, 0, 0
        self._keys: dict[str, str] = {}  # each is kept once, as Python's parser does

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
                table[self._keys.setdefault(key, key)] = yield from self.value(depth + 1)
            if more := (yield from self.peek()) == b",":
                self._count()
        yield from self._expect(end)
        return table if mark == b"{" else items

    def peek(self) -> Steps[bytes]:
        """The next byte that is not blank, if there is one."""
        while self._take(_BLANKS) or self._at > self._step_ends:
            yield from self._step()
        return bytes(self._data[self._at : self._at + 1])

    def _string(self) -> Steps[str]:
        yield from self._expect(b'"')
        pieces = []
        while piece := self._take(_TEXT):
            pieces.append(strict_json.parse_scalar(b'"%s"' % piece))
            yield from self._step()
        yield from self._expect(b'"')
        return "".join(pieces)

    def _expect(self, mark: bytes) -> Steps[None]:
        if (yield from self.peek()) != mark:
            raise ValueError(f"byte {self._at:,} should be {mark.decode()}")
        self._at += 1

    def _step(self) -> Steps[None]:
        if self._at > self._step_ends:
            self._step_ends = self._at + _STEP_BYTES
            yield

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
