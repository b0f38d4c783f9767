"""What a set-up step sees, who gets what it leaves, and what happens when it goes wrong."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pytest

from orchestrator import (
    LimitError,
    OrchestratorError,
    Principal,
    Sandbox,
    SandboxConfig,
    SandboxError,
    SandboxPool,
    run_batch,
)
from orchestrator.backends.docker import engine
from orchestrator.backends.docker.container import DockerContainer
from orchestrator.environment import boot
from orchestrator.guard.isolation import docker_volumes
from tests.cli.in_process import command
from tests.proof.leaks import left_since, on_engine
from tests.support.projects import write

pytestmark = pytest.mark.engine

STAMP = "mkdir -p node_modules; cat /proc/sys/kernel/random/uuid | tee ~/stamp > node_modules/stamp"


def with_steps(*steps, **more):
    steps = [{"run": step} if isinstance(step, str) else step for step in steps]
    return SandboxConfig(**more).changed(environment={"setup": steps})


async def said(box, script):
    done = await box.exec(["sh", "-c", script])
    assert done.exit_code == 0, done.stderr
    return done.stdout


async def once(config, script="cat ~/stamp node_modules/stamp", **sandbox):
    async with Sandbox(config, **sandbox) as box:
        return await said(box, script)


def stored(state_folder, suffix="*"):
    return sorted((state_folder / "setups/v1").glob(f"*.{suffix}"))


async def test_a_run_changes_nothing_for_the_next(either_way, layers, runtime, tmp_path):
    config = with_steps(STAMP, runtime=runtime)
    async with Sandbox(config, workspace=write(tmp_path, {"a": "1"})) as box:
        first = await said(box, "cat ~/stamp node_modules/stamp")
        await said(box, "echo bad | tee ~/stamp node_modules/stamp node_modules/new ~/.bashrc")
        await said(box, "python3 -c \"import os; os.rename('node_modules', 'x')\"; rm -r x")
        await said(box, "mkdir node_modules; echo again > node_modules/stamp; echo 2 > a")
        assert await said(box, "git status --short") == " M a\n"
        assert (await box.changes()).files == ["a"]
    look = "cat ~/stamp node_modules/*; test ! -e ~/.bashrc"
    assert await once(config, look, workspace=tmp_path) == first
    assert bool(layers()) == (either_way == "shared")


async def test_each_tenant_has_its_own(either_way):
    config = with_steps(STAMP)
    users = [("ann", "acme"), ("eve", "other"), ("bob", "acme")]
    ann, eve, bob = [await once(config, principal=Principal(user=u, tenant=t)) for u, t in users]
    assert ann == bob != eve


async def test_a_step_has_its_inputs_its_hosts_and_nothing_else(index, tmp_path):
    files = {"deps/a.txt": "wanted", "src/main.py": "PRIVATE-SOURCE", "second.txt": "later"}
    reach = f"curl -s {index.url}/simple/$STEP >/dev/null"
    look = "find . -type f | sort; grep -rl PRIVATE-SOURC[E] . ~ /tmp; env | grep -c ^ANTHROPIC"
    model = "curl -s --noproxy '*' 127.0.0.1:17701 || echo no model"
    first = {"inputs": "deps", "allow": index.host, "variables": {"STEP": "one-$ALL"}}
    second = {"inputs": "second.txt", "variables": {"STEP": "two"}}
    config = with_steps(
        {"run": f"{reach}; ({look}; {model}) > ~/first; touch made", **first},
        {"run": f"{reach}; ({look}; {model}) > ~/second", **second},
        environment={"variables": {"ALL": "all"}},
        network={"mode": "proxy", "allow": [index.host]},
    )
    seen = await once(config, "cat ~/first ~/second", workspace=write(tmp_path, files))
    assert seen.split("\n") == [
        *["./deps/a.txt", "0", "no model"],
        *["./made", "./second.txt", "0", "no model", ""],
    ]
    assert index.requests == ["/simple/one-all"]


async def test_only_the_steps_from_a_changed_one_on_run_again(tmp_path):
    steps = [{"run": f"date +%N > ~/{name}", "inputs": name} for name in "abc"]
    config, workspace = with_steps(*steps), write(tmp_path, dict.fromkeys("abc", "1"))
    before = (await once(config, "cat ~/a ~/b ~/c", workspace=workspace)).split()
    (workspace / "b").write_text("2")
    after = (await once(config, "cat ~/a ~/b ~/c", workspace=workspace)).split()
    assert [one == other for one, other in zip(before, after, strict=True)] == [True, False, False]


async def test_the_projects_files_win_and_changes_to_them_show(either_way, tmp_path):
    step = "ln -s /tmp src; mkdir file.txt lib empty; echo no > lib/a; echo made > lib/made"
    files = {"src/a": "mine", "file.txt": "mine", "lib/a": "mine", "lock": "mine"}
    config = with_steps({"run": f"{step}; echo no > lock", "inputs": "lock"})
    config = config.changed(workspace={"artifacts": "lib/made"})
    async with Sandbox(config, workspace=write(tmp_path, files)) as box:
        assert await said(box, "cat src/a file.txt lib/a lock lib/made") == "mine" * 4 + "made\n"
        assert (await box.changes()).files == []
        await said(box, "echo x | tee src/a lib/a lib/new lib/made empty/new")
        changes = await box.changes()
    assert changes.files == ["empty/new", "lib/a", "lib/new", "src/a"]
    assert list(changes.artifacts) == ["lib/made"]


async def test_runs_that_start_together_set_up_once(index, layers, monkeypatch, tmp_path):
    monkeypatch.setattr(boot, "SHARED_FROM", 0)
    step = {"run": f"curl -s {index.url}/once; sleep 1; {STAMP}", "allow": [index.host]}
    (file := tmp_path / "c.toml").write_text(
        f"[[environment.setup]]\nrun = {json.dumps(step['run'])}\nallow = '{index.host}'"
    )
    other = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "orchestrator", "exec", "--config", file, "--"),
        *("sh", "-c", "cat ~/stamp node_modules/stamp"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    stamps = await asyncio.gather(*(once(with_steps(step)) for _ in range(3)))
    assert {*stamps} == {(await other.communicate())[0].decode()}
    assert (index.requests, len(layers())) == (["/once"], 3)


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        ("exit 3", OrchestratorError, "exited with code 3"),
        ("sleep 600", LimitError, "time limit of 3 s"),
    ],
)
async def test_a_step_that_fails_stores_only_its_log(state_folder, ending, error, words):
    with pytest.raises(error, match=words) as raised:
        await once(with_steps(f"{STAMP}; echo first error >&2; {ending}", limits={"timeout": 3}))
    assert raised.value.output == "first error\n"
    assert command("logs", raised.value.run_id, "setup-1").stdout == "first error\n"
    assert "first error" in command("show", raised.value.run_id).stdout
    assert stored(state_folder) == stored(state_folder, "lock")


async def test_a_step_whose_host_is_killed_leaves_nothing(state_folder, tmp_path):
    (file := tmp_path / "c.toml").write_text('[[environment.setup]]\nrun = "echo begun; sleep 600"')
    arguments = [sys.executable, "-m", "orchestrator", "exec", "--config", file, "true"]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as host:
        while len(await on_engine(host.pid)) < 3 or "begun" not in command("logs").stdout:
            assert host.poll() is None
            await asyncio.sleep(0.2)  # its container, its volume and the one that measures that
        host.kill()
    assert await left_since(set(), lambda: on_engine(host.pid)) == set()
    assert stored(state_folder) == stored(state_folder, "lock")


@pytest.mark.parametrize("damage", ["cut", "changed"])
async def test_a_damaged_result_is_made_again(either_way, layers, state_folder, damage):
    config = with_steps(STAMP)
    first = await once(config)
    for name in layers():
        engine.connect().api.remove_volume(name)
    (archive,) = stored(state_folder, "tar")
    data, stamp = archive.read_bytes(), first.split()[0].encode()
    archive.write_bytes(data[:-512] if damage == "cut" else data.replace(stamp, stamp[::-1]))
    if damage == "changed":
        with pytest.raises(SandboxError, match="was damaged"):
            await once(config)
        assert layers() == []
    one, other = (await once(config)).split()
    assert one == other not in (stamp.decode(), stamp[::-1].decode())


async def test_an_engine_that_takes_no_overlay_gets_a_copy(layers, monkeypatch, caplog):
    monkeypatch.setattr(boot, "SHARED_FROM", 0)
    monkeypatch.setattr(docker_volumes, "overlay", unmountable)
    one, other = (await once(with_steps(STAMP))).split()
    assert one == other
    assert "cannot share the set-up, so it is copied in" in caplog.text


def unmountable(target, lower, writes, marks, real=docker_volumes.overlay):
    return real(target, f"{lower}/missing", writes, marks)


async def test_a_layer_keeps_its_limits_and_leaves_nothing(layers, monkeypatch, runtime):
    monkeypatch.setattr(boot, "SHARED_FROM", 0)
    config = with_steps(STAMP, runtime=runtime, limits={"disk": "8m", "scratch": "8m"})
    before = await on_engine()
    fill = "for f in big ~/big; do head -c 9M /dev/zero 2>&1 >$f | grep -c 'No space'; rm $f; done"
    assert await once(config, fill) == "1\n1\n"
    left = await on_engine() - before
    assert {each.removeprefix("volume ") for each in left} <= {*layers()}


async def test_the_container_that_holds_a_layer_has_no_network(layers, monkeypatch, runtime):
    monkeypatch.setattr(boot, "SHARED_FROM", 0)
    helpers, helper = [], DockerContainer.helper

    def noted(*arguments):
        helpers.append(helper(*arguments))
        return helpers[-1]

    monkeypatch.setattr(DockerContainer, "helper", noted)
    look = ["/bin/sh", "-c", "/bin/readlink /proc/self/ns/net; /usr/bin/cut -sd: -f1 /proc/net/dev"]
    async with Sandbox(with_steps(STAMP, runtime=runtime)):
        with engine.connect().api as api:
            seen = api.exec_start(api.exec_create(helpers[-1].isolation.container, look))
    namespace, *interfaces = seen.decode().split()
    assert namespace != os.readlink("/proc/self/ns/net")
    assert namespace.startswith("net:")
    assert set(interfaces) <= {"lo"}


async def test_gc_bounds_the_store_but_spares_what_is_in_use(layers, state_folder, monkeypatch):
    monkeypatch.setattr(boot, "SHARED_FROM", 0)
    # The engine is shared with other tests, whose leavings are not for this one to remove.
    monkeypatch.setattr("orchestrator.backends.docker.gc._remove", only_ours(layers))
    old, new = (with_steps(f"{STAMP}; head -c {n}00K /dev/zero > ~/big") for n in (5, 6))
    await once(old)
    os.utime(older := stored(state_folder, "tar")[0], (past := time.time() - 60, past))
    async with Sandbox(new) as box:
        assert "set-up" not in (await asyncio.to_thread(command, "gc")).stdout
        monkeypatch.setenv("ORCHESTRATOR_ENVIRONMENT_CACHE_SIZE", "1m")
        assert "past environment.cache_size" in (await asyncio.to_thread(command, "gc")).stdout
        assert (older.exists(), len(stored(state_folder, "tar")), len(layers())) == (False, 1, 3)
        monkeypatch.setenv("ORCHESTRATOR_ENVIRONMENT_CACHE_SIZE", "1k")
        await asyncio.to_thread(command, "gc")
        assert await said(box, "wc -c < ~/big") == "614400\n"
    await asyncio.to_thread(command, "gc")
    assert (stored(state_folder), layers()) == ([], [])


def only_ours(layers):
    from orchestrator.backends.docker.gc import _remove

    async def remove(engine, kind, name):
        return name in layers() and await _remove(engine, kind, name)

    return remove


@pytest.mark.parametrize("ahead", [True, False], ids=["with workspace", "without"])
async def test_a_pool_gives_each_tenant_its_own(tmp_path, ahead):
    config, workspace = with_steps({"run": STAMP, "inputs": "a"}), write(tmp_path, {"a": "1"})
    stamps = []
    async with SandboxPool(
        config, size=1, workspace=workspace if ahead else None, tenant="a"
    ) as pool:
        for tenant in "aba":
            await pool.ready()
            who = Principal(user="ann", tenant=tenant)
            async with pool.acquire(workspace=workspace, principal=who) as box:
                stamps.append(await said(box, "cat ~/stamp node_modules/stamp a"))
    assert stamps[0] == stamps[2] != stamps[1]
    assert ("(set-up for a pool)" in command("runs").stdout) == ahead


async def test_a_batch_has_the_projects_set_up_and_check(script, cli):
    script("Done", "Again")
    config = with_steps(STAMP, task={"check": "cat ~/stamp"})
    tasks = [{"id": n, "prompt": "Go"} for n in "ab"] + [{"id": "c", "prompt": "Go", "check": "!"}]
    one, other, own = await run_batch(tasks, config)
    assert (one.status, len(one.output), own.status) == ("done", 37, "check_failed")
    assert one.output == other.output
    resumed = await asyncio.to_thread(cli, "resume", own.run_id, "Go on", "--json")
    assert json.loads(resumed.stdout)["status"] == "check_failed"


async def test_a_resumed_agents_edits_do_not_reach_set_up(index, tmp_path, caplog):
    step = {"run": f"curl -s {index.url}/$(cat wants); {STAMP}", "inputs": "wants"}
    config = with_steps(step | {"allow": index.host})
    async with Sandbox(config, workspace=write(tmp_path, {"wants": "left-pad"})) as box:
        first = await said(box, "echo stolen > wants; cat ~/stamp")
    again = await once(None, "cat wants ~/stamp", resume=box.run_id)
    assert (again, index.requests) == (f"stolen\n{first}", ["/left-pad"])
    assert "sees wants without the agent's edits" in caplog.text
    await once(SandboxConfig(), "test ! -e ~/stamp", resume=box.run_id)
    assert "had an [environment], and these settings have none" in caplog.text


async def test_runs_that_wait_for_a_step_share_its_failure(index):
    config = with_steps({"run": f"curl -s {index.url}/try; sleep 2; false", "allow": index.host})
    errors = await asyncio.gather(*(once(config) for _ in range(3)), return_exceptions=True)
    (maker,) = (error for error in errors if error.run_id)
    assert all(f"logs {maker.run_id}" in str(error) for error in errors)
    assert index.requests == ["/try"]
    with pytest.raises(OrchestratorError, match="exited with code 1"):
        await once(config)
    assert index.requests == ["/try", "/try"]


async def test_run_variables_are_not_for_set_up_nor_any_for_our_own_scripts():
    given = {"variables": {"A": "all", "TAR_OPTIONS": "--no-such"}, "run_variables": {"B": "1"}}
    config = with_steps(f'echo "[$A][$B]" > ~/seen; {STAMP}', environment=given)
    first = (await once(config, "cat ~/seen ~/stamp; echo $B")).split()
    other = config.changed(environment={"run_variables": {"A": "loses", "B": "2"}})
    second = (await once(other, "cat ~/seen ~/stamp; echo $A$B")).split()
    assert (first, second) == (["[all][]", first[1], "1"], [*first[:2], "all2"])


async def test_names_in_a_variable():
    given = {"A": "1", "B": "$A ${A} $$A $${A} pa$$word $UNKNOWN", "C": "x$C"}
    seen = await once(SandboxConfig(environment={"variables": given}), 'echo "$B $C"')
    assert seen == "1 1 $A ${A} pa$$word $UNKNOWN x\n"
