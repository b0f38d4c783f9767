"""The bounds on what a sandbox says about its files, at their very edges."""

import pytest

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files import listing
from orchestrator.guard.verdict import Denied

NAMES, BYTES = 3 + listing.SPARE_NAMES, 10 * listing.SLACK


def touch(checks, count):
    for _ in range(count):
        checks.touched(b"f", b"a/b")


def replace(checks, size):
    checks.replacing(100)
    checks.announced("a", b"f", size)


BOUNDS = {
    "touched paths": (touch, listing.MAX_TOUCHED, "forged"),
    "a name": (lambda checks, n: checks.touched(b"f", b"a" * n), 255, "forged"),
    "a link": (lambda checks, n: checks.announced("a", b"l", n, ahead=True), 4095, "forged"),
    "content": (lambda checks, n: checks.announced("a", b"f", n), BYTES, "max_size"),
    "content that replaces some": (replace, BYTES + 100, "max_size"),
    "the size of many looks": (lambda checks, n: checks.gathered([], n), BYTES, "max_size"),
    "their names": (lambda checks, n: checks.gathered(["a"] * n, 0), NAMES, "max_files"),
    "their length": (lambda checks, n: checks.gathered(["a" * n], 0), 128 * NAMES, "max_files"),
}


@pytest.mark.parametrize("bound", BOUNDS)
def test_one_past_a_bound_is_denied(bound):
    answer, most, by = BOUNDS[bound]
    settings = WorkspaceSettings(max_files=1, max_size=10)
    answer(listing.AnswerChecks(settings), most)
    with pytest.raises(Denied) as denied:
        answer(listing.AnswerChecks(settings), most + 1)
    assert denied.value.verdict.by == by
