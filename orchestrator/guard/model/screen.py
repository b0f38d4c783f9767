"""Says whether a request's body may go to the provider, and describes one that may.

Each request repeats the last and adds a little. With a memory, what it repeats is not read again.
That can only let a body pass as it is. For any other outcome the whole body is read afresh.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from orchestrator.config.gateway import GatewaySettings
from orchestrator.guard.model.ids import CloudIds
from orchestrator.guard.model.memory import LISTS, Memory
from orchestrator.guard.model.prefixes import Prompt, outline
from orchestrator.guard.model.tally import Tally
from orchestrator.guard.model.tokens import CONTEXT_WINDOW, in_text
from orchestrator.guard.model.walk import BodyWalk, Rules, misshapen
from orchestrator.guard.strict_json import encoded
from orchestrator.guard.verdict import Denied

MAX_LEFT_OUT = 16  # named, for one request

_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_MAX_TOKENS = re.compile(rb'"max_tokens"\s*:\s*\d+')


@dataclass(frozen=True)
class Screened:
    """What is known of a body that passed."""

    data: bytes = field(repr=False)  # the body to send: as it came, unless something is left out
    model: str
    max_tokens: int
    stream: bool
    fast: bool
    long_cache: bool  # whether any of it may be written to the one-hour cache
    input_tokens: int  # the most that its input can come to
    features: frozenset[str]  # what it uses from `gateway.allow`
    documents: bool  # whether it has one, whose bytes are no bound on its tokens
    searches: int  # how many web searches it lets the provider make
    prompt: Prompt | None  # None if its count would say nothing about a later request
    left_out: tuple[str, ...]  # the words that would have let through what `data` lacks


def screen(
    data: bytes,
    settings: GatewaySettings,
    *,
    generates: bool = True,
    counts: Mapping[bytes, int] | None = None,
    context: bytes = b"",
    ids: CloudIds | None = None,
    documents: bool = True,
    memory: Memory | None = None,
) -> Screened:
    """Describe a body that may be sent, or raise Denied. `generates` is false for a count.

    `counts` has what earlier prompts came to, and `context` is all else that shapes a prompt.
    `ids` is given for a cloud. If `documents` is false, they are left out.
    """
    rules, memory = Rules(settings.allow, settings.models, ids, documents), memory or Memory()
    walk, text = _read(data, rules, memory)
    if left_out := tuple(walk.left_out)[:MAX_LEFT_OUT]:
        data = encoded(walk.body)
        walk, text = _read(data, rules, memory)  # what is sent is what was read
    body, found = walk.body, walk.found
    max_tokens = body.get("max_tokens") if generates else 0
    # A request that is cut off can be charged all of it, so it must be a length that can exist.
    if type(max_tokens) is not int or not 0 <= max_tokens <= CONTEXT_WINDOW:
        raise misshapen(f"max_tokens must be a whole number, at most {CONTEXT_WINDOW:,}.")
    if not isinstance(body.get("stream", False), bool):
        raise misshapen("stream must be true or false.")
    added, prompt = found.input.added(), None
    most = min(CONTEXT_WINDOW, text + found.input.media + added)
    plain = not (found.features or walk.clears_results)
    if generates and body.get("messages") and plain and all(t.whole for t in walk.tallies.values()):
        prompt, counted = outline(body, walk.tallies, context, counts or {})
        if counted is not None:
            most = min(most, counted + added)
    memory.keep(walk.tallies.values())
    return Screened(
        data=data,
        model=body["model"],
        max_tokens=max_tokens,
        stream=body.get("stream", False),
        fast=body.get("speed") not in (None, "standard"),
        long_cache=found.long_cache,
        input_tokens=most,
        features=frozenset(found.features),
        documents=found.documents,
        searches=found.searches,
        prompt=prompt,
        left_out=left_out,
    )


def limited(
    request: Screened,
    settings: GatewaySettings,
    tokens: int,
    searches: int,
    ids: CloudIds | None = None,
) -> Screened:
    """With `max_tokens` lowered to `tokens`, and with a limit of `searches` unless that is 0."""
    data = request.data
    # The usual case, without parsing: if no letter is escaped, the body spells out its own
    # max_tokens, so a name that occurs only once is that one.
    plain = not (searches or _ESCAPED_LETTER.search(data) or b'"budget_tokens"' in data)
    if plain and data.count(b'"max_tokens"') == 1:
        data = _MAX_TOKENS.sub(b'"max_tokens":%d' % tokens, data, count=1)
    else:
        walk = _afresh(data, Rules(settings.allow, settings.models, ids)) if searches else None
        body = walk.body if walk else json.loads(data)
        body["max_tokens"], thinking = tokens, body.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        if tokens < request.max_tokens and isinstance(budget, int) and budget >= tokens:
            body["thinking"]["budget_tokens"] = max(1_024, tokens // 2)
        if walk:
            walk.search_tool["max_uses"] = searches
        data = encoded(body)
    return replace(request, data=data, max_tokens=tokens, searches=searches or request.searches)


def _read(data: bytes, rules: Rules, memory: Memory) -> tuple[BodyWalk, int]:
    """Its walk, and the most tokens in its text."""
    rest, tallies, recalled = memory.recall(data, repr(rules))
    if len(rest) < len(data):
        with suppress(Denied):
            if not (walk := BodyWalk(rest, rules, tallies)).left_out:
                return walk, recalled + in_text(rest)
    return _afresh(data, rules), in_text(data)


def _afresh(data: bytes, rules: Rules) -> BodyWalk:
    return BodyWalk(data, rules, {name: Tally.empty(name, repr(rules)) for name in LISTS})
