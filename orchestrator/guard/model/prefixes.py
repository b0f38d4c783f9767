"""What one run has learnt about its prompts from the provider's replies.

A conversation is sent whole each turn, so most of a request has been counted before. A count covers
only a prompt with the same digest, which takes in every value that the model reads, in order.
"""

import hashlib
import marshal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.guard.model.known import Json
from orchestrator.guard.model.prices import Usage

REMEMBERED = 512  # prompts: each conversation needs only its latest
CACHE_SECONDS = 300  # the least that the provider keeps what it has cached
LEAST_CACHED = 4_096  # tokens: some models cache no shorter prompt

# These change from turn to turn. They are not in the digest, and so count as new each time.
_PASSING = frozenset(
    """cache_control diagnostics fallback_credit_token max_tokens metadata safeguards
    stream""".split()  # noqa: SIM905
)
_LONGEST_MARKER = 100


@dataclass(frozen=True)
class Prompt:
    digest: bytes
    cached: bool  # whether all of it is to be cached, so that a retry would find it there


def outline(body: Json, context: bytes, counts: Mapping[bytes, int]) -> tuple[Prompt, int, int]:
    """A screened body's prompt, and the messages and tokens of its longest start in `counts`."""
    head = {name: value for name, value in body.items() if name not in _PASSING}
    head |= {name: _unmarked(body.get(name)) for name in ("system", "tools")}
    running = hashlib.sha256(_spelt([context, head | {"messages": None}]))
    covered = tokens = 0
    for number, message in enumerate(body["messages"], 1):
        running.update(_spelt(message | {"content": _unmarked(message.get("content"))}))
        if found := counts.get(running.digest()):
            covered, tokens = number, found
    return Prompt(running.digest(), _cached_to_the_end(body)), covered, tokens


def uncounted(body: Json, messages: int) -> Json:
    """All that the count of its first messages does not cover."""
    rest = {name: body[name] for name in _PASSING if name in body}
    return rest | {"messages": body["messages"][messages:]}


class Prefixes:
    def __init__(self) -> None:
        self.counts: dict[bytes, int] = {}
        self._lost: dict[tuple[bytes, bool], tuple[float, float]] = {}
        self._caches = True

    def answered(self, prompt: Prompt, usage: Usage) -> None:
        _keep(self.counts, prompt.digest, usage.prompt)
        if prompt.cached and usage.input > LEAST_CACHED:  # this provider ignores the marker
            self._caches = False

    def lost_again(self, prompt: Prompt, long_cache: bool, sent: float, now: float) -> bool:
        """Note an attempt that got no reply. True if an earlier one was charged its cache write.

        Of attempts that follow one another within the cache's life, only one can write it.
        """
        key = (prompt.digest, long_cache)
        if not (prompt.cached and self._caches):
            return False
        began, ended = self._lost.get(key, (sent, float("inf")))
        again = ended <= sent and now - began < CACHE_SECONDS
        _keep(self._lost, key, (began if again else sent, now))
        return again


def _keep(memory: dict[Any, Any], key: object, value: object) -> None:
    memory[key] = value
    if len(memory) > REMEMBERED:
        del memory[next(iter(memory))]


def _spelt(value: Any) -> bytes:
    """One spelling for each value, far faster than JSON. Later versions depend on identity."""
    return marshal.dumps(value, 2)


def _unmarked(content: Any) -> list[Json]:
    """Blocks or tools less their cache markers, which move. Text gains a block to carry one."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    blocks = []
    for block in content or ():
        if "cache_control" in block and len(repr(block["cache_control"])) <= _LONGEST_MARKER:
            block = {key: value for key, value in block.items() if key != "cache_control"}
        if block.get("type") == "tool_result":
            block = block | {"content": _unmarked(block.get("content"))}
        blocks.append(block)
    return blocks


def _cached_to_the_end(body: Json) -> bool:
    # A cap may lower a thinking budget between attempts, and the cache is then of no use.
    if isinstance(thinking := body.get("thinking"), dict) and "budget_tokens" in thinking:
        return False
    content = body["messages"][-1].get("content")
    holders = [body, *content[-1:]] if isinstance(content, list) else [body]
    return any(isinstance(holder.get("cache_control"), dict) for holder in holders)
