"""Finds the image for a sandbox on the engine, and builds the default one on first use."""

import threading
from concurrent.futures import Future
from urllib.parse import quote

import anyio

from orchestrator.backends.docker import image
from orchestrator.backends.docker.address import Address
from orchestrator.backends.docker.api import EngineRefused
from orchestrator.backends.docker.engine import Engine
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation.wanted import Json

_builds: dict[Address, Future[str]] = {}


async def find_image(engine: Engine, name: str | None) -> Json:
    """The engine's record of the image `name`, or of the default image."""
    found = await _inspect(engine, name or image.default_name())
    if found is None and not name:
        found = await _inspect(engine, await _build_default(engine))
    if found is None:
        raise ConfigError(
            f"The engine has no image {name or image.default_name()!r}. "
            "Make it with `orchestrator image build --tag NAME`, fetch it with `docker pull`, "
            "or unset `image` for the default."
        )
    if (found["Config"].get("Labels") or {}).get(image.LAYOUT_LABEL) != image.LAYOUT:
        raise ConfigError(
            f"The image {name!r} lacks what a sandbox needs. Run `orchestrator image build "
            f"--base {name}`, and set `image` to the name that it prints."
        )
    return found


async def _inspect(engine: Engine, name: str) -> Json | None:
    try:
        return dict(await engine.call("GET", f"/images/{quote(name, safe=':@')}/json"))
    except EngineRefused as refusal:
        if refusal.code in (301, 400, 404):  # the first two for what cannot be a name
            return None
        raise


async def _build_default(engine: Engine) -> str:
    """All launches wait on one build, whose thread delays neither a cancellation nor an exit."""
    from orchestrator.backends.docker.build import build  # which imports docker-py

    def work(result: Future[str]) -> None:
        try:
            result.set_result(build(engine))
        except Exception as error:
            result.set_exception(error)

    running = _builds.get(engine.address)
    if running is None or running.done():
        running = _builds[engine.address] = Future()
        threading.Thread(target=work, args=[running], name="image build", daemon=True).start()
    while not running.done():
        await anyio.sleep(0.05)
    return running.result()
