"""Volumes that one container fills, and that any number then read. They are only ever a cache.

A volume cannot be renamed, so each filling has volumes of its own. Once they are whole, an empty
volume with a fixed name points to them. The engine keeps the first of that name.
"""

import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence, Set
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from pathlib import Path

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from orchestrator.backends import ownership
from orchestrator.backends.docker import api
from orchestrator.backends.docker.container import DockerContainer
from orchestrator.backends.docker.engine import Engine
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.guard.isolation import docker_volumes
from orchestrator.guard.isolation.docker_request import Given
from orchestrator.guard.isolation.wanted import Json
from orchestrator.tasks import lock, shielded
from orchestrator.text import one_line

LABEL = "orchestrator.shared"  # the name of the pointer
_PARTS = "orchestrator.parts"
_SOURCE = "orchestrator.source"  # the host and the file that it was made from
_LASTS = 7 * 24 * 3600
_FILL_SECONDS = 1800
# The last line shows that the host sent all that it meant to: tar takes a cut for an end.
_FILL = 'PATH=/usr/bin:/bin; "$@" && read -r last && [ "$last" = end ] && sync -f . && echo whole'


async def find(engine: Engine, name: str) -> list[Json] | None:
    """The engine's records of the volumes, if they are all there and whole."""
    try:
        parts = (await engine.call("GET", f"/volumes/{name}"))["Labels"][_PARTS].split()
    except api.EngineRefused:
        return None
    with suppress(api.EngineRefused):
        found = [await engine.call("GET", f"/volumes/{part}") for part in parts]
        # A container that names a missing volume gets an empty one, which has no label.
        if all((one["Labels"] or {}).get(LABEL) == name for one in found):
            return found
    await _remove(engine, name)
    return None


async def filled(
    like: DockerContainer,
    name: str,
    source: Path,
    folders: Sequence[str],
    command: Sequence[str],
    feed: Callable[[ByteStream], Awaitable[None]] | None = None,
) -> list[Json]:
    """A volume for each of `folders`, with what `command` writes there. `feed` is its stdin."""
    engine = like.engine
    if found := await find(engine, name):
        return found
    async with AsyncExitStack() as stack:
        await lock(stack.enter_context(source.open("rb")))  # or runs that start together all would
        if found := await find(engine, name):
            return found
        labels = {LABEL: name, _SOURCE: f"{socket.gethostname()}:{source}"}
        parts = [f"{name}-{secrets.token_hex(4)}" for _ in folders]
        unless_kept = await stack.enter_async_context(AsyncExitStack())
        for part in parts:
            unless_kept.push_async_callback(_remove, engine, part)
            marks = labels | ownership.labels(_FILL_SECONDS)
            await engine.call("POST", "/volumes/create", {"Name": part, "Labels": marks})
        mounts = [*map(docker_volumes.to_fill, parts, folders)]
        await _fill(like.helper(["/bin/sh", "-c", _FILL, "sh", *command], Given(mounts)), feed)
        pointer = {"Name": name, "Labels": labels | {_PARTS: " ".join(parts)}}
        with shielded():
            made = await engine.call("POST", "/volumes/create", pointer)
        if made["Labels"] == pointer["Labels"]:
            unless_kept.pop_all()
        if found := await find(engine, name):
            return found
    raise SandboxError(f"The volume {name} was removed as it was made. Try again.")


def why_rubbish(volumes: list[Json], unused: Set[str], now: float) -> dict[str, str | None]:
    """For each pointer, and after it each of its volumes. Others are left to their owners' fate."""
    reasons: dict[str, str | None] = {}
    there = {one["Name"] for one in volumes}
    for pointer in (one for one in volumes if _PARTS in one["Labels"]):
        parts = there.intersection(pointer["Labels"][_PARTS].split())
        host, _, file = pointer["Labels"][_SOURCE].partition(":")
        reason = None
        if host == socket.gethostname() and _is_gone(file):
            reason = "the set-up that it is a copy of is gone"
        elif now - datetime.fromisoformat(pointer["CreatedAt"]).timestamp() > _LASTS:
            reason = "it is a week old, and the next run that wants it fills a new one"
        reasons |= dict.fromkeys([pointer["Name"], *parts], reason if parts <= unused else None)
    return reasons


def _is_gone(file: str) -> bool:
    """Another user's folder may be closed to us."""
    try:
        os.stat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


async def _fill(
    filler: DockerContainer, feed: Callable[[ByteStream], Awaitable[None]] | None
) -> None:
    async with filler.running():
        broken = (*api.STREAM_ERRORS, anyio.IncompleteRead, anyio.DelimiterNotFound)
        with anyio.move_on_after(_FILL_SECONDS), suppress(*broken):
            if feed:
                await feed(filler.pipe)
            await filler.pipe.send(b"end\n")
            if await BufferedByteReceiveStream(filler.pipe).receive_until(b"\n", 99) == b"whole":
                return
        said = filler.pipe.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise SandboxError(
            f"A shared volume could not be filled: {one_line(said, 200) or 'its container ended'}. "
            "Check the free space of the engine's disk."
        )


async def _remove(engine: Engine, volume: str) -> None:
    with shielded(10), suppress(OrchestratorError):  # then it is left to `gc`
        await engine.call("DELETE", f"/volumes/{volume}")
