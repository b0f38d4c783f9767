"""The fuzz targets still fit the code, and every input that once broke one now passes."""

import contextlib
from pathlib import Path

import pytest

import fuzz
from fuzz.gate import gate
from fuzz.mutation import mutate
from fuzz.seeds import TARGETS
from orchestrator.guard.gate.approvals import Approvals
from orchestrator.guard.verdict import ALLOW

FINDINGS = Path(fuzz.__file__).parent / "findings"


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_findings_and_their_near_neighbours(name):
    target, seeds = TARGETS[name]
    for data in [*seeds, *(path.read_bytes() for path in FINDINGS.glob(f"{name}/*"))]:
        target(data)
        for number in range(min(len(data), 100)):
            nearby = data[:number] + data[number + 1 :]
            with contextlib.suppress(ValueError):
                nearby = mutate(data, number)
            target(nearby)


def test_the_gate_target_reaches_the_tool_and_would_notice_a_hole(monkeypatch):
    [one_allowed_and_one_denied, _] = TARGETS["gate"][1]
    assert gate(one_allowed_and_one_denied) == 1
    monkeypatch.setattr(Approvals, "spend_on_tool", lambda *_: ALLOW)
    with pytest.raises(AssertionError):
        gate(one_allowed_and_one_denied)
