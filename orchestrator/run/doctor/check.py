"""One line of doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    """A check is skipped if it does not apply here, or could not be tried; `detail` says which."""
    detail: str
    mend: str | None = None
    """What to do about a failure. An error's message, as `detail`, carries its own."""


def judge(name: str, *, wrong: object, good: str, bad: str, mend: str) -> Check:
    return Check(name, "fail", bad, mend) if wrong else Check(name, "pass", good)
