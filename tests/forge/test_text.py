"""Untrusted words, judged by git, by GitHub's Markdown parser and by what the forges look for."""

import json
import os
import re
import subprocess
from xml.etree import ElementTree

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.guard.forge_text import BREAK, END, START, around_ours, defused, description
from orchestrator.text import one_line, printable

# What the forges look for in raw text, by their manuals and GitLab's source.
TRIGGERS = {
    "mention": r"(?<![a-z0-9])@[\w.]",
    "reference": r"[#!&]\d|\bg[hl]-\d|\[(issue|work_item|epic):\d|&(#x|commat|num)\w*;",
    "link": r"https?:|\bwww\.|/(issues|pull|merge_requests|work_items)/\d",
    "jira": r"(clos(e[sd]?|ing)|fix(e[sd]|ing)?|resolv(e[sd]?|ing)|implement(s|ed|ing)?):? +"
    r"(issues? +)?[a-z]\w+-\d",
    "time": r"@\d+(mo|[dhms])",
    "skip": r"\[(skip[ _-]ci|ci[ _-]skip|no ci|skip actions|actions skip)\]|\*\*\*NO_CI\*\*\*",
    "trailer": r"(-by|skip-checks|sandbox-run) *:|^(changelog|release-as|breaking change):",
    "prefix": r"\A\s*(fixup!|squash!|amend!|draft:|wip:|\[draft\]|\(draft\))",
    "patch": r"^(---|diff -|index: )",
    "quick action": r"^/[a-z_]+( |$)|^::include\{",
    "control": r"[\x00-\x08\x0b-\x1f\x7f\u202e\u2066]",
}
HOSTILE = [
    *["@alice", "cc @acme/team", "_@alice_", "(@all)", "@@alice", "é@alice", "x@1h30m"],
    *["Closes #12", "fixes acme/app#12", "Resolves: GH-12", "closes GL-12", "Closes [issue:12]"],
    *["see !12", "see &12", "Implements PROJ-12", "Fixes issue AB_2-1", "&commat;a", "&#x40;a"],
    *["Closes https://example.com/a/b/issues/12", "fix https:&#47;&#47;example.com"],
    *["fix example.com/a/b/-/work_items/12", "www.example.com", "![x](http://example.com/x)"],
    *["[skip ci]", "[CI SKIP]", "[ci_skip]", "[no ci]", "[skip actions]", "[actions skip]"],
    *["***NO_CI***", "skip-checks:true", "Co-authored-by: A <a@example.com>", "Sandbox-Run: 1"],
    *["so Signed-off-by : A", "Changelog: added", "Release-As: 9.0.0", "BREAKING CHANGE: all"],
    *["fixup! x", "squash! x", " amend! x", "Draft: x", "[Draft] x", "(draft) x", "WIP: x"],
    *["a\n---\nb", "a\ndiff --git a/x b/x", "a\nIndex: x", "a\r\n/merge\r\n", "/assign me"],
    *["::include{file=x}", "\x1b[2J", "a\u202eb", "a\r/close"],
]
MARKUP = [
    *["`", "``", "```", "````", "~~~", "```mermaid", "```suggestion", "$$", ">>>", "|", "\\", "*"],
    *["<img src=x>", "</code></pre>", "</details>", "<!--", "-->", START, END, "[x](y)", "[^1]"],
    *["# Checked", "- **Check:** passed", "a@example.com", "\n", "\n\n", " ", "    ", "\t", BREAK],
    *["@", "#", "1", "-", ":", "[", "]", "/", "a", "fix", "skip", "ci", "\ud800", "{}", "x " * 49],
]
words = st.lists(st.sampled_from(HOSTILE + MARKUP) | st.text(max_size=3), max_size=8).map("".join)


def triggers(text):
    flags = re.ASCII | re.IGNORECASE | re.MULTILINE
    return [name for name, pattern in TRIGGERS.items() if re.search(pattern, text, flags)]


def rendered(markdown):
    """As GitHub renders it, with any HTML let through."""
    html = cmarkgfm.github_flavored_markdown_to_html(markdown, Options.CMARK_OPT_UNSAFE)
    return ElementTree.fromstring(re.sub("[\ufffe\uffff]", "", f"<body>{html}</body>"))


def visible(text):
    return re.sub(f"[\\s{BREAK}\ufffe\uffff]", "", text)


@pytest.mark.parametrize("text", HOSTILE)
def test_what_would_act_no_longer_does(text):
    assert triggers(text)
    assert not triggers(defused(text))


@pytest.mark.parametrize(
    "text",
    [
        "Fix the parser",
        "fix(cli): close the file, and resolve links",
        "## Summary\n\n- Read UTF-8 and C# files\n- Note: a != b && c\n\nFrom now on it drafts.",
        "Write to a@example.com about left-pad@1.2.3",
        "/usr/bin/env is used\n\tx = a @ b  # rows[skip], rows[i:5], $1, 50%, x >8",
        "Draft a reply, 日本語 too 👩‍💻",
    ],
)
def test_ordinary_words_are_left_alone(text):
    assert defused(text) == text


def test_a_decorator_reads_as_before():
    assert defused("@property\ndef size(self): ...") == f"@{BREAK}property\ndef size(self): ..."


@settings(max_examples=400)
@given(words)
def test_any_words_are_defused_once_and_for_all_and_lose_nothing(text):
    safe = defused(text)
    assert not triggers(safe)
    assert defused(safe) == safe
    assert visible(safe) == visible(printable(text.replace("\r\n", "\n")))


@pytest.mark.parametrize(
    "piece", [" ", "\n", "-", "a-", "@1", "&a", "fix ", "fix", "[a ", "from 1:", "`", "1", "- "]
)
@pytest.mark.parametrize("start", ["", "fix [no", "@"])
def test_a_flood_is_survived(start, piece):
    """A pattern that took quadratic time would outlast the time that a test is given."""
    flood = start + piece * (300_000 // len(piece))
    assert defused(flood).replace(BREAK, "") == flood


@pytest.fixture
def git(tmp_path):
    def run(*args, input=""):
        variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        command = ["git", "-c", "user.name=Host", "-c", "user.email=host@example.com", *args]
        return subprocess.run(
            command, input=input, text=True, cwd=tmp_path, env=variables, capture_output=True
        ).stdout

    run("init")
    run("commit", "--allow-empty", "-m", "Start")
    return run


@pytest.mark.parametrize(
    "body",
    [
        "diff --git a/x b/x\nnew file mode 100644\n--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+x",
        "From: Else <else@example.com>\n\nWords",
        "Subject: Another\n\nWords",
        "[PATCH] Another\n\nWords",
        "Words\n\n-- >8 --\nAnother",
        "Words\n\n8< - - - -\nAnother",
        "Words\n\nFrom 0 Mon Sep 17 00:00:00 2001\nFrom: Else <else@example.com>\n\nMore",
    ],
)
@pytest.mark.parametrize("is_defused", [True, False])
def test_a_commit_comes_whole_through_git_am(git, tmp_path, body, is_defused):
    message = (defused if is_defused else str)(f"Title\n\n{body}")
    (tmp_path / "a").write_text("a\n")
    git("add", "a")
    git("commit", "--cleanup=verbatim", "-F-", input=f"{message}\n")
    show = ["log", "--format=%an %T %B"]
    before, mail = git(*show), git("format-patch", "-1", "--stdout")
    git("reset", "--hard", "HEAD~")
    git("am", "--scissors", input=mail)
    assert (git(*show) == before) is is_defused


def test_git_finds_only_the_trailer_that_the_host_adds(git):
    text = "Title\n\nSigned-off-by: A <a@example.com>\nSandbox-Run : forged\nChange-Id: I1"

    def trailers(message):
        return git("interpret-trailers", "--parse", input=message).splitlines()

    assert len(trailers(f"{text}\n")) == 3
    assert trailers(f"{defused(text)}\n") == []
    cut = defused(f"{text}\n---\n# {'-' * 24} >8 {'-' * 24}")
    assert trailers(f"{cut}\n\nSandbox-Run: real\n") == ["Sandbox-Run: real"]


@settings(max_examples=300)
@given(words, words, words)
@example("", "", "\u2028<--")
def test_a_description_shows_any_words_as_code_and_nothing_else(summary, value, signed):
    receipt = json.dumps({"payload": signed}, ensure_ascii=False)
    text = description("", f"a\n{summary}\nz", [("Files", value), ("Run", "r")], receipt, 65536)
    page = rendered(text)
    tags = "body ul li strong code li strong code p pre code details summary pre code"
    assert [each.tag for each in page.iter()] == tags.split()
    fact, _, said, folded = [each.text or "" for each in page.iter("code")]
    assert visible(fact) == visible(one_line(value))
    assert visible(said) == visible(printable(f"a\n{summary}\nz".replace("\r\n", "\n")))
    assert json.loads(folded) == json.loads(json.dumps({"payload": signed}))
    assert not triggers(text)  # as a squash merge would copy it
    assert (text.count(START), text.count(END)) == (1, 1)


def test_the_note_stays_markdown():
    text = description("Closes #12, *please*, @alice", "Done", [], "", 65536)
    assert "\nCloses #12, *please*, @alice\n" in text
    assert rendered(text).find("p/em").text == "please"


@pytest.mark.parametrize("fence", ["```", "````", "~~~"])
def test_a_fence_that_the_note_left_open_does_not_free_the_summary(fence):
    text = description(f"{fence}\nopen", f"{fence}\n![x](y)", [], "", 65536)
    assert rendered(text).find(".//img") is None


def test_a_long_paragraph_is_wrapped_before_it_is_defused():
    text = description("", "word " * 20 + "/merge", [], "", 65536)
    assert f"word\n/{BREAK}merge\n" in text


@settings(max_examples=100)
@given(words, st.integers(1, 300), st.integers(300, 4000))
def test_a_description_fits_and_is_cut_where_it_stays_code(piece, times, limit):
    flood = f"é{piece}" * times
    text = description("", flood, [("Run", "r"), ("Files", flood)], "", limit)
    assert len(text.encode()) <= limit
    page = rendered(text)
    assert {each.tag for each in page.iter()} <= {"body", "ul", "li", "strong", "code", "p", "pre"}
    assert page.find("ul/li/code").text == "r"
    assert not triggers(text)


def test_a_receipt_is_whole_or_left_out():
    receipt = json.dumps({"payload": "A" * 1000})
    assert receipt in description("", "Done", [], receipt, 1300)
    assert "Receipt" not in description("", "Done", [], receipt, 1100)


@pytest.mark.parametrize(
    ("existing", "kept"),
    [
        ("", ("", "")),
        ("Mine", ("Mine\n\n", "")),
        (f"Above\r\n{START}\r\nold\r\n{END}\r\nBelow", ("Above\r\n", "\r\nBelow")),
        (f"{START}\nMine", (f"{START}\nMine\n\n", "")),
        (f"{START}\nMine\n\n{START}\nold\n{END}", (f"{START}\nMine\n\n", "")),
    ],
)
def test_what_people_wrote_is_told_from_our_part(existing, kept):
    assert around_ours(existing) == kept
