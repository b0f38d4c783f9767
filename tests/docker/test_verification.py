"""The check at every start, against what a real engine records for a weakened request."""

import copy

import pytest

from orchestrator.backends import seccomp, wanted
from orchestrator.backends.base import Launch
from orchestrator.backends.docker.engine import Engine
from orchestrator.backends.docker.find_image import find_image
from orchestrator.config import SandboxConfig
from orchestrator.errors import SandboxError
from orchestrator.guard.isolation import docker_check, docker_request

pytestmark = pytest.mark.engine


async def judge(engine, changes, warnings=(), info=None, **settings):
    """Create a container with `changes` slipped into the request. It is never started."""
    asked = docker_request.request(
        wanted(SandboxConfig(**settings), Launch(["cat", "-"], 60)),
        image=await find_image(engine, None),
        info=engine.info,
        seccomp=seccomp.load("default", engine.architecture),
        marks={},
        gvisor=False,
    )
    sent = copy.deepcopy(asked)
    for key, value in changes.items():
        section = sent if key in sent else sent["HostConfig"]
        section[key] = value(section[key]) if callable(value) else value
    name = (await engine.call("POST", "/containers/create", sent))["Id"]
    try:
        applied = await engine.call("GET", f"/containers/{name}/json")
    finally:
        await engine.call("DELETE", f"/containers/{name}?v=1")
    return docker_check.judge(asked, applied, list(warnings), engine.info | (info or {}))


@pytest.mark.parametrize("storage", ["memory", "disk"])
async def test_an_honest_engine_passes(engine, storage):
    assert (await judge(engine, {}, workspace={"storage": storage})).allowed


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"Privileged": True}, "Privileged"),
        ({"CapDrop": ["NET_RAW"]}, "CapDrop"),
        ({"CapAdd": ["SYS_ADMIN"]}, "CapAdd"),
        ({"ReadonlyRootfs": False}, "ReadonlyRootfs"),
        ({"NetworkMode": "host"}, "NetworkMode"),
        ({"PidMode": "host"}, "PidMode"),
        ({"IpcMode": "host"}, "IpcMode"),
        ({"User": "0"}, "User"),
        ({"GroupAdd": ["0"]}, "GroupAdd"),
        ({"Memory": 0, "MemorySwap": 0}, "Memory is"),
        ({"MemorySwap": -1}, "MemorySwap"),
        ({"NanoCpus": 0}, "NanoCpus"),
        ({"PidsLimit": -1}, "PidsLimit"),
        ({"Ulimits": []}, "Ulimits"),
        ({"Runtime": "runsc"}, "Runtime"),
        ({"SecurityOpt": ["no-new-privileges"]}, "SecurityOpt"),
        ({"SecurityOpt": lambda old: [*old, "seccomp=unconfined"]}, "seccomp=unconfined"),
        ({"MaskedPaths": []}, "MaskedPaths"),
        ({"Binds": ["/usr/share:/host:ro"]}, "bind mount at /host"),
        ({"Mounts": [{"Type": "volume", "Target": "/data"}]}, "volume mount at /data"),
        ({"Tmpfs": lambda old: old | {"/tmp": ""}}, "Tmpfs"),
        ({"Tmpfs": lambda old: old | {"/etc": ""}}, "tmpfs at /etc"),
        ({"LogConfig": {"Type": "json-file"}}, "LogConfig"),
        ({"AutoRemove": False}, "AutoRemove"),
        ({"StdinOnce": False}, "StdinOnce"),
        ({"Cmd": lambda old: ["/etc/passwd", *old]}, "the command"),
        ({"Env": lambda old: [*old, "TOKEN=secret"]}, "variable TOKEN"),
    ],
)
async def test_each_weakening_is_named(engine, changes, named):
    verdict = await judge(engine, changes, runtime="runc")
    assert not verdict.allowed
    assert named in verdict.reason
    assert "secret" not in verdict.reason


async def test_a_host_folder_in_the_guise_of_a_volume_is_named(engine):
    driver = {"Options": {"type": "none", "o": "bind", "device": "/usr/share/misc"}}
    options = {"NoCopy": True, "Labels": {}, "DriverConfig": driver}
    mounts = [{"Type": "volume", "Target": "/workspace", "VolumeOptions": options}]
    found = await judge(engine, {"Mounts": mounts}, workspace={"storage": "disk"})
    assert "it put existing storage at /workspace" in found.reason


async def test_a_warning_or_an_unfit_engine_is_a_weakness(engine):
    unfit = {"SecurityOptions": ["name=rootless"], "CgroupDriver": "none"}
    assert (await judge(engine, {}, ["Limitation discarded."], unfit)).reason.endswith(
        ": it warned: Limitation discarded; it has no seccomp support; "
        "it has no cgroups, so no limit holds."
    )


async def test_a_weakened_container_is_removed_without_ever_running(start, engine, monkeypatch):
    call, paths = Engine.call, []

    async def dropping_a_limit(self, method, path, body=None):
        paths.append(path)
        if "/create" in path:
            body = body | {"HostConfig": body["HostConfig"] | {"PidsLimit": -1}}
        return await call(self, method, path, body)

    monkeypatch.setattr(Engine, "call", dropping_a_limit)
    with pytest.raises(SandboxError, match=r"weaker sandbox.*PidsLimit"):
        await start("cat")
    [name] = [path.partition("name=")[2] for path in paths if "/create" in path]
    assert not any(path.endswith("/start") for path in paths)
    assert engine.api.containers(all=True, filters={"name": name}) == []
