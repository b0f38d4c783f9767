import hashlib
import json
import os
import shutil
import threading

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from orchestrator.errors import ConfigError, Status
from orchestrator.guard.trail import Head
from orchestrator.records.keys import signing_key
from orchestrator.records.verify import verify
from tests.guard.test_trail import CHANGES, DAMAGE, rechain
from tests.records.damage import command


def state(run):
    return verify(run.folder)[0].by


def rewrite(run, change):
    file = run.folder / "audit.jsonl"
    file.write_bytes(b"".join(change(file.read_bytes().splitlines(keepends=True))))


@pytest.mark.parametrize("ending", ["complete", "crashed"])
def test_any_change_to_the_file_is_caught(run, ending):
    for number in range(3):
        run.trail.record("tool.verdict", n=number, decision="deny")
    if ending == "complete":
        run.finish(Status.DONE)
    run.trail.close()
    honest = (run.folder / "audit.jsonl").read_bytes().splitlines(keepends=True)
    for name, change in (CHANGES | DAMAGE).items():
        rewrite(run, lambda _: rechain(honest))  # by itself that changes nothing
        assert state(run) == ending
        rewrite(run, change)
        assert state(run) == "tampered", name


@pytest.mark.parametrize("forgery", ["removed", "edited", "signed by another key"])
def test_a_finished_trail_cannot_be_cut_to_look_crashed(run, forgery):
    run.finish(Status.DONE)
    rewrite(run, lambda lines: lines[:1])
    file = run.folder / "audit.head"
    wanted = Head(run.id, 1, hashlib.sha256((run.folder / "audit.jsonl").read_bytes()).hexdigest())
    forged = wanted.signed(Ed25519PrivateKey.generate().sign)
    if forgery == "edited":
        forged = forged.splitlines(keepends=True)[0] + file.read_bytes().splitlines()[1]
    file.write_bytes(forged)
    if forgery == "removed":
        file.unlink()
    assert state(run) == "tampered"

    file.write_bytes(wanted.signed(signing_key().sign))  # only the key is missing from the forgery
    assert state(run) == "crashed"


class Death(BaseException):
    pass


@pytest.mark.parametrize(
    ("fatal_write", "part_written", "events"), [(1, 0, 1), (2, 0, 1), (2, 40, 1), (3, 0, 2)]
)
def test_a_crash_at_any_point_of_a_write_is_honest(
    run, monkeypatch, fatal_write, part_written, events
):
    real, writes = os.pwrite, []

    def die(descriptor, data, offset):
        writes.append(data)
        if len(writes) == fatal_write:
            real(descriptor, data[:part_written], offset)
            raise Death
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", die)
    with pytest.raises(Death):
        run.trail.record("tool.verdict", decision="deny")
    run.trail.close()
    assert (state(run), verify(run.folder)[1].events) == ("crashed", events)

    rewrite(run, lambda lines: rechain([lines[0], lines[0]]))  # not the announced event
    assert state(run) == "tampered"


def test_a_trail_can_be_verified_while_it_grows(run):
    writer = threading.Thread(target=lambda: [run.trail.record("x") for _ in range(300)])
    writer.start()
    states = {state(run)}
    while writer.is_alive():
        states.add(state(run))
    assert states == {"running"}


def test_a_trail_from_a_newer_release_is_refused_and_not_called_forged(run):
    (run.folder / "audit.head").write_bytes(Head(run.id, v=2).signed(signing_key().sign))
    with pytest.raises(ConfigError, match="newer release"):
        state(run)


def test_the_store_catches_a_rollback_to_a_head_that_was_copied_earlier(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "early")
    run.finish(Status.DONE)
    shutil.copytree(tmp_path / "early", run.folder, dirs_exist_ok=True)
    assert state(run) == "crashed"  # the files alone cannot tell
    done = command("audit", "verify", run.id)
    assert (done.code, "rolled back" in done.out) == (1, True)


def test_another_runs_trail_cannot_stand_in(run, store, ada):
    other = store.begin(ada)
    other.finish(Status.DONE)
    assert verify(other.folder, run=run.id)[0].by == "tampered"


def test_another_machine_needs_only_the_folder_and_the_public_key(run, tmp_path, monkeypatch):
    run.finish(Status.DONE)
    copy, key = shutil.copytree(run.folder, tmp_path / "copy"), tmp_path / "host.pem"
    key.write_text(command("audit", "key").out)
    assert "PRIVATE" not in key.read_text()
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "elsewhere"))

    keyless = command("audit", "verify", copy)
    assert (keyless.code, "--key" in keyless.error) == (2, True)
    intact = command("audit", "verify", copy, "--key", key, "--json")
    assert (intact.code, json.loads(intact.out)["state"]) == (0, "complete")
    file = copy / "audit.jsonl"
    file.write_text(file.read_text().replace("Fix the bug", "Fix the bag"))
    edited = command("audit", "verify", file, "--key", key)
    assert (edited.code, edited.out[:8]) == (1, "TAMPERED")
