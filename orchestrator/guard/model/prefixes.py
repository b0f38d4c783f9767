"""What one run has learnt about its prompts from the provider's replies.

A conversation is sent whole each turn, so most of a request has been counted before. A count covers
only a prompt with the same digest, which takes in every value that the model reads, in order.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.guard.model.known import Json
from orchestrator.guard.model.prices import Usage
from orchestrator.guard.model.tally import Tally, spelt, unmarked
from orchestrator.guard.model.tokens import in_text
from orchestrator.guard.strict_json import encoded

REMEMBERED = 512  # prompts: each conversation needs only its latest
CACHE_SECONDS = 300  # the least that the provider keeps what it has cached
LEAST_CACHED = 4_096  # tokens: some models cache no shorter prompt

# These change from turn to turn. They are not in the digest, and so count as new each time.
_PASSING = frozenset(
    """cache_control diagnostics fallback_credit_token max_tokens metadata safeguards
    stream""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Prompt:
    digest: bytes
    cached: bool  # whether all of it is to be cached, so that a retry would find it there


def outline(
    body: Json, tallies: Mapping[str, Tally], context: bytes, counts: Mapping[bytes, int]
) -> tuple[Prompt, int | None]:
    """A screened body's prompt and, if `counts` has a start of it, the most that it comes to."""
    head = {name: value for name, value in body.items() if name not in _PASSING}
    head |= {"system": unmarked(body.get("system")), "tools": tallies["tools"].marks[-1].digest}
    start = hashlib.sha256(spelt([context, head | {"messages": None}])).digest()
    marks = tallies["messages"].marks
    prompt = Prompt(start + marks[-1].digest, _cached_to_the_end(body))
    for mark in reversed(marks):
        if counted := counts.get(start + mark.digest):
            passing = in_text(encoded({name: body[name] for name in body if name in _PASSING}))
            return prompt, counted + marks[-1].tokens - mark.tokens + passing
    return prompt, None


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

        Of attempts that follow one another within the cache's life, only one can write it. A
        provider that bills them and loses its cache in between is undercharged.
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


def _cached_to_the_end(body: Json) -> bool:
    # A cap may lower a thinking budget between attempts, and the cache is then of no use.
    if isinstance(thinking := body.get("thinking"), dict) and "budget_tokens" in thinking:
        return False
    content = body["messages"][-1].get("content")
    holders = [body, *content[-1:]] if isinstance(content, list) else [body]
    return any(isinstance(holder.get("cache_control"), dict) for holder in holders)
