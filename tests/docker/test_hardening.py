"""What a container really gets, seen from inside and from the engine."""

import json

import pytest

from orchestrator.backends import seccomp
from orchestrator.errors import ConfigError, SandboxError
from orchestrator.guard.isolation import docker_request
from tests.support.engines import FLOOD

SURVEY = """
echo user=$(id -u):$(id -G)
echo capabilities=$(grep -E '^Cap(Prm|Eff|Bnd)' /proc/self/status | cut -f2 | sort -u)
echo interfaces=$(grep : /proc/net/dev | cut -d: -f1)
echo loopback=$(getent hosts 127.0.0.1 | tr -s ' ' | cut -d' ' -f2)
echo variables=$(tr '\\0' '\\n' </proc/1/environ | cut -d= -f1 | sort)
echo root=$(touch /var/tmp/file 2>&1 | cut -d: -f3)
echo runs=$(for d in /tmp ~ /workspace; do cp /bin/true $d/t && $d/t && echo $d; done)
echo core=$(ulimit -Hc)
"""
HARDENED = {
    "user": "1000:1000",
    "capabilities": "0000000000000000",
    "interfaces": "lo",
    "loopback": "localhost",
    "variables": "HOME HOSTNAME PATH",
    "root": "Read-only file system",
    "runs": "/tmp /home/agent /workspace",
    "core": "0",
}


def parse(text):
    return {key: value.strip() for key, value in (line.split("=") for line in text.splitlines())}


@pytest.mark.engine
async def test_a_container_is_hardened(output, runtime):
    assert parse(await output(SURVEY, runtime=runtime)) == HARDENED


@pytest.mark.engine
async def test_an_image_cannot_weaken_it(start, leave, derive, engine, runtime):
    image = derive(
        "USER root",
        'VOLUME ["/data", "/tmp/"]',
        'ENTRYPOINT ["echo", "hijacked"]',
        'HEALTHCHECK CMD ["touch", "/tmp/checked"]',
        "ENV TOKEN=secret HOME=/root",
        "WORKDIR /root",
        run="mkdir -m 777 /data",
    )
    script = f"{SURVEY} touch /data/file || echo data=closed; echo end=; cat"
    container = await start(script, image=image, runtime=runtime)
    said = b""
    while b"end=\n" not in said:
        said += await container.pipe.receive()
    assert parse(said.decode()) == HARDENED | {"data": "closed", "end": ""}
    applied = engine.api.inspect_container(container.isolation.container)
    assert applied["Mounts"] == []
    assert "Health" not in applied["State"]
    await leave(container)


@pytest.mark.engine
async def test_the_hosts_variables_and_docker_proxies_stay_out(
    start, engine, monkeypatch, tmp_path
):
    proxies = {"default": {"httpProxy": "http://user:canary@proxy.example.com"}}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "canary")
    container = await start("cat")
    applied = engine.api.inspect_container(container.isolation.container)
    assert "canary" not in json.dumps(applied)
    assert applied["LogPath"] == ""


def test_a_seccomp_profile_is_never_read_from_the_current_folder(monkeypatch, tmp_path):
    (tmp_path / "own.json").write_text('{"defaultAction": "SCMP_ACT_ALLOW"}')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="absolute path"):
        seccomp.load("own.json", "amd64")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "SCMP_ACT_ALLOW" in seccomp.load("~/own.json", "amd64")


@pytest.mark.engine
async def test_folders_are_limited_in_size(output, runtime):
    fill = "for d in /tmp ~ /workspace; do head -c 9M /dev/zero >$d/f 2>&-; wc -c <$d/f; done"
    limits = {"scratch": "2m", "disk": "4m"}
    sizes = [int(n) for n in (await output(fill, runtime=runtime, limits=limits)).split()]
    assert [round(size / 2**20) for size in sizes] == [2, 2, 4]


@pytest.mark.engine
async def test_a_workspace_on_disk_limits_each_file_and_goes_with_its_container(
    start, leave, engine, runtime
):
    script = "head -c 9M /dev/zero >f; echo $(wc -c <f) $(stat -c %u .); cat"
    settings = {"workspace": {"storage": "disk"}, "limits": {"disk": "4m"}}
    container = await start(script, runtime=runtime, **settings)
    assert await container.pipe.receive() == b"4194304 1000\n"
    [mount] = engine.api.inspect_container(container.isolation.container)["Mounts"]
    assert engine.api.volumes({"name": mount["Name"]})["Volumes"]
    await leave(container)
    assert not engine.api.volumes({"name": mount["Name"]})["Volumes"]


@pytest.mark.engine
async def test_too_many_processes_are_refused_and_the_sandbox_lives(output, runtime):
    assert 50 < int(await output(FLOOD, runtime=runtime, limits={"processes": 64})) < 64


@pytest.mark.engine
async def test_more_cores_than_the_engine_has_means_all_of_them(start, engine):
    container = await start("cat", limits={"cpus": 4096})
    applied = engine.api.inspect_container(container.isolation.container)
    assert applied["HostConfig"]["NanoCpus"] == engine.info["NCPU"] * 10**9


@pytest.mark.engine
async def test_an_image_volume_that_gets_through_is_refused(start, derive, monkeypatch):
    request = docker_request.request

    def unaware(wanted, image, **facts):
        return request(wanted, image=image | {"Config": image["Config"] | {"Volumes": {}}}, **facts)

    monkeypatch.setattr(docker_request, "request", unaware)
    with pytest.raises(SandboxError, match=r"weaker.*volume mount at /data"):
        await start("cat", image=derive("VOLUME /data"))
