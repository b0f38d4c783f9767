"""Judges a workspace on disk, which has no quota, by what a container beside it has measured."""

from typing import NamedTuple

from orchestrator.config.base import GIB, MIB
from orchestrator.guard.verdict import ALLOW, Verdict

_LAST_ROOM = GIB


class Usage(NamedTuple):
    counted: int | None
    """What its files take. None if they could not all be counted."""
    free: int
    """On the whole disk, which others use too."""


def judge(now: Usage, first_free: int, limit: int) -> Verdict:
    """What cannot be counted, such as a deleted file that is still open, shows as lost room."""
    at_most = first_free - now.free
    allowed = f"the {limit // MIB} MiB of limits.disk"
    if (now.counted or 0) > limit:
        reason = f"The workspace has grown past {allowed}."
    elif at_most > limit and now.counted is None:
        reason = f"The workspace cannot be measured, and the disk has lost more than {allowed}."
    elif at_most > limit and now.free < max(_LAST_ROOM, first_free // 10):
        reason = f"The engine's disk is nearly full, and has lost more than {allowed}."
    else:
        return ALLOW
    return Verdict("deny", reason, mend="Write less there, or raise it.")
