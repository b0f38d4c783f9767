"""Starts a container from a layer without copying it: an overlay of a shared volume.

An overlay's writes need two folders in one tmpfs, and the engine mounts a tmpfs volume only while a
container has it. So an idle container holds those volumes, and keeps the shared ones from removal.
"""

import io
import tarfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import product
from posixpath import relpath

from orchestrator.backends import ownership
from orchestrator.backends.base import Layer
from orchestrator.backends.docker import shared
from orchestrator.backends.docker.container import DockerContainer
from orchestrator.guard.isolation import docker_volumes
from orchestrator.guard.isolation.docker_request import Given
from orchestrator.guard.verdict import Denied
from orchestrator.layout import HOME, UID, WORKSPACE
from orchestrator.tasks import stage

_MODES = {WORKSPACE: 0o755, HOME: 0o700}
# One is inside the other, so that one slow call to the engine makes the folders in both.
_WRITES = {WORKSPACE: "/.writes", HOME: "/.writes/home"}
_UNPACK = 'head -c "$0" | tar -x -C /'
_IDLE = ("/bin/sh", "-c", "read -r _")


@asynccontextmanager
async def on_layer(plain: DockerContainer, layer: Layer) -> AsyncIterator[DockerContainer]:
    """`plain`, but on the layer. Raises Denied or EngineRefused if the engine cannot do that."""
    stage("share layer")
    engine, wanted, name = plain.engine, plain.wanted, f"{ownership.PREFIX}layer-{layer.name}"
    unpack = ["/bin/sh", "-c", _UNPACK, str(layer.size)]
    lowers = await shared.filled(plain, name, layer.record, [*_MODES], unpack, layer.send)
    marks, mounts = ownership.labels(wanted.lifetime), []
    for folder, lower in zip(_MODES, lowers, strict=True):
        size = wanted.memory_folders.get(folder)
        mounts += [docker_volumes.for_writes(_WRITES[folder], size, marks)]
        mounts += [docker_volumes.shared(lower["Name"], f"/.lower{folder}")]
    async with plain.helper(_IDLE, Given(mounts, idle=True)).running() as holder:
        if await shared.find(engine, name) != lowers:
            raise Denied("its volumes were removed just now")
        await engine.call("PUT", f"{holder.path}/archive?path={_WRITES[WORKSPACE]}", _folders())
        overlays = []
        for folder, lower in zip(_MODES, lowers, strict=True):
            writes = holder.volumes[_WRITES[folder]]["Source"]
            overlays.append(docker_volumes.overlay(folder, lower["Mountpoint"], writes, marks))
        async with plain.but(Given(overlays)).running() as container:
            yield container


def _folders() -> bytes:
    with io.BytesIO() as data:
        with tarfile.open(fileobj=data, mode="w") as archive:
            for folder, name in product(_MODES, (docker_volumes.UPPER, docker_volumes.WORK)):
                entry = tarfile.TarInfo(relpath(f"{_WRITES[folder]}/{name}", _WRITES[WORKSPACE]))
                entry.type, entry.mode = tarfile.DIRTYPE, _MODES[folder]
                entry.uid = entry.gid = UID
                archive.addfile(entry)
        return data.getvalue()
