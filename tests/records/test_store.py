"""The same tests on SQLite and on a real PostgreSQL server."""

import json
import multiprocessing
import os
import subprocess
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from orchestrator.config.records import RecordsSettings
from orchestrator.errors import ConfigError, SandboxError, Status
from orchestrator.principal import Principal
from orchestrator.records import ledger_schema, runs, schema
from orchestrator.records.database import open_database
from orchestrator.records.layout import VERSION_TABLE
from orchestrator.records.runs import RunStore
from orchestrator.records.verify import verify
from tests.records.damage import close_databases, command
from tests.support.postgres import postgres_server

HOST_PROGRAM = """
import sys
from orchestrator.config import SandboxConfig
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore
run = RunStore(SandboxConfig.load().records).begin(Principal(user="worker"))
print("alembic" in sys.modules, flush=True)
input()
"""


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def settings(request, monkeypatch):
    if request.param == "sqlite":
        return RecordsSettings()
    url = request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("ORCHESTRATOR_RECORDS_URL", url)
    return RecordsSettings(url=url)


@pytest.fixture
def store(settings):
    yield RunStore(settings)
    close_databases()


def test_a_run_comes_back_as_it_was_stored(store, ada):
    odd = "NUL \0, a lone \udcff, 🙂"
    before = datetime.now(UTC)
    run = store.begin(ada, workspace=odd, prompt=odd, parent="0" * 16)
    assert store.find(run.id).status is Status.RUNNING
    run.finish(Status.FAILED, error=odd, result=odd, cost_usd=0.123456789, changed_files=[odd])
    record = store.find("last")
    assert (record.id, record.folder, record.principal) == (run.id, run.folder, ada)
    assert (record.status, record.cost_usd, record.parent) == (Status.FAILED, 0.123456789, "0" * 16)
    assert {record.workspace, record.prompt, record.error, record.result} == {odd}
    assert record.changed_files == [odd]
    assert before <= record.started_at <= record.ended_at <= datetime.now(UTC)


def test_a_run_is_found_by_a_unique_prefix(store, ada, monkeypatch):
    with pytest.raises(ConfigError, match="no runs yet"):
        store.find("last")
    ids = iter(["ab00000000000000", "abffffffffffffff", "ac00000000000000"])
    monkeypatch.setattr(runs, "secrets", SimpleNamespace(token_hex=lambda _: next(ids)))
    for _ in range(3):
        store.begin(ada).finish(Status.DONE)
    assert [store.find(name).id[:3] for name in ("ab0", "abf", "ac")] == ["ab0", "abf", "ac0"]
    with pytest.raises(ConfigError, match="several"):
        store.find("ab")
    for name in ("", "%", "a_", "../keys", "ad", "\0"):
        with pytest.raises(ConfigError, match="no run"):
            store.find(name)


def test_a_session_leads_only_its_owner_to_its_run(store, ada, run):
    run.update(session_id="first")
    run.update(session_id="second")
    run.update(session_id="second")
    store.begin(ada).finish(Status.DONE)  # newer, but it has no session
    assert store.latest(ada).session_id == "second"
    assert store.latest(ada, session_id="first").id == run.id
    assert store.latest(ada, workspace="/srv/shop").id == run.id
    assert store.latest(ada, workspace="/srv/other") is None
    assert store.latest(ada, session_id="third") is None
    for user, tenant in [("eve", "acme"), ("ada", "other"), ("ada", None)]:
        assert store.latest(Principal(user=user, tenant=tenant), session_id="first") is None


def test_runs_are_listed_newest_first_and_filtered(store, run):
    other = store.begin(Principal(user="bob"))
    other.finish(Status.DONE)

    def ids(**wanted):
        return [record.id for record in store.list(**wanted)]

    assert ids() == [other.id, run.id]
    assert ids(limit=1) == ids(user="bob") == ids(status=Status.DONE) == [other.id]
    assert ids(tenant="acme") == [run.id]


def test_only_a_run_that_has_ended_can_be_removed(store, run):
    with pytest.raises(ConfigError, match="still running"):
        store.remove(run.id)
    run.finish(Status.DONE)
    store.remove(run.id)
    assert (store.list(), run.folder.exists()) == ([], False)


def test_a_run_whose_process_is_killed_shows_as_crashed(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOST_PROGRAM], **pipes) as process:
        assert process.stdout.readline() == "False\n"  # a migrated database needs no Alembic
        assert store.find("last").status is Status.RUNNING
        process.kill()
    (record,) = store.list(status=Status.CRASHED)
    assert verify(record.folder)[0].by == "crashed"


def test_another_hosts_run_is_listed_but_neither_last_nor_called_crashed(
    store, settings, ada, tmp_path, monkeypatch
):
    if settings.url is None:
        settings = RecordsSettings(url=f"sqlite:///{tmp_path}/shared.db")
        store = RunStore(settings)
    own = store.begin(ada)
    own.finish(Status.DONE)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("ORCHESTRATOR_HOME", str(tmp_path / "other"))
        foreign = RunStore(settings).begin(ada)
        foreign.trail.close()
    assert store.find("last").id == own.id
    assert store.find(foreign.id).status is Status.RUNNING
    with pytest.raises(ConfigError, match="It ran on"):
        store.find(foreign.id).require_folder()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_start_together_share_one_migration_and_one_key(settings, ada):
    def work():
        together.wait()
        store = RunStore(settings)
        for _ in range(10):
            store.begin(ada).finish(Status.DONE)
            store.list()

    forks = multiprocessing.get_context("fork")
    together, processes = forks.Barrier(4), [forks.Process(target=work) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    records = RunStore(settings).list(status=Status.DONE)
    assert [verify(each.folder)[0].by for each in records] == ["complete"] * 40


def test_the_migrations_make_the_tables_that_the_code_uses(store, settings):
    assert ledger_schema.metadata is schema.metadata
    with open_database(settings).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []


def test_a_database_from_a_newer_release_is_refused(store, settings):
    with open_database(settings).begin() as connection:
        connection.execute(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    close_databases()
    done = command("runs")
    assert (done.code, "newer release" in done.error) == (2, True)


def test_no_error_shows_the_password(postgres):
    server = f"127.0.0.1:{postgres.port}"
    for url, fault in [
        (f"postgresql://tester:hunter2@{server}/postgres", SandboxError),
        (f"postgres://tester@{server}/postgres?password=hunter2", SandboxError),
        (f"postgresql://tester:a@hunter2@{server}/postgres", (ConfigError, SandboxError)),
        (f"mysql://tester:hunter2@{server}/postgres", ConfigError),
        ("hunter2", ConfigError),
        ("sqlite:///hunter2.db", ConfigError),
    ]:
        settings = RecordsSettings(url=url)
        with pytest.raises(fault, match=r"records\.url") as refusal:
            open_database(settings)
        assert "hunter2" not in f"{refusal.value} {settings!r} {settings.model_dump_json()}"


def test_a_damaged_database_is_a_clear_error(state_folder):
    (state_folder / "records.db").write_bytes(os.urandom(4096))
    with pytest.raises(SandboxError, match=r"records\.db failed: file is not a database"):
        open_database(RecordsSettings())


def test_the_commands_print_agent_text_as_text(ada):
    run = RunStore(RecordsSettings()).begin(ada, prompt="Fix\x1b[2J it")
    call = {"tool": "Bash", "input": {"command": "ls\n\x1b[2J"}, "decision": "deny"}
    run.trail.record("tool.verdict", source="container", **call, reason="Not today.")
    run.finish(Status.DONE, result="ok\nStatus     \x1b[2Jforged", cost_usd=0.5)
    listing, shown, trail = (command(*args).out for args in (["runs"], ["show"], ["audit", "show"]))
    assert "\x1b" not in listing + shown + trail
    assert listing.splitlines()[1].split()[3:] == (
        r"done ada (acme) $0.5000 0 Fix\x1b[2J it".split()  # noqa: SIM905
    )
    assert [line for line in shown.splitlines() if line.startswith("Status")] == ["Status     done"]
    assert r"container  tool.verdict  deny      Bash ls\n\x1b[2J  [Not today.]" in trail
    assert json.loads(command("show", run.id[:6], "--json").out)["prompt"] == "Fix\x1b[2J it"
