"""Turns any value into JSON that is fit to keep: no secret, and bounded in size and in work."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.guard.policy.redaction import Redactor

ROOM = 32_768  # characters for one field of an event
_ITEM_COST = 16  # so that a flood of empty values runs out of room too
_MAX_DEPTH = 16


class Excerpt:
    """Each text may take half of the room that is left, so a long one cannot hide the next."""

    def __init__(self, value: object, redactor: "Redactor", room: int = ROOM) -> None:
        self._redactor = redactor
        self._room = room
        self.cut = False
        self.value = self._take(value, _MAX_DEPTH)

    def _take(self, value: object, depth: int) -> Any:
        self._room -= _ITEM_COST
        match value:
            case None | bool():
                return value
            case int() if value.bit_length() <= 64:
                return self._redactor.redact(value)
            case float() if math.isfinite(value):
                return value
            case Mapping():
                pairs = self._while_room(value.items(), depth)
                return {self._text(str(key)): self._take(item, depth - 1) for key, item in pairs}
            case list() | tuple():
                return [self._take(item, depth - 1) for item in self._while_room(value, depth)]
            case _:
                return self._text(str(value))

    def _while_room(self, items: Iterable[Any], depth: int) -> Iterator[Any]:
        for item in items:
            if self._room <= 0 or depth == 0:
                self.cut = True
                return
            yield item

    def _text(self, text: str) -> str:
        length = min(len(text), max(self._room // 2, 64))
        kept = self._redactor.excerpt(text, length)
        self._room -= max(length, len(kept))
        if length < len(text):
            self.cut = True
            kept += f"… [{len(text) - length:,} more characters]"
        return kept
