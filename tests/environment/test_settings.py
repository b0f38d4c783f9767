"""Settings of the environment that are refused, each with its cause, and logs that are cut."""

import asyncio

import pytest

from orchestrator import ConfigError, Principal, SandboxConfig, Status
from orchestrator.records import logs
from orchestrator.records.runs import RunStore
from orchestrator.store import setups

WEB = '[[environment.services]]\nname = "web"\nport = 8000\ncommand = "serve"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('environment.packages = ["-oAPT::x=y"]', "not a Debian package"),
        ('environment.packages = ["./local.deb"]', "not a Debian package"),
        ('environment.variables.ANTHROPIC_API_KEY = "x"', "stays on the host"),
        ('environment.variables.https_proxy = "x"', "the sandbox's own"),
        ('environment.variables."A B" = "x"', "only letters"),
        ("environment.variables.PYTHON = 3.10", "in quotes"),
        ('[[environment.setup]]\nrun = "a"\ninput = "b"', "inputs"),
        ('[environment.setup]\nrun = "a"', r"\[\[environment.setup\]\]"),
        (WEB + WEB.replace("8000", "8001"), "two services are called web"),
        (WEB + WEB.replace("web", "db"), "8000"),
        (WEB + '[[network.forwards]]\nport = 8000\nto = "db.example.com:1"', "8000"),
        (WEB.replace("8000", "80"), "from 1024 up"),
        (WEB.replace("8000", "17701"), "itself uses"),
        (WEB.replace('"web"', '"../web"'), "name"),
        (WEB + 'writable = "/proc/sys"', "whole path"),
        (WEB.replace('command = "serve"', ""), "a command, an image or both"),
        ('[[network.forwards]]\nport = 6379\nto = "cache.example.com"', "HOST:PORT"),
        ('network.publish = "0.0.0.0:8000:8000"', "always on the host's loopback"),
    ],
)
def test_refused(tmp_path, text, words):
    (file := tmp_path / "config.toml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        SandboxConfig.load(file)


@pytest.mark.parametrize("filler", [b"line\n", b"word ", b"x"])
def test_the_cut_in_a_log_leaves_no_part_of_a_secret(filler):
    run = RunStore(SandboxConfig().records).begin(Principal(user="u"))
    run.trail.conceal(secret := "ZQ" * 10)
    for before in range(4985, 5001, 3):
        log, side = logs.Log(run, "check", 10_000), (filler * before)[:before]
        for piece in (side, secret.encode(), filler * 9000, secret.encode(), side):
            log.add(piece)
        log.write(log.snapshot())
    run.finish(Status.DONE)
    for _, text in logs.read(run.folder):
        assert "bytes left out" in text
        assert "ZQ" not in text


async def test_a_turn_is_not_taken_on_a_lock_that_gc_has_removed(state_folder):
    waiting = asyncio.Event()

    async def second():
        async with setups.turn("key", waiting.set):
            return (state_folder / "setups/v1/key.lock").exists()

    async with setups.turn("key", waiting.set):
        task = asyncio.create_task(second())
        await waiting.wait()
        (state_folder / "setups/v1/key.lock").unlink()
    assert await task
