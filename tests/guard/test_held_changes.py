"""Which changes are held, and by which rule. tests/workspace/test_screening.py has the effects."""

import pytest

from orchestrator.guard.files.screening import WentIn, by_name, screen
from orchestrator.guard.files.tree import FILE, LINK, Change, Entry


@pytest.mark.parametrize(
    "path",
    [
        *["sub/.git/config", "a/b/.GIT/hooks/x", "sub/.git", ".gitmodules", ".gitattributes"],
        *["GIT~1/config", ".git./config", ".git /config", ".git::$INDEX_ALLOCATION/config"],
        *[".g\u200cit/config", "a\\.git\\config", "CLAUDE~1/settings.json", ".hu\u017f\u212ay/x"],
        *[".claude/settings.json", "pkg/.Claude/x", ".mcp.json", "docs/CLAUDE.md", ".envrc"],
        *[".vscode/tasks.json", "a.code-workspace", ".idea/x.xml", ".devcontainer/x"],
        *[".husky/pre-commit", ".pre-commit-config.yaml", "lefthook.yml", "Jenkinsfile"],
        *["a/.GitHub/Workflows/ci.yml", ".gitlab-ci.yml", ".cargo/config.toml", "a\n/.envrc"],
    ],
)
def test_names_that_are_held(path):
    assert by_name(path).decision == "ask"


@pytest.mark.parametrize(
    "path",
    ["src/git.py", ".gitignore", ".github/README.md", "my.claude/x", ".env.example", "Makefile"],
)
def test_names_that_are_not(path):
    assert by_name(path).allowed


def test_each_rule_asks_and_names_itself():
    went_in = WentIn(
        spellings={"readme": ["README"], "a": ["a"], "a/.vimrc": ["a/.vimrc"]},
        parents={"a"},
        folders=["a"],
        unseen=["id_rsa"],
        links={},
        pointers={".git/hooks": "scripts"},
    )
    rules = {
        "a/.vimrc": "name",
        "a": "entangled",
        "id_rsa": "unseen",
        "readme": "look-alike",
        "r/HEAD": "repository",
        "r/refs": "repository",
        "scripts/x": "behind a link",
        ".github": "stand-in",
        "out": "link",
    }
    file, targets = Entry(FILE, "", 0, "", 0), {".github": "ci", "out": "..", "fine": "README"}
    changes = dict.fromkeys([*rules, "plain"], Change(None, file)) | {
        "a/.vimrc": Change(file, None)
    }
    changes |= dict.fromkeys(targets, Change(None, file._replace(mode=LINK)))
    held = screen(went_in, changes, targets)
    assert {path: verdict.by for path, verdict in held.items()} == rules
    assert {(each.decision, each.mend) for each in held.values()} == {("ask", "--include-held")}
