"""Says what happened to a container, from the engine's events.

Events outlive a container that was removed automatically, and they report a child killed for
memory while the container ran on. Inspecting the container does neither.
"""

import json
from urllib.parse import urlencode

import anyio

from orchestrator.backends.docker import api
from orchestrator.backends.docker.engine import Engine
from orchestrator.backends.faults import out_of_memory
from orchestrator.config.limits import Limits
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.guard.isolation.hardening import Json
from orchestrator.text import one_line

_RECENT = 10  # seconds within which a kill for memory explains the fault that we are asked about
_KILLED = 137


async def recent_events(engine: Engine, container: str, wait: float) -> list[Json]:
    """What just happened, waiting up to `wait` seconds for an event that settles the question."""
    filters = {"container": [container], "event": ["oom", "kill", "die"]}
    target = engine.target(f"/events?{urlencode({'since': 1, 'filters': json.dumps(filters)})}")
    events: list[Json] = []
    async with api.request(engine.address, "GET", target) as reply:
        unread = b""
        with anyio.move_on_after(wait) as patience:
            while not any(event["Action"] == "oom" for event in events):
                if not (piece := await reply.receive()):
                    raise anyio.EndOfStream
                *lines, unread = (unread + piece).split(b"\n")
                for event in map(json.loads, lines):
                    if event["Action"] != "oom" or event["time"] >= reply.time - _RECENT:
                        events.append(event)
                    if event["Action"] == "die":  # news of the cause can trail the death
                        patience.deadline = anyio.current_time() + 0.25
    return events


def explain(
    events: list[Json], stderr: bytes, limits: Limits, spare_memory: int
) -> OrchestratorError | None:
    """The fault that these events show, if they show one. Pure."""
    seen = {event["Action"]: event["Actor"]["Attributes"] for event in events}
    if "kill" in seen and "die" in seen:
        return SandboxError(
            "The container was killed through the engine: by `docker kill`, `docker rm`, "
            "`orchestrator gc` or the engine's own shutdown. Resume the run, or start it again."
        )
    if "oom" in seen and limits.memory >= spare_memory:
        return out_of_memory(limits, "That is all that the engine can spare: give it more.")
    if "oom" in seen:
        return out_of_memory(limits)
    code = int(seen.get("die", {}).get("exitCode", 0))
    if code == _KILLED:
        return SandboxError(
            "The container was killed on the engine's host. Resume the run, or start it again."
        )
    if code:
        said = one_line(stderr.decode("utf-8", "replace").strip()[-600:])
        return SandboxError(
            f"The container ended with code {code}{f' ({said})' if said else ''}. "
            "Run `orchestrator doctor`."
        )
    return None
