"""`RunReader` gives the answers of `RunStore`, and leaves to it all that is out of the ordinary."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from orchestrator.config.records import RecordsSettings
from orchestrator.errors import OrchestratorError, Status
from orchestrator.principal import Principal
from orchestrator.records import database, schema
from orchestrator.records.attempts import Race
from orchestrator.records.reader import RunReader
from orchestrator.records.runs import RunStore
from tests.records.damage import HARM, close_databases

ODD = "NUL \0, a lone \udcff, 🙂"
WITNESS = "witness/default.json"


@pytest.fixture
def ids(store, ada, run):
    """A run that is going on, one with every column filled, and one with as few as can be."""
    full = store.begin(ada, workspace=ODD, prompt=ODD, parent=run.id)
    full.update(session_id=ODD)
    ending = {"cost_usd": 0.123456789, "changed_files": [ODD], "patch_sha256": "0" * 64}
    full.finish(Status.FAILED, error=ODD, result=ODD, **ending)
    bare = store.begin(Principal(user="bob"))
    bare.finish(Status.DONE)
    close_databases()
    return run.id, full.id, bare.id


def answers(kind, ids):
    """What each question returns or raises, in a process that has just begun."""
    filters = [{}, {"limit": 2}, {"user": "bob"}, {"user": "ada", "tenant": "acme"}]
    filters += [{"status": status} for status in (Status.RUNNING, Status.CRASHED)]
    questions = [lambda store, given=given: store.list(**given) for given in filters]
    questions += [lambda store, name=name: store.find(name) for name in ["last", "0" * 16, *ids]]
    found = []
    for question in questions:
        try:
            found.append(question(kind(RecordsSettings())))
        except OrchestratorError as error:
            found.append((type(error), str(error)))
        close_databases()
    return found


def sql(statement):
    def change(home):
        with closing(sqlite3.connect(home / "records.db")) as connection:
            connection.executescript(statement)

    return change


def noted(**fields):
    def change(home):
        (home / WITNESS).write_text(json.dumps(json.loads((home / WITNESS).read_text()) | fields))

    return change


UNUSUAL = {
    "an older copy": sql("UPDATE run_homes SET writes = writes - 1"),
    "another folder's": sql("UPDATE run_homes SET id = 'other' WHERE id != ''"),
    "a row lost": sql("DELETE FROM runs WHERE user_name = 'bob'"),
    "spending lost": sql("UPDATE run_homes SET spent = 1"),
    "a newer schema": sql("UPDATE orchestrator_version SET version_num = '9999'"),
    "broken JSON": sql("UPDATE runs SET prompt = '{'"),
    "a crash": sql("UPDATE runs SET status = 'running'"),
    "the newest is another host's": lambda home: sql(
        "UPDATE runs SET home = 'other', id = 'abc' WHERE user_name = 'bob'"
    )(home),
    "a rebuild": noted(rebuilding=True),
    "a newer witness": noted(version=2),
    "a strange witness": noted(more=1),
    **{
        f"{name} {how}": lambda home, name=name, harm=harm: harm(home / name)
        for name in ("records.db", WITNESS)
        for how, harm in HARM.items()
    },
}


def test_a_sound_store_gives_the_same_answers_and_is_never_opened(ids, monkeypatch, state_folder):
    sql("UPDATE runs SET home = NULL WHERE user_name = 'bob'")(state_folder)  # an earlier release's
    Race(list(ids), ids[1]).write(state_folder / "runs" / ids[2])
    with database.open_database(RecordsSettings()).connect() as connection:
        assert None not in connection.execute(schema.runs.select().filter_by(id=ids[1])).one()
    expected = answers(RunStore, ids)
    assert [record.id for record in expected[0]] == list(reversed(ids))
    monkeypatch.delattr(database, "open_database")
    assert answers(RunReader, ids) == expected


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
def test_what_is_out_of_the_ordinary_gets_the_stores_own_answer(ids, state_folder, change):
    change(state_folder)
    first = answers(RunReader, ids)  # first, or the store would have mended what it can
    assert first == answers(RunStore, ids)


def test_the_log_of_an_emptied_file_is_kept_for_its_repair(store, run, state_folder, monkeypatch):
    copy = shutil.copytree(state_folder, state_folder.with_name(f"{state_folder.name}-copy"))
    log = (copy / "records.db-wal").read_bytes()
    HARM["emptied"](copy / "records.db")
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(copy))
    with pytest.raises(OrchestratorError, match="is empty or missing"):
        RunReader(RecordsSettings()).list()
    assert (copy / "records.db-wal").read_bytes() == log != b""


def test_a_database_that_is_named_is_read_in_place_of_the_folders_own(ids, tmp_path):
    assert RunReader(RecordsSettings(url=f"sqlite:///{tmp_path}/other.db")).list() == []
