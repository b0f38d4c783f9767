"""Each file that real runs leave is emptied, halved and deleted, and every command is asked again.

A command must give the answer that it gave on intact state, or fail and say what to do.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator import Changes, Principal, SandboxConfig, sdk
from orchestrator.agent.history import transcripts
from orchestrator.backends.docker import gc
from orchestrator.errors import OrchestratorError, Status
from orchestrator.guard.model.caps import Need
from orchestrator.records.caps import accounts_for, cap_on
from orchestrator.records.ledger import Ledger
from orchestrator.records.runs import RunStore
from orchestrator.run import plan, resuming
from orchestrator.store.saves import Save
from orchestrator.testing import ScriptedModel
from orchestrator.workspace.inbound import loading
from orchestrator.workspace.inbound.source import Source
from tests.records.damage import HARM, Answer, close_databases, command, spent
from tests.support.agents import bash

pytestmark = pytest.mark.engine

SETTINGS = "[budget]\nuser_usd_per_month = 50\n[workspace]\nsave_every = 1\nartifacts = ['*.log']\n"
SCRIPTS = {
    "Amend-it": [
        bash("echo two >> notes; echo built > out.log; mkdir .vscode; >.vscode/a"),
        "One",
        bash("echo three >> notes"),
        "Two",
    ],
    "Hang-up": [bash("echo half > crashed; sleep 600")],
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A state folder with a run of each kind. The last one is killed, and leaves a log behind."""
    top = tmp_path_factory.mktemp("damage") / "live"
    home, project, tasks = top / "state", top / "project", top / "tasks.jsonl"
    project.mkdir(parents=True)
    (project / "notes").write_text("one\n")
    (top / "settings.toml").write_text(SETTINGS)
    tasks.write_text('{"id": "a", "prompt": "Batch"}\n')
    with ScriptedModel(["Hi"], branches=SCRIPTS) as model:
        variables = model.environment | {
            "ORCHESTRATOR_HOME": str(home),
            "ORCHESTRATOR_CONFIG": str(top / "settings.toml"),
        }
        runs = {}

        def do(*arguments):
            with mock.patch.dict(os.environ, variables):
                assert command(*arguments).code == 0
            close_databases()

        def newest():
            return next((f.name for f in home.glob("runs/*") if f.name not in runs.values()), "")

        for name, arguments in {
            "removed": ["run", "Hello"],
            "batch": ["batch", tasks, "--budget", 40],
            "exec": ["exec", "--", "touch", "made"],
            "applied": ["run", "Amend-it", "--workspace", project],
            "resumed": ["resume", "last", "More"],
        }.items():
            do(*arguments)
            runs[name] = newest()
        do("apply", runs["applied"])
        do("rm", runs.pop("removed"))
        (project / "out.log").unlink()  # the user has undone this, and that must stand
        (project / "other").write_text("so that the next run has a baseline of its own\n")
        crash = [sys.executable, "-m", "orchestrator", "run", "Hang-up", "--workspace", project]
        with subprocess.Popen(crash, env=os.environ | variables, stdin=subprocess.DEVNULL) as host:
            try:
                while not ((save := Save.read(home / "runs" / newest())) and save.changes):
                    assert host.poll() is None
                    time.sleep(0.1)
            finally:
                host.kill()
        runs["crashed"] = newest()
        intact = shutil.copytree(top, top.with_name("intact"))
        places = {"top": top, "home": home, "intact": intact, "tasks": tasks}
        yield SimpleNamespace(**places, runs=runs, variables=variables, expected={}, money=None)


@pytest.fixture
def state(made, monkeypatch):
    async def nothing(*_):  # the engine is shared with other tests, and holds no stored file
        return []

    monkeypatch.setattr(gc, "collect", nothing)
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    restore(made)
    if made.money is None:
        made.money = spent()
        restore(made)
    yield made
    close_databases()


def restore(state):
    close_databases()
    shutil.rmtree(state.top)
    shutil.copytree(state.intact, state.top)


def call(function, *arguments):
    try:
        return Answer(0, repr(function(*arguments)))
    except OrchestratorError as error:
        return Answer(error.status.exit_code, "", str(error))


def what_resume_loads(run):
    """`resume` up to the sandbox: the hash of all that it would send there."""
    config, sent = SandboxConfig.load(), hashlib.sha256()
    source = Source.saved(plan._parent(plan.RunRequest(config, resume=run)).folder, config)
    talk = SimpleNamespace(send=sent.update, take=bytes)
    talk.say = lambda message: sent.update(repr(message).encode())
    changed = {path: new for path, (_, new) in source.earlier.changes.items() if new}
    loading.send(talk, source.earlier.content, source.baseline, source.baseline.files | changed)
    source.release()
    return sent.hexdigest()


def conversation_of(run):
    record = RunStore(SandboxConfig.load().records).find(run)
    conversation = transcripts.read(record.folder, record.session_id) if record.session_id else {}
    resumed = resuming.resume(record, conversation, instead=None, files_came=True, foreign=())
    return hashlib.sha256(repr(resumed).encode()).hexdigest()


def room_for_a_new_run():
    """`run` up to the sandbox, and then its first request: all the room that the cap has."""
    config, user = SandboxConfig.load(), Principal.local()
    run = RunStore(config.records).begin(user)
    accounts = accounts_for(config.budget, run.id, user, datetime.now(UTC))
    caps = [cap for account in accounts if (cap := cap_on(account, config.budget))]
    hold = Ledger(run.database).reserve(accounts, caps, Need(1, 1, 10**9), 0)
    run.finish(Status.DONE)
    return hold.amount


def loaded(folder):
    changes = Changes.load(folder)
    copies = {name: copy.read_bytes() for name, copy in changes.artifacts.items()}
    return changes.files, dict(changes.held), changes.applied, copies


def about_run(state, name):
    run = state.runs[name]
    for words in ("show", "diff --include-held", "report -o -", "audit verify", "audit show"):
        yield words, command(*words.split(), run)
    yield "resume", call(what_resume_loads, run)
    yield "the conversation", call(conversation_of, run)
    yield "Changes.load", call(loaded, state.home / "runs" / run)
    shutil.rmtree(project := state.top / "project")
    shutil.copytree(state.intact / "project", project)
    answer = command("apply", run, "--to", project)
    yield "apply", answer._replace(out=answer.out + (project / "notes").read_text())


def answers(state, names):
    found = {
        words: command(*words.split())
        for words in ("runs --json", "show last --json", "spend --groups", "spend", "audit key")
    }
    found["batch"] = command("batch", state.tasks, "--budget", 40)
    found["report on the batch"] = command(
        "report", state.tasks.with_suffix(".results.jsonl"), "-o-"
    )
    for name in names:
        found |= {f"{words} {name}": answer for words, answer in about_run(state, name)}
    found["gc"] = command("gc")._replace(out="")  # a damaged leftover frees fewer bytes
    found["run"] = call(room_for_a_new_run)
    return found


def concerned(state, path):
    """The runs to ask about. A run's file matters to it and to those that resume it."""
    for name, run in state.runs.items():
        if run in path.parts:
            return [name, "resumed"] if name == "applied" else [name]
    return ["resumed", "crashed"] if "store" in path.parts else ["crashed"]


def stored_files(state):
    paths = (file.relative_to(state.home) for file in state.home.rglob("*") if file.is_file())
    return sorted(paths)


def wrong_answers(state, path, harm):
    names, expected, money = tuple(concerned(state, path)), state.expected, state.money
    if names not in expected:
        restore(state)
        expected[names] = answers(state, names)
        assert [each for each in expected[names].items() if each[1].code] == []
    restore(state)
    harm(state.home / path)
    for question, answer in answers(state, names).items():
        # The receipt of a run that resumes a removed one says so. The rest of its report stands.
        page, _, receipt = answer.out.partition('id="receipt"')
        if "1 removed run" in receipt and expected[names][question].out.startswith(page):
            continue
        if answer != expected[names][question] and not answer.says_what_to_do:
            yield f"{path}: {question}: {answer}"
    if command("spend").code:  # nothing but the database and its witness stop it
        if (answer := command("rebuild")).code and not answer.says_what_to_do:
            yield f"{path}: rebuild: {answer}"
        command("rebuild", "--accept-loss")
    if (now := spent()) != money:
        yield f"{path}: {money} became {now}"
    # Nothing was swept away because of the damage: with the file back, all is there.
    if path.parts[0] == "runs":
        command("rm", state.runs["exec" if "exec" not in names else "batch"])
        source = state.intact / "state" / path
        (shutil.copytree if source.is_dir() else shutil.copy)(source, state.home / path)
        for name in names:
            if call(what_resume_loads, state.runs[name]) != expected[names][f"resume {name}"]:
                yield f"{path}: gc or rm took what the {name} run needs"


@pytest.mark.parametrize("harm", HARM)
def test_no_damaged_file_gives_a_wrong_answer(state, harm):
    files = stored_files(state)
    names = {path.name for path in files} | {path.suffix for path in files}
    assert names >= {"records.db-wal", "audit.pem", "claim", "applied.json", "out.log", ".idx"}
    assert names >= {"transcript.jsonl", "transcript.end"}
    if harm != "deleted":
        files = [path for path in files if (state.home / path).stat().st_size]
    wrong = [line for path in files for line in wrong_answers(state, path, HARM[harm])]
    assert not wrong, "\n".join(line[:400] for line in wrong)


def test_nor_does_a_run_folder_that_is_gone(state):
    folders = [folder.relative_to(state.home) for folder in state.home.glob("runs/*")]
    assert [line for f in folders for line in wrong_answers(state, f, shutil.rmtree)] == []
    restore(state)
    [session] = {each.session_id for each in sdk.list_sessions() if each.first_prompt == "Amend-it"}
    shutil.rmtree(state.home / "runs" / state.runs["resumed"])
    assert call(sdk.get_session_messages, session).says_what_to_do  # an older copy is no answer


def test_a_crashed_run_is_listed_with_the_files_that_it_saved(state):
    [crashed] = json.loads(command("runs", "--status", "crashed", "--json").out)
    assert crashed["changed_files"] == ["crashed"]
    assert "Changed    crashed" in command("show", crashed["run_id"]).out


def test_a_rebuilt_store_gives_the_same_answers(state):
    def facts():
        rows = json.loads(command("runs", "--json").out)
        return spent(), [row | {"started_at": 0, "ended_at": bool(row["ended_at"])} for row in rows]

    before = facts()
    close_databases()
    (state.home / "records.db").write_bytes(b"")
    assert command("runs").says_what_to_do
    assert command("rebuild").code == 0
    assert facts() == before
    assert before[0].keys() == {"user", "tenant", "group"}


def test_changes_that_the_trail_does_not_vouch_for_need_a_flag(state):
    run, target = state.runs["resumed"], state.top / "project"
    save = state.home / "runs" / run / "workspace/save.json"
    record = json.loads(save.read_text())
    del record["changes"][".vscode/a"], record["held"][".vscode/a"]  # the default patch is the same
    save.write_text(json.dumps(record))
    assert "not those that its trail sealed" in command("apply", run).error
    assert "Do not apply" in command("report", run, "-o-").out
    assert "not those that its trail sealed" in command("resume", run, "Go on").error
    assert (target / "notes").read_text() == "one\ntwo\n"
    assert "+three" in command("diff", run, "--unverified").out
    assert command("apply", run, "--unverified", "--to", target).code == 0
    assert (target / "notes").read_text() == "one\ntwo\nthree\n"


@pytest.mark.parametrize("harm", HARM)
def test_a_batch_keeps_its_cap_when_its_results_are_damaged(state, harm):
    results, group = state.tasks.with_suffix(".results.jsonl"), spent()["group"]
    HARM[harm](results)
    assert command("report", results).code != 0
    answer = command("batch", state.tasks, "--budget", group)
    if harm == "deleted":  # which is how one asks for the tasks to run again
        assert (answer.code, "budget_reached" in answer.out) == (4, True)
        assert len(json.loads(command("spend", "--groups", "--json").out)) == 1
    else:
        assert answer.says_what_to_do
    assert spent()["group"] == group


READER = """
import json, os, sys
from tests.records.damage import command
assert not os.access(os.environ["ORCHESTRATOR_HOME"], os.W_OK)
print(json.dumps([command(*words) for words in json.loads(sys.argv[1])]))
"""


@pytest.mark.parametrize("leftovers", [("-wal", "-shm"), ("-wal",), ()])
def test_a_read_only_state_folder_can_be_read(state, leftovers):
    each_run = [["show"], ["diff"], ["report", "-o-"], ["audit", "verify"], ["audit", "show"]]
    reads = [["runs", "--json"], ["spend"], ["audit", "key"]]
    reads += [[*words, state.runs[name]] for words in each_run for name in ("resumed", "crashed")]
    writes = [["rm", "last"], ["rebuild"], ["run", "Hello"]]
    expected = [list(command(*words)) for words in reads]
    close_databases()
    if leftovers:
        restore(state)
        if "-shm" not in leftovers:
            (state.home / "records.db-shm").unlink()
    assert {file.name[-4:] for file in state.home.glob("records.db-*")} == set(leftovers)

    mount = 'mount --bind -o ro "$ORCHESTRATOR_HOME" "$ORCHESTRATOR_HOME" && exec "$@"'
    alone = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0), "sh", "-c", mount]
    asked = json.dumps([*reads, ["report", "last"], *writes])
    found = json.loads(subprocess.check_output([*alone, "-", sys.executable, "-c", READER, asked]))
    assert found[: len(reads)] == expected
    (code, page, _), *refusals = found[len(reads) :]
    assert code == 0
    shutil.rmtree(os.path.dirname(page))
    for code, _, error in refusals:
        assert (code != 0, "read-only" in error.lower()) == (True, True), error
