"""Each fault ends a real run with a clear error, in good time, and leaves nothing behind."""

import asyncio
import errno
import os
import socket
import struct
import subprocess
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import pytest
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator import OrchestratorError, Sandbox, SandboxConfig, SandboxError, Status, query
from orchestrator.backends.docker.address import find
from orchestrator.backends.docker.engine import describe
from orchestrator.records.runs import RunStore
from orchestrator.testing import Reply, ToolUse
from tests.proof.leaks import nothing_left
from tests.support.engines import spare_engine

pytestmark = pytest.mark.engine

PROMPTLY = 10  # seconds from a fault to its error: the product's promise, not a speed test
OPTIONS = ClaudeAgentOptions(permission_mode="bypassPermissions")
ON_DISK = {"storage": "disk"}  # so that there is a volume to leave behind
LONG_COMMAND = ToolUse("Bash", {"command": "echo saved > work; touch /tmp/busy; sleep 100"})


@asynccontextmanager
async def busy_agent(config):
    """A sandbox and its client, once the agent is in the middle of LONG_COMMAND."""
    async with Sandbox(config) as box, box.client(OPTIONS) as client:
        await client.query("Work.")
        await box.exec(["sh", "-c", "until [ -e /tmp/busy ]; do sleep 0.05; done"])
        await box.changes()
        yield box, client


async def error_after(fault, client):
    """What the program that is reading the conversation gets once `fault` has happened."""
    await fault
    async with asyncio.timeout(PROMPTLY):
        with pytest.raises(OrchestratorError) as raised:
            async for _ in client.receive_response():
                pass
    return raised.value


def last_run():
    return RunStore(SandboxConfig().records).find("last")


async def test_the_container_is_killed(script, runtime):
    script(LONG_COMMAND)
    config = SandboxConfig(runtime=runtime, workspace=ON_DISK)
    async with nothing_left(), busy_agent(config) as (box, client):
        engine = await describe(find())
        kill = engine.call("POST", f"/containers/{box.isolation.container}/kill")
        error = await error_after(kill, client)
    assert "was killed" in str(error)
    assert (last_run().status, last_run().error) == (Status.SANDBOX_FAILED, str(error))
    assert "+saved" in (await box.changes()).patch


async def test_the_engine_restarts(script, monkeypatch):
    script(LONG_COMMAND)
    with spare_engine() as spare, monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", spare.environment["DOCKER_HOST"])
        async with nothing_left(children=False):
            async with busy_agent(SandboxConfig(workspace=ON_DISK)) as (box, client):
                error = await error_after(asyncio.to_thread(spare.daemon.stop), client)
            await asyncio.to_thread(spare.daemon.start)
            async with Sandbox(resume=box.run_id) as again:
                assert await again.read_file("work") == b"saved\n"
    assert isinstance(error, SandboxError)
    assert "engine" in str(error)


async def test_the_pipe_is_cut_in_the_middle_of_a_frame(monkeypatch):
    """Here the connection to the engine breaks. In the hostile guest's tests, the guest stops."""
    async with nothing_left(), Sandbox(SandboxConfig(workspace=ON_DISK)) as box:
        pipe = box._live.container.launched.pipe
        receive = pipe.receive

        async def cut_short(size):
            data = await receive(size)
            if len(data) > 1000:
                await pipe.aclose()
                return data[:500]
            return data

        monkeypatch.setattr(pipe, "receive", cut_short)
        async with asyncio.timeout(PROMPTLY):
            with pytest.raises(SandboxError, match="connection to the sandbox was lost"):
                await box.exec(["head", "-c", "10000000", "/dev/zero"])
    assert box.status == Status.SANDBOX_FAILED


@asynccontextmanager
async def resetting(url, times):
    """A relay to the model that resets its first `times` replies after their first bytes."""
    resets, connections = [], []

    async def forward(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)

    async def relay(reader, writer):
        connections.append(asyncio.current_task())
        from_model, to_model = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        asking = asyncio.create_task(forward(reader, to_model))
        try:
            if len(resets) >= times:
                await forward(from_model, writer)
                return
            resets.append(await from_model.readuntil(b"Hello"))
            writer.write(resets[-1])
            await asyncio.sleep(0.1)
            abort = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, abort)
        finally:
            asking.cancel()
            writer.transport.abort()
            to_model.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", resets
        for connection in connections:
            connection.cancel()


@pytest.mark.parametrize(("times", "status"), [(1, Status.DONE), (1000, Status.FAILED)])
async def test_the_model_resets_a_reply(times, status, script):
    model = script(Reply(["Hello, and a good deal more."]))
    options = ClaudeAgentOptions(env={"CLAUDE_CODE_MAX_RETRIES": "1"})
    async with nothing_left(), resetting(model.url, times) as (url, resets):
        box = Sandbox(SandboxConfig(gateway={"base_url": url}))
        async with box, box.client(options) as client, asyncio.timeout(PROMPTLY):
            await client.query("Greet me.")
            *_, result = [message async for message in client.receive_response()]
    assert b"text/event-stream" in resets[0]
    assert box.status == status
    assert ("API Error" if result.is_error else "a good deal more") in result.result
    assert box.cost_usd > 0


@contextmanager
def small_disk(folder):
    """A real file system for the state folder. Yields a function that fills it."""
    if os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("mounting a file system needs root")

    def fill():
        with open(folder / "filler", "wb", buffering=0) as file, pytest.raises(OSError) as raised:
            while True:
                file.write(bytes(4096))
        assert raised.value.errno == errno.ENOSPC

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "none", folder], check=True)
    try:
        yield fill
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("moment", ["first use", "start", "mid-run", "end"])
async def test_the_state_disk_is_full(moment, script, state_folder, tmp_path):
    (tmp_path / "file").write_text("text")

    def at(now, step=None):
        if now == moment:
            fill()
        return step

    write = ToolUse("Bash", {"command": "head -c 100000 /dev/urandom > new"})
    script(lambda _: at("mid-run", write), lambda _: at("end", "Done."))
    options = ClaudeAgentOptions(permission_mode="bypassPermissions", cwd=tmp_path)
    with small_disk(state_folder) as fill:
        async with nothing_left():
            at("first use")
            if moment == "start":
                async with Sandbox():
                    pass
                fill()
            async with asyncio.timeout(30):
                with pytest.raises(
                    OrchestratorError, match=r"No space left|disk is full"
                ) as raised:
                    async for _ in query(prompt="Work.", options=options):
                        pass
        assert raised.value.status == Status.SANDBOX_FAILED
        (state_folder / "filler").unlink()
        async with Sandbox(workspace=tmp_path) as box:
            assert await box.read_file("file") == b"text"
        assert [
            run.id for run in RunStore(SandboxConfig().records).list(status=Status.RUNNING)
        ] == []
