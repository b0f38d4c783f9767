"""Kills a run's container from outside, as an operator or a dying engine would."""

import asyncio

from orchestrator.backends.docker.address import find
from orchestrator.backends.docker.engine import describe
from orchestrator.records.verify import read_events


async def kill(container):
    await (await describe(find())).call("POST", f"/containers/{container}/kill")


def kill_container(run):
    ready = next(event for event in read_events(run.folder) if event["kind"] == "sandbox.ready")
    asyncio.run(kill(ready["data"]["container"]))
