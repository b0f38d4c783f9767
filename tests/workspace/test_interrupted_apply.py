"""However an apply ends, each path is old or new, and after the next command all of them are."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.config.paths import home, runs_folder
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.store import claims
from orchestrator.store.saves import Save
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.delivery import journal, recovery
from orchestrator.workspace.delivery.applied import not_applied
from tests.records.damage import command
from tests.workspace.each_step import NEW, OLD, TEXT, THEIRS, Case, never_applied
from tests.workspace.interruptions import killed, nth, watched
from tests.workspace.saved import edited
from tests.workspace.test_caveats import quick_cli, recorded
from tests.workspace.trees import Link, Program, checkout, git, read, scan, write

pytestmark = pytest.mark.usefixtures("no_fsync")

THREE = dict.fromkeys("abc", TEXT)
EDITED = dict.fromkeys("abc", THEIRS["a"])


def visible(top):
    return {p: v for p, v in read(top).items() if not p.startswith(journal.STAGING_PREFIX)}


def staging(top):
    [found] = top.glob(f"{journal.STAGING_PREFIX}*")
    return found


def halfway(action):
    """Of `a`, `b` and `c`, two are new."""
    assert killed(action, nth(2, "linux_rename"))


@pytest.fixture(scope="module")
def small_process():
    line = [sys.executable, "-m", "tests.workspace.each_step"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(line, **pipes, cwd=Path(__file__).parents[2], text=True) as process:
        yield process


@pytest.fixture
def check(small_process, tmp_path):
    """Runs a function of `each_step` on a new case."""

    def run(*call):
        print(json.dumps([str(home()), str(tmp_path), *call]), file=small_process.stdin, flush=True)
        if failure := json.loads(small_process.stdout.readline()):
            pytest.fail(failure, pytrace=False)

    return run


@pytest.mark.parametrize("sign", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_at_each_step(check, sign):
    check("linux", "kill_the_apply", sign)


@pytest.mark.parametrize("system", ["linux", "posix", "no hard links"])
def test_sigkill_at_each_step(check, system):
    check(system, "kill_the_apply", signal.SIGKILL)


@pytest.mark.parametrize("system", ["linux", "posix"])
def test_a_kill_at_each_step_of_the_recovery(check, system):
    check(system, "kill_the_recovery")


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("system", ["linux", "posix"])
def test_a_failure_at_each_step(tmp_path, monkeypatch, fault, system):
    case = Case(tmp_path, monkeypatch, system)
    for step in itertools.count():
        case.reset()
        when, failed, error = nth(step), [], None

        def fail(*call, when=when, failed=failed):
            if when(*call):
                failed.append(call)
                raise fault

        try:
            with watched(fail):
                case.changes.apply()
        except (OrchestratorError, KeyboardInterrupt) as raised:
            error = raised
        if not failed:
            break
        now = case.files()
        assert now == NEW or (error and now == OLD and not list(case.top.glob(".*")))
        assert now == OLD or not isinstance(error, OrchestratorError)
        recovery.recover()
        if case.changes.applied:
            assert case.files() == NEW
        else:
            case.assert_whole()
    assert step > 40


def test_a_folder_that_cannot_be_moved_is_replaced_all_the_same(tmp_path, monkeypatch):
    """As in an overlay, where it belongs to the image."""
    case = Case(tmp_path, monkeypatch, "posix")

    def overlay(name, arguments):
        if name == "rename" and arguments[0] in ("folder", "x", "empty"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")

    case.reset()
    with watched(overlay):
        case.changes.apply()
    assert case.assert_whole()


def test_each_phase_is_on_the_disk_before_the_next_begins(tmp_path):
    top = write(tmp_path / "top", {"a": "1", "sub/b": "1"})
    changes, steps = edited(top, {"a": "2", "sub/b": "2"}), []

    def note(name, arguments):
        if name == "fsync":
            steps.append(Path(os.readlink(f"/proc/self/fd/{arguments[0]}")).name.split("-")[0])
        elif name == "replace":
            steps.append(Path(arguments[1]).suffix.upper())
        elif name in ("linux_rename", "unlink"):
            steps.append(name.upper())

    with watched(note):
        changes.apply()
    moving, done = steps.index(".MOVING"), steps.index(".DONE")
    assert {"0", "1", ".orchestrator", "top", "applying"} <= set(steps[:moving])
    swaps = ["LINUX_RENAME"] * 2
    assert steps[moving + 1 : done] == ["applying", *swaps, "top", "sub", ".orchestrator"]
    assert steps[done + 1] == "applying" and "UNLINK" not in steps[:done]
    assert steps[-3:] == [".JSON", "workspace", "UNLINK"]


def test_any_command_undoes_it_and_says_so(tmp_path):
    run_id = recorded(write(tmp_path, THREE), EDITED)
    halfway(Changes.load(runs_folder() / run_id).apply)
    assert visible(tmp_path) == EDITED | {"c": TEXT}
    done = quick_cli("runs", "--json")
    assert (done.returncode, read(tmp_path)) == (0, THREE)
    assert done.stderr == f"Undid the interrupted apply of run {run_id} to {tmp_path}.\n"
    assert run_id in done.stdout and "Undid" not in done.stdout

    halfway(Changes.load(runs_folder() / run_id).apply)
    assert quick_cli("rm", run_id).returncode == 0
    assert read(tmp_path) == THREE


def test_the_default_state_folder_is_looked_at_too(tmp_path, monkeypatch):
    monkeypatch.delenv("ORCHESTRATOR_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    top = write(tmp_path / "top", THREE)
    halfway(edited(top, EDITED).apply)
    assert "Undid" in quick_cli("apply", "--help").stderr
    assert read(top) == THREE

    python = [sys.executable, "-X", "importtime", "-m", "orchestrator", "apply", "--help"]
    imports = subprocess.run(python, capture_output=True, text=True, check=True).stderr
    assert "pydantic" not in imports and "orchestrator.workspace" not in imports


@pytest.mark.parametrize("inner", ["", "sub"])
def test_a_run_reads_a_whole_tree(tmp_path, inner):
    top = write(tmp_path / "sub", THREE)
    before = scan(tmp_path / inner).files
    halfway(edited(top, EDITED).apply)
    assert scan(tmp_path / inner).files == before


def test_applying_again_and_to_another_folder(tmp_path):
    top, other = write(tmp_path / "top", THREE), write(tmp_path / "other", THREE)
    changes = edited(top, EDITED)
    halfway(lambda: changes.apply(to=other))
    assert changes.apply(to=other) == ["a", "b", "c"]
    assert (read(top), read(other)) == (THREE, EDITED)


def test_edits_made_after_the_kill_are_kept(tmp_path, caplog):
    changes = edited(write(tmp_path, THREE), EDITED)
    halfway(changes.apply)
    mine = {"b": EDITED["b"] + b"mine\n", "c": TEXT + b"mine\n"}
    write(tmp_path, mine)
    recovery.recover()
    assert visible(tmp_path) == THREE | mine and not changes.applied
    assert "stay as they are: b. Your originals are in" in caplog.text
    assert read(staging(tmp_path)).keys() == {".gitignore", "paths", "1"}
    assert (staging(tmp_path) / "1").read_bytes() == TEXT
    changes.apply()
    assert visible(tmp_path) == EDITED | dict.fromkeys("bc", mine["b"])


def test_files_made_after_the_kill_are_kept(tmp_path):
    changes = edited(write(tmp_path, {"old/a": "1"}), {"old": None, "new/b": "", "z": "z"})
    assert killed(changes.apply, nth(2, "linux_rename"))
    write(tmp_path, {"new/mine": "", "z": "z", "old": None})
    recovery.recover()
    assert visible(tmp_path) == {"new/mine": b"", "z": b"z"}
    assert b"1" in read(staging(tmp_path)).values()


@pytest.mark.parametrize("when", [nth(2, "linux_rename"), nth(0, "unlink")], ids=["old", "new"])
def test_recovery_needs_nothing_from_the_run(tmp_path, when):
    assert killed(edited(write(tmp_path, THREE), EDITED).apply, when)
    finished = visible(tmp_path) == EDITED
    shutil.rmtree(runs_folder())
    claims.sweep(runs_folder())
    recovery.recover()
    assert read(tmp_path) == (EDITED if finished else THREE)
    assert not journal.pending() and not runs_folder().exists()


def test_a_folder_that_has_moved_is_undone_when_it_is_next_used(tmp_path, caplog):
    top = write(tmp_path / "top", THREE)
    halfway(edited(top, EDITED).apply)
    moved = top.rename(tmp_path / "moved")
    for _ in range(2):
        recovery.recover()
    assert caplog.text.count("Cannot undo") == 1 and not top.exists()
    copy = shutil.copytree(moved, tmp_path / "copy")
    assert list(scan(copy).files) == ["a", "b", "c"]
    assert visible(copy) != THREE
    scan(moved)
    assert read(moved) == THREE and not journal.pending()


def test_without_the_originals_applying_again_finishes_it(tmp_path, caplog):
    changes = edited(checkout(tmp_path, THREE), EDITED)
    halfway(changes.apply)
    assert git(tmp_path, "status", "--porcelain") == " M a\n M b\n"
    git(tmp_path, "clean", "-fdx")
    assert changes.apply() == ["c"]
    assert read(tmp_path) == EDITED and "Cannot undo" in caplog.text
    assert not journal.pending()


def test_a_journal_without_originals_goes_with_its_run(tmp_path):
    halfway(edited(write(tmp_path, THREE), EDITED).apply)
    shutil.rmtree(staging(tmp_path))
    scan(tmp_path)
    assert journal.pending()
    shutil.rmtree(runs_folder())
    scan(tmp_path)
    assert not journal.pending()


def test_originals_that_turn_up_do_not_undo_an_apply_that_was_finished_since(tmp_path):
    top = write(tmp_path / "top", THREE)
    changes = edited(top, EDITED)
    halfway(changes.apply)
    place = staging(top)
    away = place.rename(tmp_path / "away")
    changes.apply()
    away.rename(place)
    scan(top)
    assert visible(top) == EDITED


@pytest.mark.parametrize("planted", [b"planted", Link("/etc/passwd"), Program(TEXT)])
@pytest.mark.parametrize("name", ["0", "0.spare"])
def test_only_the_original_is_put_back(tmp_path, name, planted):
    halfway(edited(write(tmp_path, THREE), EDITED).apply)
    write(staging(tmp_path), {"0": None, name: planted, "paths": "0 'elsewhere'\n"})
    recovery.recover()
    assert visible(tmp_path) == THREE | {"a": EDITED["a"]}


def test_recovery_follows_no_link(tmp_path):
    top = write(tmp_path / "top/sub", THREE).parent
    changes = edited(top, {f"sub/{name}": text for name, text in EDITED.items()})
    for victim in (lambda: staging(top), lambda: top / "sub"):
        halfway(changes.apply)
        place = victim()
        outside = place.rename(tmp_path / f"outside{place.name}")
        place.symlink_to(outside)
        before = read(outside)
        recovery.recover()
        assert read(outside) == before
        write(top, {f"sub/{name}": text for name, text in THREE.items()})


def test_a_folder_without_a_journal_is_named_and_never_used(tmp_path, caplog):
    """As the first release left one."""
    changes = edited(write(tmp_path, THREE), EDITED)
    left = ".orchestrator-apply-0123abcd"
    write(tmp_path, {"a": None, f"{left}/old-0": TEXT, f"{left}/paths": "old-0 'a'\n"})
    before = read(checkout(tmp_path, {f"sub/{left}/old-0": ""}))
    assert list(scan(tmp_path, include=["**"]).files) == ["b", "c"]
    assert f"left {left}, which may have the only copy" in caplog.text
    with pytest.raises(OrchestratorError, match=f"conflict in a. An interrupted apply left {left}"):
        changes.apply()
    assert read(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda text: "", "damaged. Delete"),
        (lambda text: text[: len(text) // 2], "damaged. Delete"),
        (lambda text: '{"version": 1}', "damaged. Delete"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "Upgrade"),
    ],
)
def test_a_damaged_journal_is_an_error(tmp_path, damage, why):
    changes = edited(write(tmp_path, THREE), EDITED)
    halfway(changes.apply)
    [file], before = journal.pending(), read(tmp_path)
    file.write_text(damage(file.read_text()))
    answer = command("runs")
    assert answer.code == 3 and str(file) in answer.error and why in answer.error
    for action in (changes.apply, lambda: scan(tmp_path)):
        with pytest.raises(SandboxError, match=why):
            action()
    assert read(tmp_path) == before
    file.unlink()
    changes.apply()
    assert visible(tmp_path) == EDITED


@pytest.mark.parametrize("text", ["", '{"version": 1, "fol', "{}", "[]", '{"version": 1}'])
def test_a_damaged_record_is_an_error(tmp_path, text):
    changes = edited(checkout(tmp_path, THREE), EDITED)
    [run] = runs_folder().iterdir()
    (run / "workspace/applied.json").write_text(text)
    for action in (changes.apply, lambda: changes.apply(branch="fix"), lambda: changes.applied):
        with pytest.raises(SandboxError, match=r"applied\.json.*apply --unverified"):
            action()
    assert read(tmp_path) == THREE and git(tmp_path, "branch") == "* main\n"


def test_a_lost_record_does_not_pass_for_a_run_that_was_never_applied(tmp_path):
    """Or an SDK program that resumes the run would silently get its files, and not the folder."""
    changes = Changes.load(run := runs_folder() / recorded(write(tmp_path, THREE), EDITED))
    save = Save.read(run)
    assert not_applied(save, tmp_path) == ["a", "b", "c"]
    changes.apply()
    assert (not_applied(save, tmp_path), not_applied(save, None)) == ([], ["a", "b", "c"])
    (run / "workspace/applied.json").unlink()
    for action in (lambda: not_applied(save, tmp_path), lambda: changes.applied, changes.apply):
        with pytest.raises(SandboxError, match=r"applied\.json, is missing.*apply --unverified"):
            action()
    assert Changes.load(run, unverified=True).apply() == []
    assert not_applied(save, tmp_path) == []


def test_what_cannot_be_undone_yet_stops_only_work_on_that_folder(tmp_path, caplog):
    top = write(tmp_path / "top", THREE)
    halfway(edited(top, EDITED).apply)

    def read_only(name, _):
        if name == "linux_rename":
            raise OSError(errno.EROFS, "Read-only file system")

    with watched(read_only):
        recovery.recover()
        assert "is unfinished: Read-only file system" in caplog.text
        assert list(scan(write(tmp_path / "other", {"a": ""})).files) == ["a"]
        with pytest.raises(SandboxError, match="is unfinished"):
            scan(top)
    recovery.recover()
    assert read(top) == THREE


def test_a_live_apply_is_left_alone_and_others_wait_for_it(tmp_path, monkeypatch):
    top = write(tmp_path / "sub", THREE)
    first, second = edited(top, EDITED), edited(tmp_path, {"sub/c": TEXT + b"2\n"})
    when, paused, waiting = nth(2, "linux_rename"), threading.Event(), threading.Semaphore(0)
    monkeypatch.setattr(journal.log, "info", lambda text: "Waiting" in text and waiting.release())

    def pause(*step):
        if when(*step):
            paused.set()
            assert waiting.acquire(timeout=60) and waiting.acquire(timeout=60)

    with watched(pause), ThreadPoolExecutor() as threads:
        applying = threads.submit(first.apply)
        assert paused.wait(60)
        recovery.recover()
        assert visible(top) == EDITED | {"c": TEXT}
        others = [threads.submit(second.apply), threads.submit(scan, top)]
        for each in (applying, *others):
            each.result()
    assert read(top) == EDITED | {"c": EDITED["c"] + b"2\n"}


def test_a_branch_is_recorded_if_and_only_if_it_was_made(tmp_path, monkeypatch):
    top, outcomes = checkout(tmp_path / "top", THREE), []
    changes = edited(top, EDITED)
    monkeypatch.setattr("tempfile.tempdir", str(write(tmp_path / "scratch", {})))

    def at(step):
        """Until git writes objects, all is in a scratch folder, as is git's clearing up."""
        begun, when = [], nth(step)

        def is_step(name, arguments):
            if name == "run" and "unpack-objects" in arguments:
                begun.append(name)
            return begun and name in ("run", "replace", "fsync") and when(name, arguments)

        return is_step

    for step in itertools.count():
        if not killed(lambda: changes.apply(branch="fix"), at(step)):
            break
        recovery.recover()
        outcomes.append(bool(git(top, "branch", "--list", "fix")))
        assert changes.applied == outcomes[-1] and not journal.pending()
        if outcomes[-1]:
            assert git(top, "show", "fix:c").encode() == EDITED["c"]
            git(top, "branch", "-D", "fix")
            never_applied(*runs_folder().iterdir())
    assert set(outcomes) == {False, True} and read(top) == THREE
    git(top, "fsck", "--full")
