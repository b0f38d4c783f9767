"""What `gc` removes and what it spares. It sweeps a whole engine, so it gets the spare one."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from orchestrator.backends import ownership
from orchestrator.backends.docker import gc, image
from orchestrator.backends.docker.engine import connect
from orchestrator.backends.ownership import LIFETIME, OWNER, is_gone, why_rubbish
from orchestrator.config import SandboxConfig
from orchestrator.store import claims, shelves
from tests.support.engines import spare_engine
from tests.workspace.trees import changed, write

SAY_OWNER = "from orchestrator.backends.ownership import current; print(current(), flush=True)"


def ended_owner(*wrapper):
    return subprocess.check_output([*wrapper, sys.executable, "-c", SAY_OWNER], text=True).strip()


def test_an_owner_is_gone_once_it_has_ended_even_if_unreaped():
    command = [sys.executable, "-c", f"{SAY_OWNER}; input()"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:
        owner = process.stdout.readline().strip()
        assert not is_gone(owner)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert is_gone(owner)
    assert is_gone(owner)


def test_a_reused_process_id_is_not_the_owner():
    assert not is_gone(ownership.current())
    assert is_gone(ownership.current() + "0")


def test_an_owner_that_cannot_be_seen_counts_as_alive():
    version, scope, pid, started = ended_owner().split(":")
    for unseen in [
        f"{version}:another-host:{pid}:{started}",
        f"{version}::{pid}:",
        f"2:{scope}:{pid}:{started}",
        f"{version}:{scope}:{'9' * 30}:{started}",
        f"{version}:{scope}:-1:{started}",
        "",
        ended_owner("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"),
        ended_owner("unshare", "--map-root-user", "--pid", "--fork"),
    ]:
        assert why_rubbish({OWNER: unseen, LIFETIME: "60"}, age=60) is None
        assert why_rubbish({OWNER: unseen, LIFETIME: "60"}, age=61) == "its deadline has passed"


@pytest.fixture
def spare(monkeypatch):
    with spare_engine() as running:
        monkeypatch.setenv("DOCKER_HOST", running.daemon.url)
        engine = connect()
        engine.api.prune_volumes()  # what other tests' restarts left
        yield engine.api
        for container in engine.api.containers(all=True):
            engine.api.remove_container(container, force=True)
        engine.api.prune_volumes()
        engine.api.close()


@pytest.mark.engine
async def test_gc_removes_rubbish_and_nothing_else(spare, start, cli, monkeypatch):
    dead, elsewhere = ended_owner(), "1:another-host:1:1"
    live = await start("cat", workspace={"storage": "disk"})
    overdue = await start("sleep 600", lifetime=1, workspace={"storage": "disk"})
    with monkeypatch.context() as patch:
        patch.setattr(ownership, "current", lambda: dead)
        orphan = await start("sleep 600")  # which ignores the end of its pipe
        await orphan.pipe.aclose()
        patch.setattr(ownership, "current", lambda: elsewhere)
        remote = await start("cat")
    foreign = spare.create_container(image.default_name(), "true", labels={OWNER: dead})["Id"]
    for name, labels in [("orphan", {OWNER: dead}), ("remote", {OWNER: elsewhere}), ("other", {})]:
        spare.create_volume(name, labels=labels)
    while len(await gc.collect(SandboxConfig(), dry_run=True)) < 3:
        pass  # until the second is up

    def name_of(container):
        return spare.inspect_container(container.isolation.container)["Name"].lstrip("/")

    planned = json.loads(cli("gc", "--dry-run", "--json").stdout)["removed"]
    assert len(spare.containers(all=True)) == 5
    assert sorted(planned) == sorted(
        [
            f"container {name_of(orphan)}: its owner is gone",
            f"container {name_of(overdue)}: its deadline has passed",
            "volume orphan: its owner is gone",
        ]
    )
    assert cli("gc").stdout.splitlines() == [f"Removed {line}" for line in planned]
    left = {container["Id"] for container in spare.containers(all=True)}
    assert left == {live.isolation.container, remote.isolation.container, foreign}
    volumes = {volume["Name"] for volume in spare.volumes()["Volumes"]}
    assert len(volumes - {"remote", "other"}) == 1 == len(volumes) - 2
    await live.pipe.send(b"alive")
    assert await live.pipe.receive() == b"alive"


@pytest.mark.engine
def test_gc_removes_stored_files_that_no_run_or_process_claims(spare, cli, tmp_path):
    asyncio.run(changed(write(tmp_path, {"a": "saved"}), {}))
    saved = {file.stem for file in shelves.shared().glob("*.pack")}
    living, ended = claims.Claim(), claims.Claim()
    in_use, orphan = living.put(b"in use", ".pack"), ended.put(b"orphan", ".pack")
    ended.release()

    def stored():
        return {file.stem for file in shelves.shared().glob("*.pack")}

    assert cli("gc", "--dry-run").returncode == 0
    assert stored() == {in_use, *saved, orphan}
    assert cli("gc").stdout == "Removed 6 B of workspace files: no run needs them\n"
    assert stored() == {in_use, *saved} != {in_use}
    living.release()


@pytest.mark.engine
async def test_gc_removes_only_old_default_images_that_nothing_uses(spare, monkeypatch):
    def names():
        return {name for one in spare.images() for name in one["RepoTags"] or ()} - {
            "<none>:<none>"
        }

    before = names()  # the benchmarks keep an image here too
    seed = spare.create_container(image.default_name(), "true")
    old, used, configured = (f"{image.REPOSITORY}:{digit * 16}" for digit in "012")
    users = f"{image.REPOSITORY}:mine"
    for name in (old, used, configured, users):
        spare.commit(seed, *name.split(":"), message=name)
    spare.remove_container(seed)
    user = spare.create_container(used, "true")
    config = SandboxConfig(image=configured)
    assert await gc.collect(config, dry_run=False) == []

    monkeypatch.setattr(gc, "IMAGE_GRACE", -60)
    assert [line.split()[1] for line in await gc.collect(config, dry_run=False)] == [f"{old}:"]
    assert names() == before - {old} | {image.default_name(), used, configured, users}
    spare.remove_container(user)
    for name in (used, configured, users):
        spare.remove_image(name)
