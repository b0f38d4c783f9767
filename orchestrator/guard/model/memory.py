"""Finds the messages and tools that a request repeats from earlier ones, and cuts them out.

A tally covers new bytes only if all of these hold:
- They have its SHA-256, which takes in the list's name and the rules that it was made under.
- They stand at the very start of that list, and the list is a field of the body itself.
- Another item follows them, or the list ends. So what is left is JSON if and only if the whole is.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from orchestrator.guard.model.tally import Tally
from orchestrator.guard.strict_json import MAX_VALUES, most_values, parse_object

# What may follow the part of each list that is cut out. The last message is always read.
LISTS = {"messages": (b",{",), "tools": (b",{", b"],", b"]}")}
ROOM = 2**20  # bytes for one run: enough for some thirty conversations at once

_LEAST_WEIGHT = 8192


class _Kept(NamedTuple):
    digest: bytes
    weight: int
    tally: Tally

    @classmethod
    def of(cls, stop: Tally) -> "_Kept":
        weight = _LEAST_WEIGHT + stop.found.input.weight()
        return cls(stop.spelling.digest(), weight, stop)


class Memory:
    """It keeps digests and no text. Threads may share it, as nothing in it is changed in place."""

    def __init__(self) -> None:
        self._kept: tuple[_Kept, ...] = ()  # the newest first

    def recall(self, data: bytes, rules: str) -> tuple[bytes, dict[str, Tally], int]:
        """What is left to read, each list's tally so far, and the most tokens in what is cut."""
        empty = {name: Tally.empty(name, rules) for name in LISTS}
        rest, tallies, commas = data, dict(empty), 0
        for name in LISTS:
            opening = b'"%s":[' % name.encode()
            start = rest.find(opening) + len(opening)  # a guess, until `_opens_field`
            tally = self._longest(rest, start, empty[name])
            if tally and _opens_field(rest[:start], name):
                commas += (comma := rest.startswith(b",", end := start + tally.size))
                rest, tallies[name] = rest[:start] + rest[end + comma :], tally.copy()
        values = commas + sum(tally.values for tally in tallies.values())
        if rest is data or values + most_values(rest) > MAX_VALUES:
            return data, empty, 0
        return rest, tallies, commas + sum(tally.text for tally in tallies.values())

    def keep(self, tallies: Iterable[Tally]) -> None:
        new = [_Kept.of(stop) for tally in tallies for stop in tally.stops]
        self._renew([each for each in new if each.weight < ROOM // 8], instead_of=new)

    def _longest(self, data: bytes, start: int, empty: Tally) -> Tally | None:
        """One pass over the bytes, however many tallies there are."""
        ends, spelling, done, found = LISTS[empty.name], empty.spelling.copy(), start, []
        for each in sorted(self._kept, key=lambda each: each.tally.size):
            if each.tally.name == empty.name and data.startswith(ends, start + each.tally.size):
                spelling.update(memoryview(data)[done : start + each.tally.size])
                done = start + each.tally.size
                if spelling.digest() == each.digest:
                    found.append(each)
        if not found:
            return None
        self._renew(found[-1:], instead_of=found)
        return found[-1].tally

    def _renew(self, new: list[_Kept], instead_of: Collection[_Kept]) -> None:
        gone = {each.digest for each in instead_of}
        kept = new + [each for each in self._kept if each.digest not in gone]
        weight = sum([each.weight for each in kept])
        while weight > ROOM:
            weight -= kept.pop().weight
        self._kept = tuple(kept)


def _opens_field(start: bytes, name: str) -> bool:
    """If two brackets make it whole, it ends in a list at the top level, and in no string."""
    try:
        return [*parse_object(start + b"]}")][-1] == name
    except ValueError:
        return False
