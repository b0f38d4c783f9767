"""What a Docker engine is asked for, where no engine is needed to tell."""

import json

import pytest

from orchestrator.config.base import GIB, MIB
from orchestrator.config.limits import Limits
from orchestrator.guard.isolation import docker_request, gvisor

COLIMA = 1958 * MIB  # about what Linux leaves of 2 GiB


@pytest.mark.parametrize(
    ("total", "asked", "given"),
    [(COLIMA, 4096, 1468), (COLIMA, 1024, 1024), (4 * GIB, 4096, 3584), (8 * GIB, 4096, 4096)],
)
def test_the_engine_keeps_some_memory_for_itself(total, asked, given):
    limits = docker_request.fitted(Limits(memory=asked * MIB), {"MemTotal": total, "NCPU": 1})
    assert (limits.memory // MIB, limits.cpus) == (given, 1)


@pytest.mark.parametrize(
    ("record", "known"),
    [
        ({"path": "/opt/bin/runsc"}, True),
        ({"path": "/opt/runsc/runc"}, False),
        ({"path": "/usr/bin/crun"}, False),
        ({"path": "/usr/local/bin/runsc-or-not"}, None),
        ({}, None),
        (
            {
                "path": "nvidia-container-runtime",
                "status": {
                    "org.opencontainers.runtime-spec.features": json.dumps(
                        {"annotations": {"org.opencontainers.runc.version": "1.2.0"}}
                    )
                },
            },
            False,
        ),
    ],
)
def test_what_the_engines_record_shows_of_a_runtime(record, known):
    assert gvisor.by_record(record) is known
