"""Ordinary use, a full disk and a power cut are not damage."""

import errno
import os
import shutil

import pytest
import sqlalchemy as sa

from orchestrator import Changes, SandboxConfig
from orchestrator.errors import SandboxError, Status
from orchestrator.records import spending
from orchestrator.records.runs import RunStore
from orchestrator.store.saves import Save
from tests.records.damage import HARM, close_databases, command, spent
from tests.records.test_rebuild import a_run, ask, begin, everyone, listed


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def saved(run):
    (run.folder / "workspace").mkdir()
    Save(run.folder, left_out={"big": "too large"}).write()
    run.trail.record("workspace.saved")
    return run


@pytest.mark.parametrize("second", ["a copy", "a copy on another host", "a guest"])
def test_state_folders_that_share_a_database_leave_each_others_runs_alone(
    state_folder, tmp_path, monkeypatch, second
):
    """A guest uses the default database of the first. A machine's image copies even its inodes."""
    file = state_folder / "records.db" if second == "a guest" else tmp_path / "shared.db"
    monkeypatch.setenv("ORCHESTRATOR_RECORDS_URL", f"sqlite:///{file}")
    own, other = a_run(1), tmp_path / "other"
    with monkeypatch.context() as elsewhere:
        if second == "a copy":
            shutil.copytree(state_folder, other)
        if second == "a copy on another host":
            elsewhere.setattr("socket.gethostname", lambda: "elsewhere")
        else:
            elsewhere.setenv("ORCHESTRATOR_HOME", str(other))
        live = begin()
    if second == "a copy on another host":
        live.folder.rename(other)
    assert listed() == {own.id: "done", live.id: "running"}
    store = RunStore(SandboxConfig.load().records)
    assert (store.find("last").id, store.sweep(), command("rebuild").code) == (own.id, 0, 0)
    live.trail.close()
    shutil.rmtree(own.folder)
    assert command("show", "last").says_what_to_do


def test_a_write_is_on_the_disk_before_it_is_witnessed():
    with a_run(1).database.connect() as connection:
        assert connection.scalar(sa.text("PRAGMA synchronous")) == 2  # FULL


def test_a_write_stands_though_the_witness_cannot_note_it(state_folder, monkeypatch):
    a_run(1)
    write, noted = os.pwrite, (state_folder / "witness/default.json").read_bytes()
    with monkeypatch.context() as full:
        full.setattr(os, "pwrite", lambda *a: (full_disk if b"writes" in a[1] else write)(*a))
        run = a_run(2)
    assert (state_folder / "witness/default.json").read_bytes() == noted
    assert (command("show", run.id).code, spent()) == (0, everyone(3))


def test_rm_frees_a_full_disk_and_still_leaves_its_note(state_folder, monkeypatch):
    ask(run := saved(begin()), 1)
    run.finish(Status.DONE)
    write, bulk = spending.replace_durably, run.folder / "workspace"
    monkeypatch.setattr(
        spending, "replace_durably", lambda *a: (full_disk if bulk.exists() else write)(*a)
    )
    assert command("rm", run.id).code == 0
    close_databases()
    (state_folder / "records.db").unlink()
    assert (command("rebuild").code, spent()) == (0, everyone(1))


def test_a_run_that_is_being_removed_is_not_damaged(monkeypatch):
    run, forget, meanwhile = a_run(1), spending.forget, []
    monkeypatch.setattr(
        spending, "forget", lambda *a: (meanwhile.append(command("runs")), forget(*a))
    )
    RunStore(SandboxConfig.load().records).remove(run.id)
    assert [(each.code, run.id in each.out) for each in meanwhile] == [(0, True)]


@pytest.mark.parametrize("behind", ["audit.head", "audit.jsonl"])
def test_the_work_of_a_run_outlives_a_power_cut(behind, caplog):
    """The disk got one of the trail's files later than the other."""
    run = saved(begin())
    flushed = (run.folder / behind).read_bytes()
    ask(run, 1)
    run.trail.close()
    (run.folder / behind).write_bytes(flushed)
    assert command("diff", run.id).says_what_to_do  # the machine has been up since
    for file in run.folder.glob("audit.*"):
        os.utime(file, (0, 0))
    assert [command(word, run.id).code for word in ("diff", "show", "apply")] == [0, 0, 0]
    assert Changes.load(run.folder).left_out and "power cut" in caplog.text
    assert (command("runs").code, command("audit", "verify", run.id).code) == (0, 1)
    assert command("audit", "show", run.id).says_what_to_do
    HARM["emptied"](run.folder / "audit.jsonl")
    os.utime(run.folder / "audit.jsonl", (0, 0))
    (run.folder / "workspace/claim").touch()
    (run.folder / "workspace/save.json").unlink()
    assert "is missing" in command("apply", run.id).error


def test_a_power_cut_excuses_no_run_that_ended():
    (run := saved(begin())).finish(Status.DONE)
    HARM["halved"](run.folder / "audit.jsonl")
    for file in run.folder.glob("audit.*"):
        os.utime(file, (0, 0))
    with pytest.raises(SandboxError, match="does not verify"):
        Changes.load(run.folder)


@pytest.mark.parametrize("has_a_key", [False, True])
def test_a_copy_of_a_run_folder_loads_on_another_host(tmp_path, monkeypatch, caplog, has_a_key):
    (run := saved(begin())).finish(Status.DONE)
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    assert Changes.load(copy).left_out and not caplog.text
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("ORCHESTRATOR_HOME", str(tmp_path / "other"))
        if has_a_key:
            a_run(1)
        assert Changes.load(copy).left_out and "not verified" in caplog.text
    HARM["halved"](copy / "audit.jsonl")
    with pytest.raises(SandboxError, match="does not verify"):
        Changes.load(copy)


def test_a_run_reached_through_a_link_is_no_copy(state_folder, tmp_path):
    (run := saved(begin())).finish(Status.DONE)
    for file in run.folder.glob("audit.*"):
        file.unlink()
    (tmp_path / "link").symlink_to(state_folder)
    with pytest.raises(SandboxError, match="does not verify"):
        Changes.load(tmp_path / "link/runs" / run.id)
