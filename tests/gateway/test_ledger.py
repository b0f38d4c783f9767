"""The ledger between processes, on SQLite and on a real PostgreSQL server."""

import multiprocessing
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from orchestrator.config.budget import Budget
from orchestrator.config.records import RecordsSettings
from orchestrator.guard.model.caps import Need
from orchestrator.principal import Principal
from orchestrator.records import ledger as ledger_module
from orchestrator.records.caps import accounts_for, cap_on
from orchestrator.records.database import open_database
from orchestrator.records.ledger import Ledger, Reservation
from tests.support.postgres import postgres_server

CAP = 1_000_000
BUDGET = Budget(tenant_usd_per_day=1)
NOON = datetime(2030, 1, 31, 12, tzinfo=UTC)
processes = multiprocessing.get_context("forkserver")  # so these are imported once
processes.set_forkserver_preload([__name__, "alembic.command", "sqlalchemy.dialects.postgresql"])


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgres").new_database()


def opened(url):
    return Ledger(open_database(RecordsSettings(url=url)))


def reserve(ledger, need, owed=0, user="ada", now=NOON, budget=BUDGET):
    accounts = accounts_for(budget, "run", Principal(user=user, tenant="acme"), now)
    caps = [cap for account in accounts if (cap := cap_on(account, budget))]
    return ledger.reserve(accounts, caps, need, owed)


def tenant(ledger):
    (found,) = (b for b in ledger.balances(["2030-01-31"]) if b.account.scope == "tenant")
    return found.spent, found.reserved


def race(home, url, start, results):
    """Three threads spend until the money is gone, and report what they spent and ever saw."""
    os.environ["ORCHESTRATOR_HOME"] = str(home)
    ledger = opened(url)

    def spend(seed):
        spent, highest, chance = 0, 0, random.Random(seed)
        need = Need(1000, 5000, 20_000)
        while getattr(made := reserve(ledger, need, user=f"u{seed}"), "by", None) != "spent":
            if isinstance(made, Reservation):
                highest = max(highest, sum(tenant(ledger)))
                cost = chance.choice([made.amount, made.amount // 2])
                ledger.settle(made, cost)
                spent += cost
        return spent, highest

    start.wait(120)
    with ThreadPoolExecutor(3) as threads:
        results.put(list(threads.map(spend, range(3))))


def test_four_processes_racing_on_one_cap_never_pass_it(state_folder, url):
    start, results = processes.Barrier(4), processes.Queue()
    arguments = [state_folder, url, start, results]
    racers = [processes.Process(target=race, args=arguments) for _ in range(4)]
    for racer in racers:
        racer.start()
    reports = [report for _ in racers for report in results.get(timeout=150)]
    for racer in racers:
        racer.join()
    total = sum(spent for spent, _ in reports)
    assert CAP - 1000 < total <= CAP
    assert max(highest for _, highest in reports) <= CAP
    assert tenant(opened(url)) == (total, 0)


def crash(home, url):
    os.environ["ORCHESTRATOR_HOME"] = str(home)
    ledger_module.LEASE = timedelta(0)
    reserve(opened(url), Need(1, CAP, CAP), owed=1234)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_process_is_charged_what_it_owed_and_its_room_comes_back(state_folder, url):
    crasher = processes.Process(target=crash, args=[state_folder, url])
    crasher.start()
    crasher.join()
    ledger, need = opened(url), Need(1, 1000, CAP)
    assert tenant(ledger) == (0, CAP)
    assert reserve(ledger, need).by == "reserved"
    assert reserve(ledger, need).amount == CAP - 1234

    assert reserve(ledger, need).by == "reserved"  # a living process's reservation stays
    assert tenant(ledger) == (1234, CAP - 1234)


def test_a_late_settlement_replaces_the_charge_for_abandonment(url, monkeypatch):
    monkeypatch.setattr(ledger_module, "LEASE", timedelta(seconds=-1))
    ledger = opened(url)
    made = reserve(ledger, Need(1, 1, 5000), owed=1000)
    assert ledger.renew(made, 3000)
    ledger.collect_abandoned()
    assert tenant(ledger) == (3000, 0)
    assert not ledger.renew(made, 4000)
    ledger.settle(made, 700)
    assert tenant(ledger) == (700, 0)


def test_a_new_day_has_new_money_until_the_months_is_gone(url):
    ledger, budget = opened(url), Budget(user_usd_per_day=1, user_usd_per_month=1.5)
    granted = []
    for days in (-2, -2, -1, 0, 1):
        outcome = reserve(ledger, Need(1, 1, 9 * CAP), now=NOON + timedelta(days), budget=budget)
        if isinstance(outcome, Reservation):
            ledger.settle(outcome, outcome.amount)
        granted.append(outcome.amount if isinstance(outcome, Reservation) else outcome.mend)
    assert granted == [CAP, "user_usd_per_day", CAP // 2, "user_usd_per_month", CAP]
