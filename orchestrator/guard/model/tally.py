"""What a request's messages, or its tools, come to from the first up to any one of them."""

import hashlib
import marshal
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from orchestrator.guard.model.known import Json
from orchestrator.guard.model.tokens import InputBound, in_text, not_ascii
from orchestrator.guard.strict_json import encoded, most_values

STOPS = 4  # from one request to the next, only the last few items lose or gain a cache marker
MARKS = 16  # a turn adds two or three messages to the prompt that was counted last

# Items, and bytes that are not ASCII, are slow to tally. No context window holds this much of them.
_MOST_EFFORT, _ITEM_EFFORT = 4_000_000, 200
_LONGEST_MARKER = 100


@dataclass
class Findings:
    """What a walk has found in one part of a body."""

    input: InputBound = field(default_factory=InputBound)
    features: set[str] = field(default_factory=set)
    long_cache: bool = False
    documents: bool = False
    searches: int = 0

    @classmethod
    def of(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.input.include(part.input)
            whole.features |= part.features
            whole.long_cache |= part.long_cache
            whole.documents |= part.documents
            whole.searches += part.searches
        return whole


class Mark(NamedTuple):
    """The items up to one of them, as the model reads them."""

    digest: bytes  # the same however they are spelt, and wherever their cache markers are
    tokens: int  # at most


@dataclass
class Tally:
    """Its bytes are the items in our own spelling, with commas between them.

    So it speaks of bytes that mean just those items, whatever bytes the sender had used for them.
    """

    name: str
    spelling: "hashlib._Hash"  # of that name, the rules, and those bytes
    size: int = 0
    values: int = 0  # the most JSON values in them
    text: int = 0  # the most tokens in them
    effort: int = 0
    found: Findings = field(default_factory=Findings)
    marks: tuple[Mark, ...] = (Mark(b"", 0),)  # after each of the last items
    stops: list["Tally"] = field(default_factory=list)  # copies, for a later request to go on from

    @classmethod
    def empty(cls, name: str, rules: str) -> Self:
        return cls(name, hashlib.sha256(spelt([name, rules])))

    @property
    def whole(self) -> bool:
        """If not, it has given up, and only `found` takes in the later items."""
        return self.effort < _MOST_EFFORT

    def add(self, item: Json, *, to_come: int) -> None:
        """The walk has passed the item, and has added to `found`."""
        if not self.whole:
            return
        data = b"," * bool(self.size) + encoded(item)
        self.effort += _ITEM_EFFORT + len(not_ascii(data))
        self.spelling.update(data)
        self.size += len(data)
        self.values += most_values(data)
        self.text += in_text(data)
        if self.name == "messages":
            meaning = item | {"content": unmarked(item.get("content"))}
        else:
            (meaning,) = unmarked([item])
        digest = hashlib.sha256(self.marks[-1].digest + spelt(meaning)).digest()
        self.marks = (*self.marks[-MARKS:], Mark(digest, self.text + self.found.input.media))
        if to_come < STOPS and (to_come or self.name == "tools"):  # the last message will change
            self.stops.append(self.copy())

    def copy(self) -> "Tally":
        counts, found = (self.size, self.values, self.text, self.effort), Findings.of([self.found])
        return Tally(self.name, self.spelling.copy(), *counts, found, self.marks)


def spelt(value: Any) -> bytes:
    """One spelling for each value, far faster than JSON. Later versions depend on identity."""
    return marshal.dumps(value, 2)


def unmarked(content: Any) -> list[Json]:
    """Blocks or tools less their cache markers, which move. Text gains a block to carry one."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    blocks = []
    for block in content or ():
        if "cache_control" in block and len(repr(block["cache_control"])) <= _LONGEST_MARKER:
            block = {key: value for key, value in block.items() if key != "cache_control"}
        if block.get("type") == "tool_result":
            block = block | {"content": unmarked(block.get("content"))}
        blocks.append(block)
    return blocks
