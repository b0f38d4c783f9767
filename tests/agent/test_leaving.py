"""However a program walks away from a run, its work is saved and its trail is sealed."""

import asyncio
import subprocess
import sys

import pytest

from orchestrator import Changes, SandboxConfig
from orchestrator.records.runs import RunStore
from tests.proof.leaks import left_since, on_engine
from tests.support.agents import bash

pytestmark = pytest.mark.engine

WRITE = bash("echo work > made")


@pytest.mark.parametrize(
    ("way", "driver", "status"),
    [
        ("breaks", "asyncio", "done"),
        ("breaks", "trio", "done"),
        ("breaks", "stopped", "done"),
        ("breaks_mid_turn", "asyncio", "interrupted"),
        ("breaks_mid_turn", "stopped", "interrupted"),
        ("breaks_and_holds_on", "asyncio", "done"),
        ("raises", "asyncio", "done"),
        ("exits", "asyncio", "done"),
        ("gets_ctrl_c", "asyncio", "interrupted"),
        ("gets_ctrl_c", "trio", "interrupted"),
        ("never_disconnects", "asyncio", "done"),
        ("never_disconnects", "trio", "done"),
        ("never_leaves_a_sandbox", "asyncio", "interrupted"),
        ("never_leaves_a_pool", "asyncio", "done"),
        ("leaves_a_task_behind", "asyncio", "interrupted"),
        ("leaves_a_task_behind", "stopped", "interrupted"),
        ("leaves_a_batch_behind", "asyncio", "interrupted"),
    ],
)
def test_a_program_that_walks_away(script, tmp_path, way, driver, status):
    script(branches={"quick": [WRITE, "Done"], "slow": [WRITE, bash("sleep 600")]})
    program = subprocess.Popen(
        [sys.executable, "-m", "tests.agent.leaving", way, driver, tmp_path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    at_loops_end, said = program.communicate()
    assert program.returncode == 0, said
    [run] = RunStore(SandboxConfig().records).list()
    assert (run.status, run.error) == (status, None), said
    assert "+work" in Changes.load(run.folder).patch
    assert run.audit_hash
    assert not asyncio.run(left_since(set(), lambda: on_engine(program.pid)))
    if driver != "stopped":  # a loop that merely stops might yet go on
        assert at_loops_end.split() == [status]
    # With its generator still held, the stock SDK too complains as asyncio closes its parts.
    if driver != "stopped" and way not in ("breaks_and_holds_on", "raises", "exits"):
        assert [line for line in said.splitlines() if "orchestrator apply" not in line] == []
