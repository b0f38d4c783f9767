"""Which changes a verification goes without, and what several verifications add up to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.guard.files.tree import FILE, LINK, Change, Entry, folders_above
from orchestrator.guard.verification import idle, protected, standing

OLD, NEW, A_LINK = (
    Entry(FILE, "a", 1, "", 0),
    Entry(FILE, "b", 1, "", 0),
    Entry(LINK, "c", 1, "", 0),
)
EDIT, ADD, DELETE = Change(OLD, NEW), Change(None, NEW), Change(OLD, None)
LINKED = Change(None, A_LINK)


@pytest.mark.parametrize(
    ("glob", "changes", "links"),
    [
        *((glob, {"tests/a.py": EDIT, "tests/x/new.py": ADD, "tests/b.py": DELETE}, {})
          for glob in ["tests/**", "tests", "tests/", "./tests", "tests\\**", " tests "]),
        ("**/conftest.py", {"conftest.py": ADD, "a/b/conftest.py": ADD}, {}),
        ("{setup.cfg,tox.ini}", {"setup.cfg": EDIT, "tox.ini": ADD}, {}),
        ("pytest.ini", {"pytest.ini": DELETE, "pytest.ini/x": ADD}, {}),
        ("tests/**", {"tests/a.py": DELETE, "tests": ADD}, {}),
        ("tests/**", {"tests": LINKED}, {}),
        ("pkg/tests/*.py", {"pkg": LINKED}, {}),
        ("tests/**", {"src/t/a.py": EDIT}, {"tests": "src/t"}),
        ("tests/*.py", {"src/t/a.py": EDIT}, {"tests": "src/t"}),
        ("**/tests/**", {"src/t/a.py": EDIT}, {"tests": "src/t"}),
        ("**/tests/*.py", {"src/t/a.py": EDIT}, {"pkg/tests": "../src/t"}),
        ("tests/**", {"data/want.txt": EDIT}, {"tests/data": "../data"}),
        ("tests/**", {"far": EDIT}, {"tests/data": "../data", "data/want": "../far"}),
        ("tests/**", {"tests": Change(A_LINK, None), "tests/a.py": ADD}, {"tests": "src/t"}),
    ],
)  # fmt: skip
def test_what_is_protected(glob, changes, links):
    free = {"src/app.py": EDIT, "tests.py": ADD, "docs/old": DELETE}
    assert protected([glob], changes | free, links) == changes.keys()
    assert protected([], changes | free, links) == set()


def test_an_ordinary_link_protects_nothing():
    changes = {"src/app.py": EDIT, "docs/README.md": EDIT}
    links = {"lib": "src", "README.md": "docs/README.md"}
    assert protected(["tests/**", "**/conftest.py"], changes, links) == set()


paths = st.lists(st.sampled_from(["a", "t"]), min_size=1, max_size=3).map("/".join)
trees = st.sets(paths, max_size=6).map(lambda found: found - folders_above(found))


@given(trees, trees, st.sampled_from(["t", "t/**", "**/t", "a/t", "*/t/**", "a/*"]))
def test_what_is_left_is_a_tree_with_the_protected_files_of_the_baseline(before, after, glob):
    changes = {
        path: Change(OLD if path in before else None, NEW if path in after else None)
        for path in before | after
    }
    dropped = protected([glob], changes, {})
    files = dict.fromkeys(before & dropped, OLD) | dict.fromkeys(after - dropped, NEW)
    assert files.keys().isdisjoint(folders_above(files))
    covered = {path for path in before | after if not idle([glob], [path])}
    assert {p: files[p] for p in covered & files.keys()} == dict.fromkeys(covered & before, OLD)


def test_a_glob_that_names_nothing_is_noticed():
    assert idle(["test/**", "tests", "*_test.go"], ["tests/a", "x/a_test.go"]) == [
        "test/**",
        "*_test.go",
    ]


@pytest.mark.parametrize(
    ("history", "state"),
    [
        ([], "none"),
        ([("test", "old", True)], "stale"),
        ([("test", "old", False), ("test", "now", True)], "passed"),
        ([("test", "old", True), ("test", "now", False)], "failed"),
        ([("test", "now", False), ("true", "now", True)], "failed"),
        ([("test", "now", False), ("test", "now", True)], "passed"),
    ],
)
def test_only_this_patch_counts_and_every_command_does(history, state):
    ended = [
        {"argv": [command], "protect": [], "patch_sha256": patch, "passed": passed}
        for command, patch, passed in history
    ]
    assert standing(ended, "now").state == state
