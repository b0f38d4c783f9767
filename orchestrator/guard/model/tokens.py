"""Bounds a request's input tokens from above, without the provider's tokenizer.

A token stands for at least one byte of text, and the provider takes no more than a context window.
"""

import json
import re
import unicodedata
from collections import Counter
from typing import Self

from orchestrator.guard.model.known import Json

CONTEXT_WINDOW = 1_000_000  # the largest of any model in the price table
IMAGE = 5_000  # the provider scales an image down to at most 4,784 tokens
PREAMBLE = 2_000  # its own prompt for tool use is at most about 800
SEARCH = 20_000  # the results of one web search: an allowance, as the provider names no limit

_SHOWN = ("input_schema", "input_examples")
_ASCII = bytes(range(128))
_ESCAPE = re.compile(rb"\\u(?!00)")
_LONGEST_NORMAL_FORM = 33  # bytes, which U+FDFA comes to


def in_text(data: bytes) -> int:
    """The most tokens in this JSON text, even for a tokenizer that normalises Unicode first.

    The figures of a text's parts add up to that of the whole.
    """
    if data.isascii() and b"\\u" not in data:
        return len(data)
    rare = not_ascii(data)
    if len(rare) > CONTEXT_WINDOW:  # already more than any request can be charged for
        return len(data)
    growth = sum(
        count * max(0, len(unicodedata.normalize("NFKD", each).encode()) - len(each.encode()))
        for each, count in Counter(rare.decode()).items()
    )
    escapes = sum(1 for _ in _ESCAPE.finditer(data))
    return len(data) + growth + escapes * _LONGEST_NORMAL_FORM


def not_ascii(data: bytes) -> bytes:
    return b"" if data.isascii() else data.translate(None, _ASCII)


class InputBound:
    """Is shown each tool and block of a body, to allow for those that are not read as its bytes."""

    def __init__(self) -> None:
        self.media = 0
        self._definitions: dict[str, int] = {}  # the tokens of each tool
        self._references: dict[str, int] = {}

    def include(self, other: Self) -> None:
        self.media += other.media
        _add(self._definitions, other._definitions)
        _add(self._references, other._references)

    def add_tool(self, tool: Json) -> None:
        if isinstance(name := tool.get("name"), str):
            _add(self._definitions, {name: _in_definition(tool)})

    def add_block(self, block: Json) -> None:
        match block:
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                self.media += IMAGE - len(data)
            case {"type": "image"}:
                self.media += IMAGE
            case {"type": "document" | "search_result"}:  # pages and citations: bytes are no bound
                self.media += CONTEXT_WINDOW
            case {"type": "server_tool_use"}:  # if it has no result yet, the provider adds one
                self.media += SEARCH
            case {"type": "tool_reference"}:  # each has the provider spell the tool out again
                names = (block.get("tool_name"), block.get("name"))
                _add(self._references, Counter(name for name in names if isinstance(name, str)))

    def added(self) -> int:
        """What the provider writes itself. Old references count too: a tool can be defined anew."""
        uses = self._references.items()
        return PREAMBLE + sum(self._definitions.get(name, 0) * times for name, times in uses)

    def weight(self) -> int:
        """About the most bytes of memory that it takes."""
        return sum(128 + 4 * len(name) for name in (*self._definitions, *self._references))


def _add(totals: dict[str, int], more: dict[str, int]) -> None:
    totals |= more | {name: totals[name] + more[name] for name in more.keys() & totals.keys()}


def _in_definition(tool: Json) -> int:
    shown = {key: value for key, value in tool.items() if isinstance(value, str) or key in _SHOWN}
    return in_text(json.dumps(shown).encode())
