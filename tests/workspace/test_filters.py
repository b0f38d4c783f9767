"""A branch holds what git's filters would store, and only filters that the user chose run."""

import hashlib
import os
import sys

import pytest

from orchestrator.errors import ConfigError
from tests.workspace.checkouts import ROT13, every_object, my_git, repository, rot13, subjects
from tests.workspace.saved import edited
from tests.workspace.trees import Link, Program, opened, read, write

pytestmark = pytest.mark.usefixtures("home", "no_fsync")

RULES = "vault/* filter=crypt\n"
FILES = {".gitattributes": RULES, "vault/key": "first secret\n", "plain": "1\n"}
CRYPT = {"filter.crypt.clean": ROT13, "filter.crypt.smudge": ROT13}
EDIT = {"vault/key": "second secret\n"}


def refused(top, changes, why, **options):
    before = every_object(top)
    with pytest.raises(ConfigError, match=why):
        changes.apply(branch="fix", **options)
    assert every_object(top) == before
    assert not my_git(top, "for-each-ref", "refs/heads/fix")


def committed(top, changes, **options):
    changes.apply(branch="fix", **options)
    assert my_git(top, "cat-file", "blob", "fix:vault/key") == rot13(EDIT["vault/key"])
    assert b"secret" not in every_object(top)


@pytest.mark.parametrize("scope", ["--global", "--system"])
def test_a_filter_of_the_users_own_runs(tmp_path, scope):
    top = repository(tmp_path, FILES, CRYPT, scope)
    committed(top, edited(top, {**EDIT, "vault/new": "a new secret\n"}))
    assert len(subjects(top)) == 1


def test_uncommitted_edits_are_filtered_too_in_a_subfolder(tmp_path):
    top = write(repository(tmp_path, FILES, CRYPT, "--global"), {"vault/key": "draft secret\n"})
    committed(top, edited(top / "vault", {"key": EDIT["vault/key"]}))
    assert my_git(top, "cat-file", "blob", "fix~:vault/key") == rot13("draft secret\n")


@pytest.mark.parametrize("place", ["local", "include", "worktree", "override", "global include"])
def test_a_filter_from_the_repository_needs_the_flag(tmp_path, place):
    top, marker = repository(tmp_path / "top", FILES, CRYPT, "--global"), tmp_path / "ran"
    if place != "override":
        my_git(top, "config", "--global", "--remove-section", "filter.crypt")
    where = ["--local"]
    if place == "worktree":
        my_git(top, "config", "extensions.worktreeConfig", "true")
        where = ["--worktree"]
    elif "include" in place:
        my_git(
            top,
            "config",
            "--global" if "global" in place else "--local",
            "include.path",
            top / "more",
        )
        where = ["--file", "more"]
    my_git(top, "config", *where, "filter.crypt.clean", f"touch {marker}; {ROT13}")
    changes = edited(top, EDIT)
    refused(top, changes, "vault/key needs the git filter 'crypt'.*touch .*--trust-filters")
    assert not marker.exists()
    committed(top, changes, trust_filters=True)
    assert marker.exists()


def test_the_refusal_shows_every_command_that_the_flag_would_run(tmp_path):
    padding = {f"filter.other.a{number}": "" for number in range(20)}
    files = FILES | {".gitattributes": f"{RULES}zebra filter=other\n"}
    top = repository(tmp_path, files, CRYPT | padding | {"filter.other.clean": "tac"})
    for edits in (EDIT | {"zebra": ""}, {"zebra": ""}):
        refused(top, edited(top, edits), r"filter.other.clean \(tac\).*--trust-filters")


def test_no_flag_is_needed_for_other_files_or_for_a_copy_of_the_users_filter(tmp_path):
    top = repository(tmp_path, FILES, CRYPT)
    assert edited(top, {"plain": "2\n"}).apply(branch="other") == ["plain"]
    for key, value in CRYPT.items():
        my_git(top, "config", "--global", key, value)
    committed(top, edited(top, EDIT))


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        (["--remove-section", "filter.crypt"], "not set up here"),
        (["filter.crypt.clean", "exit 1"], "cannot add.*filter"),
        (["filter.crypt.clean", "no-such-program"], "cannot add.*no-such-program"),
        (["filter.crypt.process", "true"], "cannot add"),
        (["filter.crypt.process", ""], "not set up here"),
        (["filter.crypt.clean", ""], "not set up here"),
    ],
)
def test_a_missing_or_failing_filter_never_leaves_clear_text(tmp_path, setting, why):
    top = repository(tmp_path, FILES, CRYPT)
    my_git(top, "config", *setting)
    refused(top, edited(top, EDIT), why, trust_filters=True)


OFF = {
    "emptied": {".gitattributes": ""},
    "deleted": {".gitattributes": None},
    "overruled": {"vault/.gitattributes": "* -filter\n"},
    "by a macro": {".gitattributes": f"[attr]x !filter\n{RULES}key x\n"},
    "by a link": {"vault/.gitattributes": Link("* -filter")},
}


@pytest.mark.parametrize("how", OFF)
def test_the_sandbox_cannot_switch_a_filter_off(tmp_path, how):
    top = repository(tmp_path, FILES, CRYPT, "--global")
    changes = edited(top, EDIT | OFF[how])
    refused(top, changes, "filter for .*vault/key.* the run's own", include_held=True)
    committed(top, changes)


def test_nor_by_rules_that_have_since_been_applied_to_the_folder(tmp_path):
    top = repository(tmp_path, {"vault/key": "first secret\n"}, CRYPT, "--global")
    changes = edited(write(top, {".gitattributes": RULES}), EDIT | OFF["emptied"])
    changes.apply(include_held=True)
    refused(top, changes, "filter for vault/key has changed since the run began")


def test_nor_by_rules_that_an_earlier_run_left(tmp_path):
    top = write(repository(tmp_path, FILES, CRYPT, "--global"), OFF["emptied"])
    refused(top, edited(top, EDIT), "not the one in the commit")


def test_the_sandbox_cannot_switch_a_filter_on(tmp_path):
    top, marker = repository(tmp_path / "top", FILES, CRYPT, "--global"), tmp_path / "ran"
    my_git(top, "config", "--global", "filter.other.clean", f"touch {marker}; cat")
    changes = edited(top, {".gitattributes": f"{RULES}plain filter=other\n", "plain": "2\n"})
    refused(top, changes, "filter for plain", include_held=True, trust_filters=True)
    changes.apply(branch="fix")
    assert not marker.exists()
    changes.apply(include_held=True)
    my_git(top, "add", "plain")
    assert marker.exists()


@pytest.mark.parametrize("trusted", [False, True])
def test_a_filter_never_starts_among_the_sandboxs_files(tmp_path, monkeypatch, trusted):
    library, marker = tmp_path / "library", tmp_path / "ran"
    write(library, {"tidy.py": "import sys; sys.stdout.write(sys.stdin.read().upper())"})
    monkeypatch.setenv("PYTHONPATH", str(library))
    settings = {"filter.tidy.clean": f"{sys.executable} -m tidy"}
    top = repository(
        tmp_path / "top", {".gitattributes": "*.py filter=tidy\n"}, settings, "--global"
    )
    changes = edited(top, {"tidy.py": f"open({str(marker)!r}, 'w')"})
    changes.apply(branch="fix", trust_filters=trusted)
    assert my_git(top, "cat-file", "blob", "fix:tidy.py").startswith(b"OPEN(")
    assert not marker.exists()
    changes.apply()
    my_git(top, "add", "tidy.py")
    assert marker.exists()


def test_a_trusted_filter_finds_the_users_script_and_key(tmp_path):
    script = '#!/bin/sh\nexec tr a-z "$(cat "$(git rev-parse --git-dir)/key")"\n'
    top = repository(tmp_path, {**FILES, "bin/crypt": Program(script.encode())}, CRYPT)
    my_git(write(top, {".git/key": "n-za-m"}), "config", "filter.crypt.clean", "bin/crypt")
    changes = edited(top, {**EDIT, "bin/crypt": Program(b"#!/bin/sh\ncat\n")})
    committed(top, changes, trust_filters=True)


def test_a_users_filter_that_runs_git_obeys_nothing_of_the_repository(tmp_path):
    top, marker = repository(tmp_path / "top", FILES, CRYPT, "--global"), tmp_path / "ran"
    my_git(top, "config", "--global", "filter.crypt.clean", f"git status >&2; {ROT13}")
    my_git(top, "config", "core.fsmonitor", f"touch {marker}; false")
    committed(top, edited(top, EDIT))
    assert not marker.exists()
    my_git(top, "config", "--global", "filter.crypt.clean", ROT13)
    my_git(top, "status")
    assert marker.exists()


def test_a_filter_that_does_nothing_without_the_repositorys_key_is_noticed(tmp_path):
    command = f"if git config crypt.key >&2; then {ROT13}; else cat; fi"
    my_git(tmp_path, "config", "--global", "filter.crypt.clean", command)
    my_git(tmp_path, "config", "--global", "filter.crypt.smudge", command)
    top = repository(tmp_path, FILES, {"crypt.key": "13"})
    changes = edited(top, EDIT)
    refused(top, changes, "left vault/key as it is.*--trust-filters")
    committed(top, changes, trust_filters=True)


def test_a_filter_that_only_tidies_may_find_nothing_to_do(tmp_path):
    settings = {"filter.crypt.clean": "tr -d '#'", "filter.crypt.smudge": "cat"}
    top = write(repository(tmp_path, FILES, settings, "--global"), {"vault/key": "draft\n"})
    assert edited(top, EDIT).apply(branch="fix") == ["vault/key"]


def test_what_a_filter_keeps_in_the_repository_is_not_thrown_away(tmp_path):
    top = repository(tmp_path, FILES, CRYPT, "--global")
    keeping = f'tee "$(git rev-parse --git-dir)/kept" | {ROT13}'
    my_git(top, "config", "--global", "filter.crypt.clean", keeping)
    changes = edited(top, EDIT)
    refused(top, changes, "keeps data in .git, at kept.*--trust-filters")
    committed(top, changes, trust_filters=True)
    assert (top / ".git/kept").exists()


@pytest.mark.parametrize(
    ("command", "name"), [('true "%f"', "$(touch ran).x"), ("true %f", "-o.x")]
)
def test_a_files_name_is_not_a_command(tmp_path, command, name):
    settings = {"filter.crypt.clean": f"{command}; {ROT13}"}
    top = repository(tmp_path, {".gitattributes": "*.x filter=crypt\n"}, settings, "--global")
    refused(top, edited(top, {name: "secret"}), "option or a command")
    assert edited(top, {"café 1.x": "secret"}).apply(branch="fix")


def test_nor_is_it_split_into_arguments(tmp_path):
    settings = {"filter.crypt.clean": "printf '[%%s]' '%f'"}  # these quotes undo git's own
    top = repository(tmp_path, {".gitattributes": "*.x filter=crypt\n"}, settings, "--global")
    refused(top, edited(top, {"a --load=b.x": "1"}), "option or a command")
    edited(top, {"a.x": "1"}).apply(branch="fix")
    assert my_git(top, "cat-file", "blob", "fix:a.x") == b"[a.x]"


async def test_with_history_the_stored_form_is_not_filtered_again(tmp_path):
    top = repository(tmp_path, FILES, CRYPT, "--global")
    my_git(write(top, {"vault/key": "a later secret\n"}), "commit", "-qam", "Second")
    async with opened(top, history=True) as box:
        assert read(box.inside)["vault/key"] == b"a later secret\n"
        my_git(box.inside, "checkout", "HEAD~2", "--", "vault/key")
        refused(top, await box.save(), "took vault/key from the history")
        committed(top, await box.save(EDIT))


def test_a_change_to_attributes_under_another_name_is_held(tmp_path):
    top = repository(tmp_path, {"one": "", "two": "", "three": ""}, {"core.attributesFile": "one"})
    write(top, {".git/info/attributes": Link("../../two")})
    changes = edited(top, dict.fromkeys(["one", "two", "three"], "* -filter\n"))
    assert list(changes.held) == ["one", "two"]


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_git_lfs_stores_a_pointer_and_keeps_the_file_for_a_push(tmp_path, scope):
    my_git(tmp_path, "init", "-q", "-b", "main")
    my_git(tmp_path, "lfs", "install", *([scope] if scope == "--local" else ["--skip-repo"]))
    top = repository(tmp_path, {".gitattributes": "*.bin filter=lfs -text\n", "a.bin": b"small"})
    data = os.urandom(100_000)
    changes = edited(top, {"a.bin": data})
    if scope == "--local":
        refused(top, changes, "--trust-filters")
    changes.apply(branch="fix", trust_filters=scope == "--local")
    assert len(subjects(top)) == 1
    assert hashlib.sha256(data).hexdigest().encode() in my_git(top, "cat-file", "blob", "fix:a.bin")
    assert data[:64] not in every_object(top)
    my_git(top, "checkout", "-q", "fix")
    assert (top / "a.bin").read_bytes() == data


def test_git_lfs_takes_no_program_or_place_from_the_repository(tmp_path):
    my_git(tmp_path, "lfs", "install", "--skip-repo")
    top = repository(tmp_path / "top", {".gitattributes": "*.bin filter=lfs -text\n"})
    changes = edited(top, {"a.bin": b"data"})
    for key in ("lfs.extension.x.clean", "lfs.storage"):
        my_git(top, "config", key, "elsewhere")
        refused(top, changes, f"{key}.*--trust-filters")
        my_git(top, "config", "--unset", key)
    refused(write(top, {".git/lfs": Link(str(tmp_path))}), changes, "links in .git/lfs")
    assert changes.apply(to=write(top, {".git/lfs": None}), branch="fix") == ["a.bin"]
