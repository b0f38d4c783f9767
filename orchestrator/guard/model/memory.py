"""Finds the messages and tools that a request repeats from earlier ones, and cuts them out.

A tally covers new bytes only if all of these hold:
- They have its SHA-256, which takes in the list's name and the rules that it was made under.
- They stand at the very start of that list, and the list is a field of the body itself.
- Another item follows them, so that what is left is JSON if and only if the whole is.
"""

from collections.abc import Iterable
from itertools import accumulate

from orchestrator.guard.model.tally import Tally
from orchestrator.guard.strict_json import MAX_VALUES, most_values, parse_object

LISTS = ("messages", "tools")
ROOM = 2**20  # bytes for one run: enough for some twenty conversations at once

_LEAST_WEIGHT = 8192


class Memory:
    """It keeps digests and no text. Threads may share it, as nothing in it is changed in place."""

    def __init__(self) -> None:
        self._kept: tuple[tuple[Tally, int], ...] = ()  # with their weights, the newest first

    def recall(self, data: bytes, rules: str) -> tuple[bytes, dict[str, Tally]]:
        """What is left to read, and for each list the tally of what was cut from its start."""
        rest, empty = data, {name: Tally.empty(name, rules) for name in LISTS}
        tallies = dict(empty)
        for name in LISTS:
            opening = b'"%s":[' % name.encode()
            start = rest.find(opening) + len(opening)  # a guess, until `_opens_field`
            tally = self._longest(memoryview(rest)[start:], empty[name])
            if tally and _opens_field(rest[:start], name):
                rest, tallies[name] = rest[:start] + rest[start + tally.size :], tally.copy()
        if rest is not data and (
            most_values(rest) + sum(tally.values for tally in tallies.values()) > MAX_VALUES
        ):
            return data, empty
        return rest, tallies

    def keep(self, tallies: Iterable[Tally]) -> None:
        stops = [stop for tally in tallies for stop in tally.stops]
        weighed = [(stop, _LEAST_WEIGHT + stop.found.input.weight()) for stop in stops]
        self._renew([each for each in weighed if each[1] < ROOM // 8])

    def _longest(self, items: memoryview, empty: Tally) -> Tally | None:
        """One pass over the bytes, however many tallies there are."""
        spelling, done, found = empty.spelling.copy(), 0, []
        for tally, weight in sorted(self._kept, key=lambda each: each[0].size):
            if tally.name == empty.name and bytes(items[tally.size : tally.size + 1]) == b"{":
                spelling.update(items[done : tally.size])
                done = tally.size
                if spelling.digest() == tally.spelling.digest():
                    found.append((tally, weight))
        self._renew(found[-1:], instead_of=[tally for tally, _ in found])
        return found[-1][0] if found else None

    def _renew(self, new: list[tuple[Tally, int]], instead_of: Iterable[Tally] = ()) -> None:
        gone = {tally.spelling.digest() for tally in (*instead_of, *(tally for tally, _ in new))}
        kept = new + [each for each in self._kept if each[0].spelling.digest() not in gone]
        totals = accumulate(weight for _, weight in kept)
        self._kept = tuple(each for each, total in zip(kept, totals, strict=True) if total <= ROOM)


def _opens_field(start: bytes, name: str) -> bool:
    """If two brackets make it whole, it ends in a list at the top level, and in no string."""
    try:
        return [*parse_object(start + b"]}")][-1] == name
    except ValueError:
        return False
