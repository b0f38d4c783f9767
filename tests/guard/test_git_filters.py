"""Which git filters may run on the host. tests/workspace/test_filters.py has the effects."""

import pytest

from orchestrator.guard.files.filters import may_run

CLEAN = {"filter.lfs.clean": "tidy %f"}


@pytest.mark.parametrize(
    ("path", "settings", "untrusted", "answer"),
    [
        ("a b", CLEAN, {}, ("allow", "")),
        ("a", CLEAN, {"filter.other.clean": "tidy"}, ("allow", "")),
        ("a", {"filter.lfs.smudge": "cat"}, {}, ("allow", "")),
        ("a", CLEAN, CLEAN, ("ask", "untrusted")),
        ("a", CLEAN, {"lfs.storage": "elsewhere"}, ("ask", "untrusted")),
        ("a", {}, {}, ("deny", "missing")),
        ("a", CLEAN | {"filter.lfs.process": ""}, {}, ("deny", "missing")),
        ("-a", CLEAN, CLEAN, ("deny", "name")),
        ("a b", {"filter.lfs.clean": "tidy '%f'"}, {}, ("deny", "name")),
    ],
)
def test_the_answer(path, settings, untrusted, answer):
    verdict = may_run({path: "lfs"}, settings | untrusted, untrusted)
    assert (verdict.decision, verdict.by) == answer
