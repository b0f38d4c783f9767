"""However a task is killed, resuming it does all of its work."""

import random
import subprocess
import sys
import threading
import time

import pytest

from orchestrator import Changes, SandboxConfig
from orchestrator.records.runs import RunStore
from tests.support.agents import bash
from tests.support.kills import kill_container
from tests.workspace.trees import read, write

pytestmark = pytest.mark.engine

CALLS = 30


@pytest.mark.parametrize(
    ("victim", "runtime", "kills"),
    [("host", "runc", 5), ("container", "runc", 5), ("container", "runsc", 2)],
)
def test_a_task_that_is_killed_at_random_calls_ends_with_all_its_files(
    script, tmp_path, victim, runtime, kills
):
    chance = random.Random(f"{victim} {runtime}")
    fatal_calls, reached = sorted(chance.sample(range(CALLS - 1), kills)), threading.Event()

    def step(number):
        def answer(_):
            if fatal_calls and number >= fatal_calls[0]:
                reached.set()
            # The last call waits, so that no kill comes too late.
            wait = 60 if fatal_calls and number == CALLS - 1 else 0.05
            return bash(f"echo {number} >> log; sleep {wait}; echo {number} > file-{number}")

        return answer

    script(*map(step, range(CALLS)), "Done")
    store, said = RunStore(SandboxConfig().records), ""
    arguments = ["run", "Write the files", "--workspace", write(tmp_path, {"log": ""})]
    while True:
        command = [sys.executable, "-m", "orchestrator", *arguments, "--runtime", runtime]
        host = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        if not fatal_calls:
            break
        assert reached.wait(120)
        while not (store.find("last").folder / "workspace/save.json").exists():
            time.sleep(0.01)  # before that, `resume` says that there is nothing to resume
        time.sleep(chance.random() * 0.3)
        host.kill() if victim == "host" else kill_container(store.find("last"))
        said += host.communicate()[1]
        assert host.returncode != 0
        del fatal_calls[0]
        reached.clear()
        arguments = ["resume", "last", "Go on"]
    result, last_words = host.communicate()
    assert (host.returncode, result) == (0, "Done\n"), last_words

    Changes.load(store.find("last").folder).apply()
    files, numbers = read(tmp_path), [b"%d\n" % number for number in range(CALLS)]
    log = files.pop("log").splitlines(keepends=True)
    assert files == {f"file-{int(line)}": line for line in numbers}
    said += last_words
    assert log == numbers or (
        "may hold some of what came next" in said and set(log) == set(numbers)
    )
    assert "goes on from its checkpoint" in said
    assert victim == "host" or "tool calls is saved" in said
