import errno
import hashlib
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.config.policy import PolicySettings
from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, LimitError, SandboxError, Status
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.records.runs import RunStore
from orchestrator.records.verify import read_events, verify


def state(run):
    return verify(run.folder)[0].by


def test_an_event_is_in_the_file_and_chained_when_record_returns(run):
    run.trail.record("agent.result", source="container", subtype="success")
    first, second = (run.folder / "audit.jsonl").read_bytes().splitlines(keepends=True)
    event = json.loads(second)
    del event["time"]
    assert event == {
        "v": 1,
        "seq": 2,
        "run": run.id,
        "principal": {"user": "ada", "tenant": "acme"},
        "kind": "agent.result",
        "source": "container",
        "data": {"subtype": "success"},
        "prev": hashlib.sha256(first).hexdigest(),
    }


def test_only_the_owner_can_read_the_records(run, state_folder):
    files = [*run.folder.iterdir(), state_folder / "keys/audit.pem", state_folder / "records.db"]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_threads_write_one_chain_and_the_callback_sees_it_in_order(store, ada):
    shipped = []
    run = store.begin(ada, on_event=shipped.append)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: run.trail.record("tick", n=n), range(200)))
    run.finish(Status.DONE)
    assert state(run) == "complete"
    assert len(shipped) == 202
    assert shipped == list(read_events(run.folder))


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_failing_callback_is_reported_and_stops_nothing(store, ada, caplog, error):
    def fail(event):
        raise error

    run = store.begin(ada, on_event=fail)
    run.finish(Status.DONE)
    assert state(run) == "complete"
    assert error.__name__ in caplog.text


def test_no_secret_reaches_any_record(store, ada, state_folder, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-made-up-SECRET")
    redact = PolicySettings(redact={"values": ["value-SECRET"], "patterns": ["[0-9]+SECRET"]})
    known = "sk-made-up-SECRET value-SECRET 42SECRET public"
    shipped = []
    run = store.begin(ada, prompt=known, on_event=shipped.append, redactor=Redactor(redact))
    run.trail.conceal("later-SECRET")
    text = f"{known} later-SECRET"
    run.trail.record("x", nested={text: [text]}, error=ValueError(text))
    for padding in range(16_340, 16_380, 3):  # the cut falls inside the secret
        run.trail.record("x", long="." * padding + "later-SECRET" * 9)
    run.update(prompt=text, session_id=text)
    run.finish(Status.FAILED, error=text, result=text, changed_files=[text])

    stored = b"".join(file.read_bytes() for file in state_folder.rglob("*") if file.is_file())
    for kept in (stored, json.dumps(shipped).encode()):
        assert b"[redacted] [redacted] [redacted] public" in kept
        assert b"SECRET" not in kept
        assert b".lat" not in kept


def deep(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize(
    "flood",
    [
        lambda: "🙂" * 5_000_000,
        lambda: [""] * 1_000_000,
        lambda: {f"{n}" * 1000: n for n in range(1000)},
        lambda: deep(5000),
    ],
)
def test_a_huge_field_is_cut_and_marked_and_spares_the_others(run, flood):
    run.trail.record("tool.verdict", input={"junk": flood()}, decision="deny")
    *_, event = read_events(run.folder)
    assert (run.folder / "audit.jsonl").stat().st_size < 400_000
    assert (event["cut"], event["data"]["decision"]) == (["input"], "deny")


def test_a_long_argument_does_not_hide_the_next(run):
    run.trail.record("tool.verdict", input={"description": "x" * 10**6, "command": "rm -rf ."})
    *_, event = read_events(run.folder)
    assert event["data"]["input"]["command"] == "rm -rf ."
    assert event["data"]["input"]["description"].endswith("more characters]")


def test_values_that_json_cannot_hold_are_kept_as_text(run):
    run.trail.record("x", kind=float("nan"), big=2**70, odd="\0\ud800\n")
    *_, event = read_events(run.folder)
    assert event["data"] == {"kind": "nan", "big": str(2**70), "odd": "\0\ud800\n"}


def test_a_full_trail_refuses_events_and_still_ends_properly(ada):
    run = RunStore(RecordsSettings(audit_size="16k")).begin(ada)
    run.trail.record("x", text="x" * 9000)
    for text in ("x" * 9000, "small"):
        with pytest.raises(SandboxError, match=r"records\.audit_size") as refusal:
            run.trail.record("x", text=text)
        assert isinstance(refusal.value, LimitError)
    run.finish(refusal.value.status)
    *_, last = read_events(run.folder)
    assert (last["seq"], last["data"]["unrecorded"]) == (3, 2)
    assert (last["data"]["status"], state(run)) == ("limit_reached", "complete")


def test_a_write_that_fails_halfway_is_an_error_and_leaves_a_sound_trail(run, monkeypatch):
    real = os.pwrite

    def fill_the_disk(descriptor, data, offset):
        if b"doomed" not in data:
            return real(descriptor, data, offset)
        real(descriptor, data[:-9], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", fill_the_disk)
    with pytest.raises(SandboxError, match="No space left"):
        run.trail.record("doomed", text="x" * 1000)
    run.finish(Status.SANDBOX_FAILED)
    assert state(run) == "complete"
    assert [event["kind"] for event in read_events(run.folder)] == ["run.started", "run.ended"]


def test_a_run_that_cannot_begin_leaves_no_folder(store, ada, run, state_folder):
    (state_folder / "keys/audit.pem").write_text("damaged")
    with pytest.raises(ConfigError, match="not an Ed25519"):
        store.begin(ada)
    assert list(run.folder.parent.iterdir()) == [run.folder]


def test_a_trail_that_was_removed_takes_no_events(run):
    shutil.rmtree(run.folder)
    with pytest.raises(SandboxError, match="was removed"):
        run.trail.record("x")


def test_nothing_follows_the_end(run, store):
    run.finish(Status.DONE)
    run.finish(Status.FAILED)
    with pytest.raises(SandboxError, match="has ended"):
        run.trail.record("x")
    assert (state(run), store.find(run.id).status) == ("complete", Status.DONE)
