"""Names the sandbox image by what goes into it, and finds it, building the default on first use."""

import asyncio
import functools
import hashlib
import importlib.util
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import quote

from orchestrator.backends.docker import api
from orchestrator.backends.docker.address import Address
from orchestrator.backends.docker.engine import Engine
from orchestrator.config.paths import shipped
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation.hardening import Json

REPOSITORY = "sandbox-orchestrator"
DEFAULT_NAME = re.compile(rf"{REPOSITORY}:[0-9a-f]{{16}}")
LAYOUT_LABEL = "orchestrator.image"  # the version of the paths and the user that an image has
LAYOUT = "1"

_builds: dict[Address, Future[str]] = {}


def sdk_folder() -> Path:
    """Where the Agent SDK is installed, found without the second that importing it takes."""
    spec = importlib.util.find_spec("claude_agent_sdk")
    if not spec or not spec.origin:
        raise ConfigError("The Agent SDK is missing. Run `pip install claude-agent-sdk`.")
    return Path(spec.origin).parent


def recipe() -> list[Path]:
    return [shipped("images") / name for name in ("Dockerfile", "prepare.sh")]


def fingerprint(*more: str) -> str:
    """Changes with the recipe and with the binary, for which its version stands."""
    files = [*recipe(), sdk_folder() / "_cli_version.py"]
    content = [file.read_bytes() for file in files] + [text.encode() for text in more]
    return hashlib.sha256(b"\0".join(content)).hexdigest()[:16]


@functools.cache
def default_name() -> str:
    return f"{REPOSITORY}:{fingerprint()}"


async def resolve(engine: Engine, name: str | None) -> Json:
    """The engine's record of the image `name`, or of the default image."""
    found = await _inspect(engine, name or default_name())
    if found is None and not name:
        found = await _inspect(engine, await _build_default(engine))
    if found is None:
        raise ConfigError(
            f"The engine has no image {name or default_name()!r}. Make it with `orchestrator image "
            "build --tag NAME`, fetch it with `docker pull`, or unset `image` for the default."
        )
    if (found["Config"].get("Labels") or {}).get(LAYOUT_LABEL) != LAYOUT:
        raise ConfigError(
            f"The image {name!r} lacks what a sandbox needs. Run `orchestrator image build "
            f"--base {name}`, and set `image` to the name that it prints."
        )
    return found


async def _inspect(engine: Engine, name: str) -> Json | None:
    try:
        found: Json = await engine.call("GET", f"/images/{quote(name, safe=':@')}/json")
    except api.Refused as refusal:
        if refusal.code in (301, 400, 404):  # the first two for what cannot be a name
            return None
        raise
    return found


async def _build_default(engine: Engine) -> str:
    """All launches wait on one build, whose thread holds up neither a cancellation nor an exit."""
    from orchestrator.backends.docker.build import build

    def work(result: Future[str]) -> None:
        try:
            result.set_result(build(engine))
        except Exception as error:
            result.set_exception(error)

    running = _builds.get(engine.address)
    if running is None or running.done():
        running = _builds[engine.address] = Future()
        running.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for the rest
        threading.Thread(target=work, args=[running], name="image build", daemon=True).start()
    return await asyncio.wrap_future(running)
