"""A database that has lost something shuts the caps, and `rebuild` opens them on the true sums."""

import json
import shutil
import sys
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import psycopg
import pytest

from orchestrator import Principal, SandboxConfig
from orchestrator.config.budget import Budget
from orchestrator.errors import SandboxError, Status
from orchestrator.guard.model.caps import MICRO, Need
from orchestrator.records import rebuild
from orchestrator.records.caps import accounts_for, cap_on
from orchestrator.records.ledger import Ledger
from orchestrator.records.runs import RunStore
from orchestrator.run.doctor import setup
from tests.records.damage import HARM, close_databases, command, spent
from tests.support.postgres import postgres_server

BUDGET = Budget(user_usd_per_month=100, group="team")


def begin():
    return RunStore(SandboxConfig.load().records).begin(Principal(user="ada"), group="team")


def ask(run, usd, *, answered=True, numbers=count(1)):  # noqa: B008
    """One model request, recorded as the gateway does. It reserves twice what it costs."""
    accounts = accounts_for(BUDGET, run.id, run.principal, datetime.now(UTC))
    caps = [cap for account in accounts if (cap := cap_on(account, BUDGET))]
    ledger, number = Ledger(run.database), next(numbers)
    hold = ledger.reserve(accounts, caps, Need(1, 1, 2 * usd * MICRO), MICRO)
    run.trail.record("model.request", request=number, decision="allow", reserved_usd=2 * usd)

    def answer():
        ledger.settle(hold, usd * MICRO)
        run.trail.record("model.reply", request=number, cost_usd=usd)

    return answer() if answered else answer


def a_run(usd):
    ask(run := begin(), usd)
    run.finish(Status.DONE, cost_usd=usd)
    return run


def everyone(usd):
    return dict.fromkeys(["user", "tenant", "group"], usd)


def listed():
    return {row["run_id"]: row["status"] for row in json.loads(command("runs", "--json").out)}


def is_shut():
    with pytest.raises(SandboxError, match="orchestrator rebuild"):
        begin()
    return command("spend").says_what_to_do and command("runs").says_what_to_do


class Sqlite:
    def __init__(self, home):
        self.file = home / "records.db"

    def copy(self):
        close_databases()
        return self.file.read_bytes()

    def put_back(self, copy):
        close_databases()
        self.file.write_bytes(copy)

    def empty(self):
        self.put_back(b"")


class Postgres:
    def __init__(self, server):
        self.server, self.url = server, server.new_database()
        self.name = self.url.rpartition("/")[2]

    def copy(self):
        self._do(f"CREATE DATABASE {self.name}_copy TEMPLATE {self.name}")
        return f"{self.name}_copy"

    def put_back(self, copy):
        self._do(f"DROP DATABASE {self.name} WITH (FORCE)")
        self._do(f"CREATE DATABASE {self.name} TEMPLATE {copy}")

    def empty(self):
        self.put_back("template0")

    def _do(self, statement):
        close_databases()
        with psycopg.connect(self.server.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


@pytest.fixture(scope="module")
def server():
    with postgres_server() as started:
        yield started


@pytest.fixture
def postgres(server, monkeypatch):
    database = Postgres(server)
    monkeypatch.setenv("ORCHESTRATOR_RECORDS_URL", database.url)
    yield database
    close_databases()


@pytest.fixture
def sqlite(state_folder):
    return Sqlite(state_folder)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue(request.param)


def test_an_older_copy_is_noticed_and_only_what_it_lacks_is_added(database):
    first, removed, second = a_run(1), a_run(2), begin()
    ask(second, 4)
    answer = ask(second, 8, answered=False)
    second.database.dispose()
    copy = database.copy()  # in the middle of a run, and of a request
    answer()
    second.finish(Status.DONE)
    third = a_run(16)
    assert command("rm", removed.id).code == 0
    second.database.dispose()
    database.put_back(copy)
    assert is_shut()
    for recovered in ("2 runs and $24.00", "0 runs and $0.00"):
        answer = command("rebuild")
        assert (answer.code, recovered in answer.out) == (0, True), answer
        assert spent() == everyone(31)
    assert listed() == dict.fromkeys([first.id, second.id, third.id], "done")
    assert {row["reserved_usd"] for row in json.loads(command("spend", "--json").out)} == {0}


def test_a_run_that_is_going_cannot_spend_from_an_older_copy(sqlite):
    run, copy = begin(), sqlite.copy()
    ask(run, 1)
    run.database.dispose()
    sqlite.put_back(copy)
    with pytest.raises(SandboxError, match="has lost"):
        ask(run, 1)
    assert "still running" in command("rebuild").error
    run.trail.close()
    assert (command("rebuild").code, spent()) == (0, everyone(1))


def test_a_log_left_beside_an_older_copy_does_not_hide_it(sqlite):
    a_run(1)
    copy = sqlite.copy()
    a_run(2)
    close_databases()
    run = begin()  # its log has today's count of writes, and no page of the ledger
    run.trail.close()
    log = Path(f"{sqlite.file}-wal").read_bytes()
    sqlite.put_back(copy)
    Path(f"{sqlite.file}-wal").write_bytes(log)
    assert command("spend").says_what_to_do
    assert is_shut()  # SQLite has now folded the log in
    assert (command("rebuild").code, spent()) == (0, everyone(3))


def test_removed_and_crashed_runs_and_open_requests_still_count(database):
    command("rm", a_run(1).id)
    ask(crashed := begin(), 2)
    ask(crashed, 4, answered=False)
    crashed.trail.close()
    database.empty()
    assert is_shut()
    answer = command("rebuild")
    assert (answer.code, "request open" in answer.out) == (0, True)
    assert (spent(), listed()) == (everyone(1 + 2 + 8), {crashed.id: "crashed"})


def test_a_run_that_the_older_copy_knows_as_crashed_is_not_charged_again(sqlite):
    ask(crashed := begin(), 1)
    ask(crashed, 2, answered=False)
    crashed.trail.close()
    assert listed() == {crashed.id: "crashed"}
    copy = sqlite.copy()
    a_run(4)
    sqlite.put_back(copy)
    assert (command("rebuild").code, spent()) == (0, everyone(5))


@pytest.mark.parametrize("loss", ["folder", "trail", "note", "note deleted"])
def test_what_cannot_be_recovered_keeps_the_caps_shut_until_it_is_written_off(
    sqlite, state_folder, loss
):
    a_run(1)
    lost = a_run(2)
    if loss == "folder":
        shutil.rmtree(lost.folder)
    elif loss == "trail":
        HARM["emptied"](lost.folder / "audit.jsonl")
    else:
        command("rm", lost.id)
        HARM["halved" if loss == "note" else "deleted"](state_folder / f"removed/{lost.id}.json")
    sqlite.put_back(damaged := sqlite.copy()[:5000])
    for _ in range(2):
        answer = command("rebuild")
        assert ("--accept-loss" in answer.error, "$2.00 that" in answer.out) == (True, True)
        assert is_shut()
    assert command("rebuild", "--accept-loss").code == 0
    assert spent() == everyone(1)
    assert [file.read_bytes() for file in state_folder.glob("damaged/*/records.db")] == [damaged]
    a_run(4)


def test_a_charge_that_waits_for_the_operator_is_not_called_lost_as_well(sqlite):
    HARM["emptied"](a_run(1).folder / "audit.head")
    shutil.rmtree(a_run(2).folder)
    sqlite.empty()
    assert "$2.00 that the ledger had counted" in command("rebuild").out
    assert (command("rebuild", "--accept-loss").code, spent()) == (0, everyone(1))


def test_with_no_witness_the_folders_and_the_notes_of_rm_speak(sqlite, state_folder):
    run = a_run(1)
    for _ in range(2):
        sqlite.empty()
        shutil.rmtree(state_folder / "witness")
        assert is_shut()
        assert (command("rebuild").code, command("rebuild", "--accept-loss").code) == (3, 0)
        assert spent() == everyone(1)
        command("rm", run.id)


def test_a_new_database_and_a_moved_state_folder_are_no_loss(server, state_folder, monkeypatch):
    run = a_run(1)
    with monkeypatch.context() as changed:
        changed.setenv("ORCHESTRATOR_RECORDS_URL", server.new_database())
        assert (listed(), spent()) == ({}, {})
        a_run(2)
    close_databases()
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(state_folder.rename(f"{state_folder}-moved")))
    assert (listed(), spent()) == ({run.id: "done"}, everyone(1))


def test_each_host_of_a_shared_database_brings_back_its_own_part(postgres, tmp_path, monkeypatch):
    def on(host):
        monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / host))

    for host, usd in ("a", 1), ("b", 2), ("a", 4):
        on(host)
        a_run(usd)
    assert (len(listed()), command("show", "last").code, spent()) == (3, 0, everyone(7))
    postgres.empty()
    assert "other hosts have yet to rebuild" in command("rebuild").out
    assert is_shut()
    on("b")
    assert is_shut()
    assert command("rebuild").code == 0
    on("a")
    assert (command("rebuild").code, len(listed()), spent()) == (0, 3, everyone(7))


def test_a_rebuild_may_be_killed_on_its_way(sqlite, state_folder, tmp_path):
    """A kill leaves the files as they are. So they are copied at each line that has changed one."""
    runs = {a_run(1).id: "done", a_run(2).id: "done"}
    sqlite.put_back(damaged := sqlite.copy()[:5000])
    left = {}

    def trace(frame, event, _):
        if event == "line":
            files = [*state_folder.glob("records.db*"), *state_folder.glob("witness/*")]
            moment = (*map(Path.read_bytes, sorted(files)), *state_folder.glob("damaged/**/*"))
            if moment not in left:
                left[moment] = shutil.copytree(state_folder, tmp_path / str(len(left)))
        return trace if frame.f_code.co_filename == rebuild.__file__ else None

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        assert command("rebuild").code == 0
    finally:
        sys.settrace(usual)
    assert len(left) > 8
    for copy in left.values():
        close_databases()
        shutil.rmtree(state_folder)
        copy.rename(state_folder)
        assert command("spend").says_what_to_do or spent() == everyone(3)
        assert (command("rebuild").code, listed(), spent()) == (0, runs, everyone(3))
        assert damaged in [f.read_bytes() for f in state_folder.glob("damaged/*/records.db")]


@pytest.mark.parametrize("harm", HARM)
async def test_a_lost_key_is_replaced_only_when_asked_and_old_trails_verify(state_folder, harm):
    old, key = a_run(1), command("audit", "key").out
    HARM[harm](state_folder / "keys/audit.pem")
    with pytest.raises(Exception, match="Restore it"):
        begin()
    assert (await setup.records(SandboxConfig())).status == "fail"
    assert "key is lost" in command("rebuild").out
    assert command("audit", "key").says_what_to_do
    assert command("rebuild", "--accept-loss").code == 0
    assert (await setup.records(SandboxConfig())).status == "pass"
    assert command("audit", "key").out not in ("", key)
    assert [command("audit", "verify", run.id).code for run in (old, a_run(1))] == [0, 0]


def test_a_trail_that_says_saved_needs_its_save():
    run = begin()
    assert command("apply", run.id).code == 0
    run.trail.record("workspace.saved")
    run.trail.close()
    assert command("apply", run.id, "--unverified").says_what_to_do
