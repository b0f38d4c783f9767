"""Takes a conversation back to a checkpoint, so that it tells of no work that the files lack.

No I/O. The entries are the binary's own, so nothing here counts on a field's presence or type.
"""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from orchestrator.agent.history import calls
from orchestrator.agent.history.transcripts import Conversation, blocks
from orchestrator.guard.gate.protocol import Json, table

# What the user has said about a conversation, rather than a step of it.
_TIMELESS = ("custom-title", "tag", "agent_metadata")
_LOST = "The sandbox was lost before this call's work was saved. Do it again if it is still needed."


@dataclass
class Rewound:
    conversation: Conversation = field(default_factory=dict)
    undone: list[Json] = field(default_factory=list)
    """The `tool_use` block of each call that was taken back."""
    kept: int = 0
    """How many calls remain."""


def rewind(conversation: Conversation, saved: Collection[str]) -> Rewound:
    """`saved` holds the calls whose work is in the files."""
    # A subagent's report may reach its parent while the subagent's last call is still unsaved.
    too_late = min(
        (
            str(entry.get("timestamp", "~"))
            for entries in conversation.values()
            for entry in entries
            if any(call not in saved for call in calls.results([entry]))
        ),
        default="~",
    )
    rewound = Rewound()
    for file, entries in conversation.items():
        end = _cut(entries, saved, too_late)
        replaced = {call for call in calls.results(entries[:end]) if call not in saved}
        kept = [_without_results(entry, replaced) for entry in entries[:end]]
        remaining = set(_uses(kept)) - replaced
        # From such a note the binary would put the call back, as one whose outcome is unknown.
        kept = [
            entry
            for entry in kept
            if entry.get("type") != "call-started" or calls.key(entry.get("toolUseId")) in remaining
        ]
        rewound.conversation[file] = kept + [e for e in entries[end:] if e.get("type") in _TIMELESS]
        rewound.undone += [use for call, use in _uses(entries).items() if call not in remaining]
        rewound.kept += len(remaining)
    return rewound


def as_told(stored: Conversation, ours: Conversation) -> Conversation:
    """A program's store still has the results that an earlier rewind made into failures."""
    entries = [entry for each in ours.values() for entry in each]
    lost = set(calls.results([entry for entry in entries if entry.get("toolUseResult") == _LOST]))
    return {file: [_without_results(e, lost) for e in each] for file, each in stored.items()}


def close_turn(entries: list[Json]) -> list[Json]:
    """End a turn that was cut short as the binary ends one that failed. The model never sees it.

    Without this the binary makes up a reply, and the model is shown words that it did not say.
    """
    steps = [entry for entry in entries if "uuid" in entry]
    spoken = [entry for entry in steps if "message" in entry]
    if not spoken or spoken[-1].get("type") != "user":
        return entries
    text = {"type": "text", "text": "The sandbox was lost. The work goes on from this checkpoint."}
    usage = {"input_tokens": 0, "output_tokens": 0}
    said = {"role": "assistant", "model": "<synthetic>", "content": [text], "usage": usage}
    closing = {
        **{key: steps[-1].get(key) for key in ("sessionId", "timestamp", "isSidechain")},
        "type": "assistant",
        "uuid": str(uuid.uuid4()),
        "parentUuid": steps[-1]["uuid"],
        "isApiErrorMessage": True,
        "message": {"id": str(uuid.uuid4()), "type": "message", **said},
    }
    return [*entries, closing]


def _cut(entries: list[Json], saved: Collection[str], too_late: str) -> int:
    """How many entries to keep. A reply stays whole if any of its calls is saved."""
    end = next((i for i, e in enumerate(entries) if _is_step(e, after=too_late)), len(entries))
    answered = set(calls.results(entries[:end]))
    deferred = set(_deferred(entries))  # these are meant to wait for a resume
    replies: dict[str, list[int]] = {}  # the binary writes each block of a reply as an entry
    for index, entry in enumerate(entries[:end]):
        if entry.get("type") == "assistant":
            replies.setdefault(str(table(entry.get("message")).get("id")), []).append(index)
    for number, indexes in enumerate(replies.values(), 1):
        made = set(_uses([entries[index] for index in indexes]))
        unsaved = {call for call in made & answered if call not in saved}
        # A call with no result further up is one that the conversation has since moved on from.
        if unsaved or (number == len(replies) and made - answered - deferred):
            if made & answered == unsaved:
                return indexes[0]
            own = [i for i in range(end) if made.intersection(calls.results([entries[i]]))]
            return max(*indexes, *own) + 1
    return end


def _is_step(entry: Json, *, after: str) -> bool:
    return "uuid" in entry and str(entry.get("timestamp", "")) > after


def _uses(entries: list[Json]) -> dict[str, Json]:
    return {
        calls.key(each.get("id")): each
        for each in blocks(entries)
        if each.get("type") == "tool_use"
    }


def _deferred(entries: list[Json]) -> Iterator[str]:
    for note in (table(entry.get("attachment")) for entry in entries):
        if note.get("type") == "hook_deferred_tool":
            yield calls.key(note.get("toolUseID"))


def _without_results(entry: Json, lost: set[str]) -> Json:
    if lost.isdisjoint(calls.results([entry])):
        return entry
    content = [
        {**each, "content": _LOST, "is_error": True}
        if calls.key(each.get("tool_use_id")) in lost
        else each
        for each in blocks([entry])
    ]
    return {**entry, "message": {**entry["message"], "content": content}, "toolUseResult": _LOST}
