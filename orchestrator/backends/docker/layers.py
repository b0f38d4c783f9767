"""Starts a container from a layer without copying it: an overlay of a shared volume.

An overlay's writes need two folders in one tmpfs, and the engine mounts a tmpfs volume only while a
container has it. So an idle container holds those volumes, and keeps the shared ones from removal.
"""

import io
import tarfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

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
        mounts += [docker_volumes.for_writes(f"/.writes{folder}", size, marks)]
        mounts += [docker_volumes.shared(lower["Name"], f"/.lower{folder}")]
    async with plain.helper(_IDLE, Given(mounts)).running() as holder:
        if await shared.find(engine, name) != lowers:
            raise Denied("its volumes were removed just now")
        overlays = []
        for folder, lower in zip(_MODES, lowers, strict=True):
            target = f"{holder.path}/archive?path=/.writes{folder}"
            await engine.call("PUT", target, _two_folders(_MODES[folder]))
            writes = holder.volumes[f"/.writes{folder}"]["Source"]
            overlays.append(docker_volumes.overlay(folder, lower["Mountpoint"], writes, marks))
        async with plain.but(Given(overlays)).running() as container:
            yield container


def _two_folders(mode: int) -> bytes:
    with io.BytesIO() as data:
        with tarfile.open(fileobj=data, mode="w") as archive:
            for name in (docker_volumes.UPPER, docker_volumes.WORK):
                entry = tarfile.TarInfo(name)
                entry.type, entry.mode, entry.uid, entry.gid = tarfile.DIRTYPE, mode, UID, UID
                archive.addfile(entry)
        return data.getvalue()
