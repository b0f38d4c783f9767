"""`doctor`: checks the set-up, then tries a real sandbox's walls from inside.

A check passes only on evidence: one that cannot be carried out fails, or is reported as skipped.
"""

from collections.abc import AsyncIterator

from orchestrator.config import SandboxConfig
from orchestrator.egress.echo import Mask
from orchestrator.errors import OrchestratorError
from orchestrator.run.doctor import isolation, live, setup
from orchestrator.run.doctor.check import Check

__all__ = ["Check", "examine"]

_LIMITS = {"memory limit": live.memory, "disk limit": live.disk, "process limit": live.processes}
_NO_PROBES = Check("probes", "skip", "they need a sandbox that starts")


async def examine(config: SandboxConfig) -> AsyncIterator[Check]:
    """Each check as soon as it is known. It makes no run, and contacts no model."""
    key, mask = await setup.key(config)
    yield key
    yield await setup.records(config)
    # A cluster shows its image and runtime only by starting a pod, which comes next.
    checks = await setup.engine(config) if config.backend == "docker" else []
    for check in checks:
        yield check
    if any(check.status == "fail" for check in checks):
        yield _NO_PROBES
        return
    try:
        checks = await look_inside(config, mask)
    except OrchestratorError as error:
        yield Check("sandbox", "fail", str(error))
        yield _NO_PROBES
        return
    for check in checks:
        yield check
    for name, probe in _LIMITS.items():
        try:
            yield await probe(config)
        except OrchestratorError as error:
            yield Check(name, "fail", str(error))


async def look_inside(config: SandboxConfig, key: Mask | None) -> list[Check]:
    async with live.subject(config) as box:
        agent, seen = await live.agent(box), await live.look(box)
    applied = box.container.isolation
    started = f"started on {applied.backend} from {applied.image}, runtime {applied.runtime}"
    return [Check("sandbox", "pass", started), agent, *isolation.checks(seen, applied, key)]
