"""The checks that need no sandbox. Each asks the code that a run would ask, and shows its error."""

import asyncio
from contextlib import aclosing

from orchestrator.backends.docker import image
from orchestrator.backends.docker.address import find
from orchestrator.backends.docker.engine import describe
from orchestrator.config import SandboxConfig
from orchestrator.config.base import MIB
from orchestrator.egress.echo import Mask
from orchestrator.errors import OrchestratorError
from orchestrator.gateway.upstream import Upstream
from orchestrator.guard.isolation import hardening
from orchestrator.records.database import open_database
from orchestrator.records.keys import signing_key
from orchestrator.run.doctor.check import Check, judge


async def key(config: SandboxConfig) -> tuple[Check, Mask | None]:
    """With the check comes a mask that knows the key, to look for it in what a sandbox holds."""
    try:
        async with aclosing(Upstream(config.gateway, conceal=lambda secret: None)) as upstream:
            await upstream.check({})
    except OrchestratorError as error:
        return Check("key", "fail", str(error)), None
    found = f"{upstream.credential_name} is set; it was not tried on the model"
    return Check("key", "pass", found), upstream.mask()


async def records(config: SandboxConfig) -> Check:
    try:
        await asyncio.to_thread(open_database, config.records)
        await asyncio.to_thread(signing_key)
    except OrchestratorError as error:
        return Check("records", "fail", str(error))
    return Check("records", "pass", "the run store has lost nothing, and the audit key is there")


async def engine(config: SandboxConfig) -> list[Check]:
    """The Docker engine, its runtime and its image. A missing default image is built."""
    try:
        found = await describe(find())
    except OrchestratorError as error:
        return [Check("engine", "fail", str(error))]
    info = found.info
    runtime, known = config.runtime or info["DefaultRuntime"], ", ".join(sorted(info["Runtimes"]))
    limits = hardening.fitted(config.limits, info)
    room = f"a sandbox gets {limits.memory // MIB} MiB and {limits.cpus:g} CPUs"
    described = f"{found.url}: {info['ServerVersion']} on {found.architecture}; {room}"
    checks = [
        Check("engine", "pass", described),
        judge(
            "runtime",
            wrong=runtime not in info["Runtimes"],
            good=f"{runtime}; the engine has {known}",
            bad=f"the engine has no {runtime}, only {known}",
            mend="Set `runtime` to one of those, or install it and register it with the engine.",
        ),
    ]
    try:
        await image.resolve(found, config.image)
    except OrchestratorError as error:
        return [*checks, Check("image", "fail", str(error))]
    return [*checks, Check("image", "pass", config.image or image.default_name())]
