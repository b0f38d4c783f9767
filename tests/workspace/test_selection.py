"""What goes in, and what must not."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import ConfigError, LimitError
from orchestrator.workspace.inbound.loading import copy_in
from orchestrator.workspace.inbound.selection import Selection
from tests.support.local_guest import local_guest
from tests.workspace.trees import (
    Link,
    Program,
    checkout,
    configured,
    git,
    opened,
    read,
    scan,
    write,
)

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nmade-up\n-----END OPENSSH PRIVATE KEY-----\n"
SECRETS = {
    **dict.fromkeys([".env", "api/.env.production", "prod.env", ".ENV", ".npmrc"], "TOKEN=1"),
    **dict.fromkeys([".aws/credentials", "ops/.kube/config", ".git-credentials"], "token"),
    **dict.fromkeys(["id_ed25519", "store.p12", "infra/terraform.tfstate", ".netrc"], "token"),
    "deploy": KEY,
    "tls/both.pem": f"subject=x\n-----BEGIN CERTIFICATE-----\n{KEY}",
    "account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nmade-up"}',
}
HARMLESS = {
    **dict.fromkeys([".env.example", "id_ed25519.pub", "environment.py", "env/a.py"], "x"),
    "tls/ca.pem": "-----BEGIN CERTIFICATE-----\n",
    "parse.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\n',
}


async def test_files_arrive_exactly_on_a_sound_and_clean_baseline_commit(tmp_path):
    files = {
        "a.txt": b"one\r\ntwo",
        "a/b": b"",
        "a-b": os.urandom(200_000),
        "bin/run": Program(b"#!/bin/sh\n"),
        "caf\udce9\nx": b"same",
        "copy": b"same",
        "link": Link("a.txt"),
        ".gitattributes": b"* text=auto\n",
    }
    write(tmp_path, files)
    (tmp_path / "empty/inner").mkdir(parents=True)
    async with opened(tmp_path) as one, opened(tmp_path) as two:
        assert read(one.inside) == files
        assert (one.inside / "empty/inner").is_dir()
        os.utime(one.inside / "a.txt", (1, 1))
        assert git(one.inside, "status", "--porcelain") == ""
        git(one.inside, "fsck", "--full")
        assert git(one.inside, "write-tree") == git(one.inside, "rev-parse", "HEAD^{tree}")
        assert git(one.inside, "rev-parse", "HEAD") == git(two.inside, "rev-parse", "HEAD")


async def test_large_files_are_streamed_both_ways(tmp_path):
    data = os.urandom(2**20) * 33
    write(tmp_path, {"large": data, "twin": Program(data), "medium": data[: 9 * 2**20]})
    async with opened(tmp_path) as box:
        assert read(box.inside) == read(tmp_path)
        git(box.inside, "fsck", "--full")
        (await box.save({"medium": data[1 : 9 * 2**20], "twin": None})).apply()
        assert read(box.inside) == read(tmp_path)


def test_secrets_are_withheld_and_listed_even_if_tracked(tmp_path):
    baseline = scan(checkout(tmp_path, SECRETS | HARMLESS))
    assert baseline.withheld.keys() == SECRETS.keys()
    assert baseline.files.keys() == HARMLESS.keys()


def test_a_secret_goes_in_when_named_but_not_with_its_folder(tmp_path):
    write(tmp_path, {".env": "a", "deploy": KEY, "config/.env": "b", "config/app": "c"})
    baseline = scan(tmp_path, include=[".env", "deploy", "config"])
    assert list(baseline.files) == [".env", "config/app", "deploy"]
    assert list(baseline.withheld) == ["config/.env"]


def test_ignored_files_stay_out_unless_tracked_or_included(tmp_path):
    checkout(tmp_path, {".gitignore": "build/\n*.log\n", "build/kept": "", "old.log": ""})
    write(tmp_path, dict.fromkeys(["build/x", "build/a/b.json", "new.log", "mine", "new.py"], ""))
    write(tmp_path, {".git/info/exclude": "mine\n"})
    baseline = scan(tmp_path)
    assert list(baseline.files) == [".gitignore", "build/kept", "new.py", "old.log"]
    assert baseline.ignored == ["build/a", "build/x", "mine", "new.log"]
    files = scan(tmp_path, include=["**/*.json"], exclude=["old.log"]).files
    assert list(files) == [".gitignore", "build/a/b.json", "build/kept", "new.py"]


def test_an_ignored_clone_stays_out_when_a_glob_reaches_into_it(tmp_path):
    checkout(tmp_path, {".gitignore": "private/\n"})
    checkout(tmp_path / "private", {"notes": "", "a.json": ""})
    assert list(scan(tmp_path, include=["**/*.json"]).files) == [".gitignore", "private/a.json"]


def test_other_version_control_systems_keep_their_history_and_logins_out(tmp_path):
    write(tmp_path, dict.fromkeys([".hg/hgrc", "lib/.svn/wc.db", "a"], ""))
    assert list(scan(tmp_path).files) == ["a"]


def test_the_users_global_ignore_file_counts(tmp_path, state_folder, monkeypatch):
    monkeypatch.setenv("HOME", str(state_folder))
    write(state_folder, {".gitconfig": "[core]\nexcludesFile = ~/ignore\n", "ignore": "*.swp\n"})
    assert list(scan(write(tmp_path, {"a": "", "a.swp": ""})).files) == ["a"]


NAMES = st.sampled_from(["a", "b", "a.c", "à", "x y"])
PARTS = NAMES | st.sampled_from(["*", "**", "*.c", "?", "[ab]", "[!a]", "a*"])
PATTERN = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(PARTS, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", " "]),
).map("".join)
IGNORE_FILE = st.lists(PATTERN, max_size=5).map("\n".join)


@pytest.fixture(scope="module")
def bushy(tmp_path_factory):
    folders = ["", "a/", "a/a/", "a/x y/", "a/a/a/", "x y/"]
    files = {f"{folder}{name}": "" for folder in folders for name in ["b", "a.c", "à"]}
    top = write(tmp_path_factory.mktemp("bushy"), files)
    git(top, "init", "-q")
    return top


@settings(max_examples=150)
@given(top=IGNORE_FILE, inner=IGNORE_FILE)
def test_ignore_files_mean_what_they_mean_to_git(bushy, top, inner):
    write(bushy, {".gitignore": top, "a/.gitignore": inner})
    expected = git(bushy, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert sorted(scan(bushy).files) == sorted(expected)


def test_a_pattern_cannot_make_matching_exponential(tmp_path):
    write(
        tmp_path, {".gitignore": "*a" * 30 + "*b\n[z-a]\n\\\n", "a" * 200: "", "a" * 99 + "b": ""}
    )
    assert list(scan(tmp_path).files) == [".gitignore", "a" * 200]


def test_a_subfolder_follows_the_rules_above_it(tmp_path):
    checkout(tmp_path, {".gitignore": "*.log\n/app/out\n/scratch\n", "app/old.log": "", "top": ""})
    write(tmp_path, dict.fromkeys(["app/new.log", "app/out", "app/a", "scratch/b.log"], ""))
    assert list(scan(tmp_path / "app").files) == ["a", "old.log"]
    assert list(scan(tmp_path / "scratch").files) == ["b.log"]  # ignored whole: a plain folder


@pytest.mark.parametrize(
    "state",
    [
        ["update-index", "--index-version", "4"],
        ["update-index", "--split-index"],
        ["sparse-checkout", "set", "--sparse-index", "src"],
        ["checkout", "-q", "--detach"],
        ["pack-refs", "--all"],
    ],
    ids=lambda state: state[-2],
)
def test_ordinary_states_of_a_checkout(tmp_path, state):
    checkout(tmp_path, {".gitignore": "*.log\n", "src/old.log": "", "other/a": ""})
    git(tmp_path, *state)
    baseline = scan(write(tmp_path, {"src/new.log": ""}))
    assert "src/old.log" in baseline.files
    assert baseline.ignored == ["src/new.log"]
    assert baseline.head == git(tmp_path, "rev-parse", "HEAD").strip()


async def test_a_checkout_with_no_commit(tmp_path):
    git(write(tmp_path, {"a": "1"}), "init", "-q")
    async with opened(tmp_path, history=True) as box:
        assert git(box.inside, "log", "--format=%s") == "Baseline\n"


def test_worktrees_and_submodules_go_in_as_files_under_their_own_rules(tmp_path):
    library = checkout(tmp_path / "library", {".gitignore": "*.o\n", "old.o": "", "a.log": ""})
    top = checkout(tmp_path / "top", {".gitignore": "*.log\n", "old.log": ""})
    git(top, "worktree", "add", "-q", tmp_path / "linked")
    git(top, "submodule", "add", "-q", library, "lib")
    write(top, {"lib/new.o": "", "lib/b.log": ""})
    inner = [path for path in scan(top).files if path.startswith("lib/")]
    assert inner == ["lib/.gitignore", "lib/a.log", "lib/b.log", "lib/old.o"]
    assert list(scan(tmp_path / "linked").files) == [".gitignore", "old.log"]


async def test_history_is_opt_in_and_brings_only_the_commits_behind_head(tmp_path):
    checkout(tmp_path, {"a": "1"})
    git(tmp_path, "remote", "add", "origin", "https://user:made-up@example.com/x")
    git(write(tmp_path, {"a": "stashed"}), "stash")
    stash = git(tmp_path, "rev-parse", "stash").strip()
    write(tmp_path, {"a": "2", ".git/hooks/pre-commit": Program(b"")})
    async with opened(tmp_path) as box:
        assert git(box.inside, "log", "--format=%s") == "Baseline\n"
    async with opened(tmp_path, history=True) as box:
        assert git(box.inside, "log", "--format=%s") == "Baseline\nFirst\n"
        assert git(box.inside, "show", "HEAD~:a") == "1"
        git(box.inside, "fsck", "--full")
        assert stash not in git(box.inside, "cat-file", "--batch-all-objects", "--batch-check")
        assert "made-up" not in (box.inside / ".git/config").read_text()
        assert not os.listdir(box.inside / ".git/hooks")


async def test_history_of_a_shallow_clone(tmp_path):
    origin = checkout(tmp_path / "origin", {"a": "1"})
    git(origin, "commit", "-q", "--allow-empty", "-m", "Second")
    git(tmp_path, "clone", "-q", "--depth=1", f"file://{origin}", "clone")
    async with opened(tmp_path / "clone", history=True) as box:
        assert git(box.inside, "log", "--format=%s") == "Baseline\nSecond\n"


def test_history_never_comes_from_another_repository(tmp_path):
    private = checkout(tmp_path / "private", {"sub/a": "1"})
    pointer = write(tmp_path / "pointer", {".git": f"gitdir: {private}/.git\n"})
    assert scan(pointer, history=True).head is None
    git(tmp_path, "clone", "-q", "--shared", private, "borrower")
    with pytest.raises(ConfigError, match="borrows objects"):
        scan(tmp_path / "borrower", history=True)
    with pytest.raises(ConfigError, match="subfolder"):
        scan(private / "sub", history=True)
    assert scan(private, history=True).head


def test_reading_a_checkout_runs_nothing_of_it(tmp_path):
    top, marker = checkout(tmp_path / "top", {".gitignore": "*.o\n", "a": "1"}), tmp_path / "ran"
    program = Program(f"#!/bin/sh\ntouch {marker}\n".encode())
    write(top, {"git": program, ".git/hooks/post-index-change": program, "x.o": "", "a": "2"})
    write(top, {".gitattributes": "* filter=x\n"})
    git(top, "config", "core.fsmonitor", top / "git")
    git(top, "config", "filter.x.clean", top / "git")
    assert "a" in scan(top, history=True).files
    assert not marker.exists()
    git(top, "status")
    assert marker.exists()


def test_links_are_copied_not_followed_and_special_files_are_passed_over(tmp_path):
    outside = write(tmp_path / "outside", {"private": "*\n"})
    links = {"folder": Link(str(outside)), ".gitignore": Link(str(outside / "private"))}
    top = write(tmp_path / "top", {**links, "sub/a": ""})
    os.mkfifo(top / "sub/.gitignore")
    baseline = scan(top)
    assert list(baseline.files) == [".gitignore", "folder", "sub/a"]
    assert baseline.links.keys() == links.keys()
    assert baseline.withheld == {"sub/.gitignore": "not a regular file"}


def test_a_link_swapped_in_after_the_walk_is_not_followed(tmp_path, monkeypatch):
    outside = write(tmp_path / "outside", {"a": "private"})
    top = write(tmp_path / "top", {"file": "", "folder/a": "", "pipe": "", "z/kept": ""})
    walk = Selection.walk

    def walk_then_swap(chosen):
        walk(chosen)
        (top / "folder").rename(tmp_path / "moved")
        write(top, {"folder": Link(str(outside)), "file": Link(str(outside / "a")), "pipe": None})
        os.mkfifo(top / "pipe")

    monkeypatch.setattr(Selection, "walk", walk_then_swap)
    baseline = scan(top)
    assert list(baseline.files) == ["z/kept"]
    assert list(baseline.withheld) == ["file", "folder/a", "pipe"]


def test_the_state_folder_never_goes_in(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "my [state]"))
    assert list(scan(write(tmp_path, {"a": "", "my [state]/audit": ""})).files) == ["a"]


def test_limits_refuse_before_anything_is_read(tmp_path, state_folder):
    write(tmp_path, {"a": "", "b": ""})
    with pytest.raises(LimitError, match=r"workspace\.max_files"):
        scan(tmp_path, max_files=1)
    os.truncate(tmp_path / "b", 3 * 2**30)
    with pytest.raises(LimitError, match=r"workspace\.max_size"):
        scan(tmp_path)
    assert not (state_folder / "store").exists()
    assert list(scan(tmp_path, max_files=1, exclude=["b"]).files) == ["a"]


async def test_copy_in_withholds_secrets_too(tmp_path):
    top, inside = write(tmp_path / "top", {"a/b": "1", ".env": "x"}), tmp_path / "inside"
    async with local_guest() as guest:
        await copy_in(guest, top, f"{inside}/folder", configured())
        await copy_in(guest, top / "a/b", f"{inside}/renamed", configured())
        await copy_in(guest, top / ".env", f"{inside}/secret", configured())
    assert read(inside) == {"folder/a/b": b"1", "renamed": b"1"}


@pytest.mark.parametrize(("allowed", "size"), [(4, 2**13), (63, 0)])
def test_ignore_files_that_would_be_compiled_anew_for_each_path_are_refused(
    tmp_path, monkeypatch, allowed, size
):
    monkeypatch.setattr("orchestrator.workspace.inbound.selection.users_ignores", str)
    for level in range(allowed):
        write(tmp_path, {f"{'d/' * level}.gitignore": f"{level}\n{'#' * size}"})
    scan(tmp_path)
    with pytest.raises(LimitError, match="ignore files"):
        scan(write(tmp_path, {f"{'d/' * allowed}.gitignore": f"last\n{'#' * size}"}))


def test_a_git_folder_under_another_name_stays_out_unless_named_or_tracked(tmp_path):
    git(write(tmp_path, {"a": ""}), "init", "-q", "--bare", ".bare")
    baseline = scan(tmp_path)
    assert (list(baseline.files), baseline.folders) == (["a"], [])
    assert list(baseline.withheld) == [".bare"]
    assert ".bare/config" in scan(tmp_path, include=[".bare"]).files
    assert ".bare/config" in scan(checkout(tmp_path, {})).files
