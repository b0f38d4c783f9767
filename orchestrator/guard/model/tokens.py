"""Bounds a request's input tokens from above, without the provider's tokenizer.

A token stands for at least one byte of text, and the provider takes no more than a context window.
"""

import json
import re
import unicodedata
from collections import Counter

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
    """The most tokens in this JSON text, even for a tokenizer that normalises Unicode first."""
    rare = data.translate(None, _ASCII)
    if len(rare) > CONTEXT_WINDOW:  # already more than any request can be charged for
        return len(data)
    normalised = sum(
        count * len(unicodedata.normalize("NFKD", character).encode())
        for character, count in Counter(rare.decode()).items()
    )
    escapes = sum(1 for _ in _ESCAPE.finditer(data))
    return len(data) + max(0, normalised - len(rare)) + escapes * _LONGEST_NORMAL_FORM


class InputBound:
    """Is shown each tool and block of a body, to allow for those that are not read as its bytes."""

    def __init__(self) -> None:
        self._tools: list[Json] = []
        self._references: Counter[str] = Counter()
        self._media = 0
        self._media_before: list[int] = []

    def end_of_prefix(self) -> None:
        """Call it before the first message, and after each."""
        self._media_before.append(self._media)

    def add_tool(self, tool: Json) -> None:
        self._tools.append(tool)

    def add_block(self, block: Json) -> None:
        match block:
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                self._media += IMAGE - len(data)
            case {"type": "image"}:
                self._media += IMAGE
            case {"type": "document" | "search_result"}:  # pages and citations: bytes are no bound
                self._media += CONTEXT_WINDOW
            case {"type": "server_tool_use"}:  # if it has no result yet, the provider adds one
                self._media += SEARCH
            case {"type": "tool_reference"}:  # each has the provider spell the tool out again
                names = (block.get("tool_name"), block.get("name"))
                self._references.update(name for name in names if isinstance(name, str))

    def tokens(self, data: bytes) -> int:
        return min(CONTEXT_WINDOW, in_text(data) + self._media + self._added())

    def tokens_after(self, messages: int, rest: bytes) -> int:
        """The most that `rest`, all that follows this many messages, adds to their count."""
        media = self._media_before[-1] - self._media_before[messages]
        return in_text(rest) + media + self._added()

    def _added(self) -> int:
        """What the provider writes itself. Old references count too: a tool can be defined anew."""
        return PREAMBLE + sum(
            _in_definition(tool) * self._references[name]
            for tool in self._tools
            if isinstance(name := tool.get("name"), str) and name in self._references
        )


def _in_definition(tool: Json) -> int:
    shown = {key: value for key, value in tool.items() if isinstance(value, str) or key in _SHOWN}
    return in_text(json.dumps(shown).encode())
