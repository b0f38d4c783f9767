"""A branch holds what the user's own `git add` would store, under the name that git would give."""

import asyncio
import os
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from orchestrator.errors import ConfigError
from orchestrator.workspace.delivery.adding import Speller
from tests.workspace.checkouts import ROT13, become_user, my_git, repository, subjects
from tests.workspace.trees import Link, Program, changed, read, write

pytestmark = pytest.mark.usefixtures("home")

TEXT = "$Id$\none\ntwo\nthree\n"
CRLF = "*.bat text eol=crlf\n"
CONVERSIONS = {
    "autocrlf": ({"core.autocrlf": "true"}, {}),
    "eol attribute": ({}, {".gitattributes": CRLF}),
    "core.eol": ({"core.eol": "crlf"}, {"app/.gitattributes": "* text=auto\n"}),
    "info/attributes": ({}, {".git/info/attributes": CRLF}),
    "core.attributesFile": ({"core.attributesFile": ".rules"}, {".rules": CRLF}),
    "ident": ({}, {".gitattributes": "*.bat ident\n"}),
}


def one_line_in_one_commit(top):
    assert len(subjects(top)) == 1
    assert my_git(top, "diff", "--numstat", "main", "fix") == b"1\t1\tapp/a.bat\n"


@pytest.mark.parametrize("scope", ["--local", "--global"])
@pytest.mark.parametrize("kind", CONVERSIONS)
async def test_a_one_line_edit_is_one_line_in_one_commit(tmp_path, kind, scope):
    values, rules = CONVERSIONS[kind]
    top = repository(tmp_path, {**rules, "app/a.bat": TEXT}, values, scope)
    on_disk = (top / "app/a.bat").read_bytes()
    assert on_disk != my_git(top, "cat-file", "blob", "main:app/a.bat")
    (await changed(top / "app", {"a.bat": on_disk.replace(b"two", b"2")})).apply(branch="fix")
    one_line_in_one_commit(top)


async def test_an_encoding_from_the_users_own_attributes_file(tmp_path, home):
    write(home, {".config/git/attributes": "*.bat working-tree-encoding=UTF-16\n"})
    top = repository(tmp_path, {"app/a.bat": TEXT.encode("utf-16")})
    edit = {"app/a.bat": TEXT.replace("two", "é").encode("utf-16")}
    (await changed(top, edit)).apply(branch="fix")
    one_line_in_one_commit(top)
    with pytest.raises(ConfigError, match=r"BOM is required in 'app/a\.bat'"):
        (await changed(top, {"app/a.bat": "plain\n"})).apply(branch="other")


@pytest.mark.parametrize("name", ["info/attributes", "info/exclude", "rules"])
async def test_rules_are_read_only_from_regular_files(tmp_path, name):
    """Git would wait on a FIFO, and fill the host's memory from /dev/zero."""
    top = repository(tmp_path, {"a": "1"})
    changes = await changed(top, {"a": "2"})
    for key in ("core.attributesFile", "core.excludesFile"):
        my_git(top, "config", key, ".git/rules")
    os.mkfifo(write(top / ".git", {name: None}) / name)
    assert changes.apply(branch="fix") == ["a"]


async def test_a_file_committed_before_its_rule_is_no_uncommitted_edit(tmp_path):
    top = repository(tmp_path, {"a.bat": "one\r\n"})
    changes = await changed(write(top, {".gitattributes": CRLF}), {"a.bat": "two\r\n"})
    changes.apply(branch="fix")
    assert len(subjects(top)) == 1


async def test_modes_and_links_that_the_disk_cannot_hold_are_kept(tmp_path, caplog):
    files = {"run": Program(b"1"), "link": Link("run"), "text": "1"}
    top = repository(tmp_path, files)
    for key in ("core.fileMode", "core.symlinks"):
        my_git(top, "config", key, "false")
    write(top, {"run": "1", "link": "run"})
    changes = await changed(top, {"run": "2", "text": Program(b"1")})
    assert changes.apply(branch="fix") == ["run"]
    assert "sees no change: text" in caplog.text
    assert len(subjects(top)) == 1
    assert my_git(top, "diff", "--summary", "main", "fix") == b""
    with pytest.raises(ConfigError, match="would store link as a link"):
        (await changed(top, {"link": "../outside"})).apply(branch="other")


async def test_with_ignore_case_git_keeps_its_spelling(tmp_path):
    top = repository(tmp_path, {"docs/a": "1"}, {"core.ignoreCase": "true"})
    (top / "docs").rename(top / "Docs")
    (await changed(top, {"Docs/a": "2", "Docs/B": ""})).apply(branch="fix")
    assert my_git(top, "diff", "--name-status", "main", "fix") == b"A\tdocs/B\nM\tdocs/a\n"
    with pytest.raises(ConfigError, match="Docs/A, Docs/a changes a name's case"):
        (await changed(top, {"Docs/a": None, "Docs/A": "1"})).apply(branch="other")


def test_names_are_precomposed_only_if_git_would():
    for precompose, name in [(True, "caf\xe9"), (False, "cafe\u0301")]:
        assert Speller([], ignore_case=False, precompose=precompose)("cafe\u0301") == name


@pytest.mark.parametrize(
    "hiding",
    [
        ["update-index", "--skip-worktree", "local/a"],
        ["update-index", "--assume-unchanged", "local/a"],
        ["sparse-checkout", "set", "src"],
        ["sparse-checkout", "set", "--sparse-index", "src"],
    ],
    ids=lambda hiding: hiding[-2],
)
async def test_a_file_that_git_is_told_to_leave_alone_is_refused(tmp_path, hiding):
    top = repository(tmp_path, {"local/a": "1", "src/b": "1"})
    my_git(top, *hiding)
    with pytest.raises(ConfigError, match="told to leave local/a alone"):
        (await changed(top, {"local/a": "2"})).apply(branch="fix")
    (await changed(top, {"src/b": "2"})).apply(branch="fix")
    assert my_git(top, "diff", "--name-status", "main", "fix") == b"M\tsrc/b\n"


async def test_an_ignored_file_that_was_let_in_is_not_committed(tmp_path, caplog):
    top = write(repository(tmp_path, {".gitignore": ".env.test\n"}), {".env.test": "A=secret"})
    changes = await changed(top, {".env.test": "A=secret 2", "a": ""}, include=[".env.test"])
    assert changes.apply(branch="fix") == ["a"]
    assert my_git(top, "log", "--format=", "--name-only", "main..fix") == b"a\n"
    assert "ignores it or sees no change: .env.test" in caplog.text


async def test_nor_is_one_that_the_user_has_just_untracked(tmp_path):
    top = write(repository(tmp_path, {"local": "1"}), {".gitignore": "local\n"})
    my_git(top, "rm", "-q", "--cached", "local")
    (await changed(top, {"local": "2", "a": ""}, include=["local"])).apply(branch="fix")
    assert my_git(top, "log", "--format=", "--name-only", "main..fix") == b"a\n"


@pytest.mark.parametrize("source", ["local", "includeIf", "author", "variable", "worktree"])
async def test_the_author_is_whoever_git_would_name_there(tmp_path, home, monkeypatch, source):
    top = repository(tmp_path / "work/top", {"a": "1"})
    my_git(top, "worktree", "add", "-q", linked := tmp_path / "linked")
    write(home, {"work": "[user]\nname = Zoë\nemail = work@example.com\n"})
    my_git(top, "config", "extensions.worktreeConfig", "true")
    setting = {
        "local": ["user.email", "work@example.com"],
        "includeIf": ["--global", f"includeIf.gitdir:{tmp_path}/work/.path", "~/work"],
        "author": ["author.email", "work@example.com"],
        "worktree": ["--worktree", "user.email", "work@example.com"],
    }
    if source in setting:
        my_git(linked, "config", *setting[source])
    else:
        monkeypatch.setenv("GIT_AUTHOR_EMAIL", "work@example.com")
    (await changed(linked, {"a": "2"})).apply(branch="fix")
    my_git(linked, "commit", "-q", "--allow-empty", "-m", "By hand")
    ours, theirs = (
        my_git(linked, "log", "-1", "--format=%an %ae, %cn %ce", name) for name in ("fix", "HEAD")
    )
    assert ours == theirs and b"work@example.com," in ours


async def test_where_git_would_name_nobody_the_sandbox_is_named(tmp_path, home, caplog):
    top = repository(tmp_path, {"a": "1"})
    write(home, {".gitconfig": "[user]\nuseConfigOnly\n"})
    (await changed(top, {"a": "2"})).apply(branch="fix")
    assert my_git(top, "log", "-1", "--format=%ae", "fix") == b"sandbox@example.invalid\n"
    assert "Set user.name" in caplog.text


async def test_variables_from_a_hook_of_another_repository_do_not_count(tmp_path, monkeypatch):
    top = repository(tmp_path / "top", {"app/a.bat": TEXT}, {"core.autocrlf": "true"})
    other = repository(tmp_path / "other", {"b": ""})
    changes = await changed(top, {"app/a.bat": read(top)["app/a.bat"].replace(b"two", b"2")})
    with monkeypatch.context() as hook:
        hook.setenv("GIT_COMMON_DIR", str(other / ".git"))
        changes.apply(branch="fix")
    one_line_in_one_commit(top)


SETTINGS = {
    "core.autocrlf": ["true", "true", "input"],
    "core.eol": ["crlf"],
    "core.safecrlf": ["warn", "true"],
    "core.fileMode": ["false"],
    "core.symlinks": ["false"],
    "core.ignoreCase": ["true"],
}
FILTERS = {
    "filter.crypt.clean": ROT13,
    "filter.crypt.smudge": ROT13,
    "filter.lossy.clean": "tr -d '#'",
}
PATTERNS = ["*.txt", "*.bat", "[abn]*", "sub/[abn]*"]
ATTRIBUTES = [
    *("text", "text=auto", "-text", "binary", "eol=crlf", "text eol=lf", "ident", "-filter"),
    *("filter=crypt", "filter=crypt text", "filter=lossy", "working-tree-encoding=ISO-8859-1"),
]
RULE_FILES = [".gitattributes", "sub/.gitattributes", ".git/info/attributes", ".git/more"]
TRACKED = ["a.txt", "b.bat", "sub/a.txt", "sub/b.bat", "sub/deep/a.txt"]
NEW = ["new.txt", "sub/new.bat", "sub/new/b.bat", "sub/Deep/new.txt"]
LINES = [b"one\n", b"two\r\n", b"$Id$\n", b"$Id: 1 $\r\n", b"caf\xe9\n", b"\0z", b"# x\n"]
STATES = [None, None, "staged", "staged mode", "--skip-worktree", "--assume-unchanged", "sparse"]


def some_data(random):
    return b"".join(random.choices(LINES, k=random.randint(1, 4)))


def some_file(random):
    data = some_data(random)
    return random.choice([data, data, data, data, Program(data), Link("a.txt")])


def some_rules(random):
    return "".join(f"{random.choice(PATTERNS)} {random.choice(ATTRIBUTES)}\n" for _ in range(3))


def some_checkout(random, top, scope):
    values = {key: random.choice(each) for key, each in SETTINGS.items() if random.random() < 0.4}
    rules = {path: some_rules(random) for path in random.sample(RULE_FILES, random.randint(0, 3))}
    files = {path: some_file(random) for path in TRACKED}
    my_git(write(top, files), "init", "-q", "-b", "main")
    my_git(top, "add", ".")
    for key, value in (values | FILTERS | {"core.attributesFile": top / ".git/more"}).items():
        local = scope == "--local" or key == "core.fileMode"
        section, _, name = key.rpartition(".")
        with (top / ".git/config" if local else Path.home() / ".gitconfig").open("a") as file:
            file.write(f'[{section}]\n{name} = "{value}"\n')
    if random.random() < 0.7:  # or else the rules come after the files
        my_git(write(top, rules), "-c", "core.safecrlf=false", "add", ".")
        my_git(top, "-c", "core.safecrlf=false", "add", "--renormalize", ".")
    my_git(top, "-c", "core.safecrlf=false", "commit", "-qm", "First")
    my_git(write(top, dict.fromkeys(files) | rules), "checkout", "--", *files)
    dirty = {path: some_data(random) for path in random.sample(TRACKED, random.randint(0, 2))}
    put_in_state(write(top, dirty), random.choice(STATES), dirty)


def test_a_branch_is_what_apply_and_git_add_give(tmp_path_factory):
    outcomes = []

    @settings(max_examples=50, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def check(random):
        top, scope = tmp_path_factory.mktemp("top"), random.choice(["--local", "--global"])
        way, paths = random.choice(["", "sub/"]), TRACKED + NEW
        edits = {
            path.removeprefix(way): some_file(random) if random.random() < 0.8 else None
            for path in random.sample([path for path in paths if path.startswith(way)], 3)
        }
        with pytest.MonkeyPatch.context() as monkeypatch:
            become_user(monkeypatch, tmp_path_factory.mktemp("home"))
            some_checkout(random, top, scope)
            outcomes.append(compare(top, way, asyncio.run(changed(top / way, edits)), scope))

    check()
    assert outcomes.count("converted") > len(outcomes) / 5
    assert 0 < outcomes.count("refused") < len(outcomes) / 2


def put_in_state(top, state, dirty):
    if state == "staged":
        my_git(top, "add", "--", *dirty, check=False)
    elif state == "staged mode":
        my_git(top, "update-index", "--chmod=+x", "sub/a.txt", check=False)
    elif state == "sparse":
        my_git(top, "sparse-checkout", "set", "--no-cone", "/*", "!/sub/deep", check=False)
        if (top / "sub/deep").exists():  # git keeps a file that it takes for edited
            my_git(top, "sparse-checkout", "disable")
    elif state:
        my_git(top, "update-index", state, "sub/b.bat")


def compare(top, way, changes, scope):
    """A refusal counts only if the user's own git bears its reason out."""
    refusal = None
    unclean = set(my_git(top, "diff", "--name-only", "HEAD").decode().split())
    try:
        committed = changes.apply(branch="fix", trust_filters=scope == "--local")
    except ConfigError as error:
        refusal = str(error)
    flagged = [row for row in my_git(top, "ls-files", "-v").splitlines() if row[:1] != b"H"]
    paths = [way + path for path in changes.apply()]
    if refusal and "a name's case" in refusal:
        assert my_git(top, "config", "core.ignoreCase") == b"true\n"
        assert {"sub/deep/a.txt", "sub/Deep/new.txt"} <= set(paths)
        return "refused"
    if refusal and "not the one in the commit" in refusal:
        question = ("filter", "--", *paths)
        assert my_git(top, "check-attr", *question) != my_git(
            top, "check-attr", "--cached", *question
        )
        return "refused"
    if refusal and "told to leave" in refusal:
        assert {row[2:].decode() for row in flagged} & set(paths)
        return "refused"
    if refusal and "as a link" in refusal:
        my_git(top, "-c", "core.safecrlf=false", "add", "--sparse", "--", *paths, check=False)
        rows = my_git(top, "ls-files", "--stage", "--", *paths).decode().splitlines()
        assert any(row[:2] == "12" and not (top / row.split()[3]).is_symlink() for row in rows)
        return "refused"
    if not paths:
        return "nothing"
    add = ("add", "--sparse", "--", *paths)
    if refusal:
        assert "would be replaced by" in refusal
        with pytest.raises(AssertionError, match="would be replaced by"):
            my_git(top, *add)
        return "refused"
    my_git(top, *add)
    # What the user had staged for other paths stays theirs.
    others = set(my_git(top, "diff", "--cached", "--name-only", "--no-renames").decode().split())
    if others := [path for path in others if path.lower() not in map(str.lower, paths)]:
        my_git(top, "reset", "-q", "--", *others)
    if not committed:  # there is no branch, so all that is staged must be the user's own
        staged = my_git(top, "diff", "--cached", "--name-only").decode().split()
        assert set(staged) <= unclean
        return "nothing"
    assert my_git(top, "rev-parse", "fix^{tree}") == my_git(top, "write-tree")
    files = [path for path in paths if (top / path).is_file() and not (top / path).is_symlink()]
    stored = [my_git(top, "cat-file", "blob", f"fix:{path}", check=False) for path in files]
    return "converted" if stored != [(top / path).read_bytes() for path in files] else "plain"
