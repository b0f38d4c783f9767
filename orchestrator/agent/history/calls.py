"""Follows which tool calls have begun and ended, so that a save can say which of them it holds.

It is all the container's word, and a lie can spoil only that container's own checkpoints. No I/O.
"""

from collections.abc import Iterable, Iterator

from orchestrator.agent.history import transcripts
from orchestrator.errors import LimitError
from orchestrator.guard.gate.hooks import POLICY_HOOK
from orchestrator.guard.gate.protocol import Json, name, table

_MAX_CALLS = 100_000


def key(call_id: object) -> str:
    """Real ids are shorter than this, and every checkpoint lists them."""
    return name(call_id)[-48:]


def beginning(message: Json) -> str | None:
    """The call that will begin once this message is answered. Each passes the policy's hook."""
    request = table(message.get("request"))
    ours = message.get("type") == "control_request" and request.get("callback_id") == POLICY_HOOK.id
    return key(request.get("tool_use_id")) if ours else None


def results(entries: list[Json]) -> Iterator[str]:
    """The calls whose results are among these messages."""
    blocks = transcripts.blocks(entries)
    return (key(each.get("tool_use_id")) for each in blocks if each.get("type") == "tool_result")


class Calls:
    def __init__(self) -> None:
        self.begun = 0
        self.under_way: set[str] = set()
        self.ended: dict[str, None] = {}
        """In order."""
        self._untranscribed: set[str] = set()

    def begin(self, call: str) -> None:
        self.begun += 1
        self.under_way.add(call)
        self._require_bounded()

    def end(self, calls: Iterable[str], *, transcribed: bool) -> bool:
        """Whether any of them is news. The transcript has each result a little after the stream."""
        before = len(self.ended)
        for call in calls:
            if transcribed:
                self._untranscribed.discard(call)
            elif call not in self.ended:
                self._untranscribed.add(call)
            self.under_way.discard(call)
            self.ended[call] = None
            self._require_bounded()
        return len(self.ended) > before

    def transcribed(self, calls: Iterable[str]) -> bool:
        return not self._untranscribed or self._untranscribed.isdisjoint(calls)

    def _require_bounded(self) -> None:
        if len(self.ended) + len(self.under_way) > _MAX_CALLS:
            raise LimitError(f"A run may make {_MAX_CALLS:,} tool calls. Start another.")
