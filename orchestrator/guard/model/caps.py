"""Decides how much a request may reserve. What is spent and reserved never passes a cap by it."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from orchestrator.guard.verdict import Denied

MICRO = 1_000_000


class Need(NamedTuple):
    """A request's worst case, for three lengths of reply."""

    least: int  # the shortest worth having: taken only when no other request can free room
    enough: int  # so long that waiting for more would rarely change the reply
    most: int  # as long as was asked for


class Standing(NamedTuple):
    setting: str
    cap: int
    spent: int
    reserved: int  # by requests in flight, which will give back what they do not use


def allot(need: Need, caps: Sequence[Standing]) -> int:
    """The amount to reserve. A denial by "reserved" is for now, and one by "spent" for good."""
    for setting, cap, spent, _ in caps:
        if cap - spent < need.least:
            raise Denied(f"{dollars(spent)} of {dollars(cap)} is spent", "spent", setting)
    for setting, cap, spent, reserved in caps:
        if reserved and cap - spent - reserved < need.enough:
            raise Denied("other requests have reserved the room", "reserved", setting)
    return min(need.most, *(cap - spent - reserved for _, cap, spent, reserved in caps))


def dollars(amount: int) -> str:
    """Such as $5.00 or $0.0012: with cents always, and with no digit lost."""
    text = f"{Decimal(amount) / MICRO:,.6f}"
    return f"${text[:-4]}{text[-4:].rstrip('0')}"
