"""Removes what we left on an engine, but nothing that a live run holds or that is not ours."""

import json
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from orchestrator.backends import ownership
from orchestrator.backends.docker import api, container, image
from orchestrator.backends.docker.address import find
from orchestrator.backends.docker.engine import Engine, describe
from orchestrator.config import SandboxConfig
from orchestrator.guard.isolation.hardening import Json

log = logging.getLogger(__name__)

# An image has no owner. One this new may be another installation's, about to be used.
_IMAGE_GRACE = 24 * 3600


@dataclass(frozen=True)
class _Rubbish:
    kind: str
    name: str
    reason: str


async def collect(config: SandboxConfig, dry_run: bool) -> list[str]:
    """One line for each thing that was removed, or that would be."""
    engine = await describe(find())
    lines = []
    # In this order, and lazily, because a container holds its volume and its image.
    for search in (_containers(engine), _volumes(engine), _images(engine, config.image)):
        async for found in search:
            if dry_run or await _remove(engine, found):
                lines.append(f"{found.kind} {found.name}: {found.reason}")
    return lines


async def _list(engine: Engine, path: str, **filters: str) -> tuple[Any, float]:
    """What matches, and the engine's time."""
    query = urlencode({"all": 1, "filters": json.dumps({k: [v] for k, v in filters.items()})})
    async with api.request(engine.address, "GET", engine.target(f"{path}?{query}")) as reply:
        return await reply.json(), reply.time


async def _containers(engine: Engine) -> AsyncIterator[_Rubbish]:
    containers, now = await _list(engine, "/containers/json", label=ownership.OWNER)
    for one in containers:
        name = next(iter(one["Names"] or ()), "").lstrip("/")
        # Labels pass through `docker commit` to other people's containers; our names do not.
        if name.startswith(container.PREFIX) and (
            reason := ownership.why_rubbish(one["Labels"], now - one["Created"])
        ):
            yield _Rubbish("container", name, reason)


async def _volumes(engine: Engine) -> AsyncIterator[_Rubbish]:
    listed, now = await _list(engine, "/volumes", label=ownership.OWNER, dangling="true")
    for one in listed["Volumes"] or ():
        age = now - datetime.fromisoformat(one["CreatedAt"]).timestamp()
        if reason := ownership.why_rubbish(one["Labels"], age):
            yield _Rubbish("volume", one["Name"], reason)


async def _images(engine: Engine, configured: str | None) -> AsyncIterator[_Rubbish]:
    images, now = await _list(engine, "/images/json", reference=image.REPOSITORY)
    containers, _ = await _list(engine, "/containers/json")
    keep = {image.default_name(), configured, *(one["ImageID"] for one in containers)}
    for one in images:
        for name in old_names(one, keep, now):
            yield _Rubbish("image", name, "a newer default image has replaced it")


def old_names(record: Json, keep: set[str | None], now: float) -> list[str]:
    """The names that we gave an earlier default image. A name that a user gave it stays. Pure."""
    ours = image.LAYOUT_LABEL in (record["Labels"] or ())
    if not ours or record["Id"] in keep or now - record["Created"] < _IMAGE_GRACE:
        return []
    names = record["RepoTags"] or ()
    return [name for name in names if image.DEFAULT_NAME.fullmatch(name) and name not in keep]


async def _remove(engine: Engine, found: _Rubbish) -> bool:
    try:
        if found.kind == "container":
            await container.remove(engine, found.name)
        else:  # never forced, so the engine refuses if it has come into use since
            await engine.call("DELETE", f"/{found.kind}s/{quote(found.name, safe=':')}")
    except api.Refused as refusal:
        if refusal.code != 404:
            log.warning("Could not remove the %s %s: %s.", found.kind, found.name, refusal.reason)
        return False
    return True
