"""Records that the first release wrote. Later releases must read them: never regenerate these."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from orchestrator.config.records import RecordsSettings
from orchestrator.errors import Status
from orchestrator.records.keys import read_public_key
from orchestrator.records.runs import RunStore
from orchestrator.records.verify import read_events, verify

FIXTURE = Path(__file__).parent / "version_1"


def test_the_database_is_migrated_and_its_trail_verifies(state_folder, ada):
    with closing(sqlite3.connect(state_folder / "records.db")) as database:
        database.executescript((FIXTURE / "records.sql").read_text())
    store = RunStore(RecordsSettings())
    (record,) = store.list()
    assert (record.status, record.principal, record.cost_usd) == (Status.DONE, ada, 0.25)
    assert (record.prompt, record.changed_files) == ("Fix the café's bug", ["cart.py"])

    shutil.copytree(FIXTURE, record.folder)
    assert store.latest(ada, session_id="session-1") == record
    key = read_public_key(FIXTURE / "public.pem")
    verdict, _ = verify(record.folder, key, run=record.id, last_hash=record.audit_hash)
    assert verdict.by == "complete"
    kinds = [event["kind"] for event in read_events(record.folder)]
    assert kinds == ["run.started", "tool.verdict", "run.ended"]


def test_its_runs_in_another_database_are_no_loss(state_folder):
    """It kept no note of which databases it had used."""
    with closing(sqlite3.connect(state_folder / "records.db")) as database:
        database.executescript((FIXTURE / "records.sql").read_text())
    shutil.copytree(FIXTURE, state_folder / "runs" / ("f" * 16))
    assert len(RunStore(RecordsSettings()).list()) == 1


def test_the_manual_is_enough_to_write_a_verifier():
    statement, signature = (FIXTURE / "audit.head").read_bytes().splitlines(keepends=True)
    signed = b"sandbox-orchestrator audit head\n" + statement
    read_public_key(FIXTURE / "public.pem").verify(bytes.fromhex(signature.decode()), signed)
    last = "0" * 64
    for line in (FIXTURE / "audit.jsonl").read_bytes().splitlines(keepends=True):
        assert json.loads(line)["prev"] == last
        last = hashlib.sha256(line).hexdigest()
    assert json.loads(statement)["hash"] == last
