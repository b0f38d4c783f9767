"""Makes a container of an image that has nothing of ours in it, and is not changed."""

import hashlib
import io
import tarfile
from pathlib import Path

from orchestrator.backends import ownership
from orchestrator.backends.docker import api, shared
from orchestrator.backends.docker.container import DockerContainer
from orchestrator.backends.docker.engine import Engine
from orchestrator.config.base import MIB
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation import docker_volumes
from orchestrator.guard.isolation.docker_request import Given
from orchestrator.guard.isolation.wanted import Json, user_id
from orchestrator.guard.verdict import Denied
from orchestrator.layout import KIT, PYTHON, WORKSPACE
from orchestrator.tasks import shielded
from orchestrator.wire import programs


async def with_kit(lender: DockerContainer, found: Json) -> DockerContainer:
    """Like `lender`, but of the image `found`, and with the lender's Python at KIT."""
    engine, user, name = lender.engine, lender.wanted.user, lender.wanted.plain_image
    own = found["Config"].get("User") or ""
    by_name = not (user or own or "0").partition(":")[0].isdecimal()
    try:
        uid = user_id(user, own, await _passwd(engine, found) if by_name else "")
    except Denied as denied:
        raise ConfigError(f"{name}: {denied} {denied.verdict.mend}") from None
    command = [PYTHON, *programs.arguments("kit"), WORKSPACE]
    digest = hashlib.sha256(repr([lender.image["Id"], command]).encode()).hexdigest()[:32]
    volume = f"{ownership.PREFIX}kit-{digest}"
    (kit,) = await shared.filled(lender, volume, Path(__file__), [WORKSPACE], command)
    return lender.but(Given([docker_volumes.shared(kit["Name"], KIT)]), found, uid)


async def _passwd(engine: Engine, found: Json) -> str:
    """Read from a container that is never started."""
    name, data = ownership.new_name(), b""
    asked = {"Image": found["Id"], "Entrypoint": ["-"], "Labels": ownership.labels(60)}
    target = engine.target(f"/containers/{name}/archive?path=/etc/passwd")
    with shielded():
        await engine.call("POST", f"/containers/create?name={name}", asked)
        try:
            async with api.request(engine.address, "GET", target) as reply:
                async for piece in reply.aiter_stream():
                    if len(data := data + piece) > MIB:
                        return ""
        except api.EngineRefused:
            return ""
        finally:
            await engine.remove(name)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        entry = archive.next()
        file = archive.extractfile(entry) if entry and entry.isfile() else None
        return file.read().decode(errors="replace") if file else ""
