"""Download speed through the proxy against raw Docker attach, and host memory with a slow reader.

The client is curl in a real sandbox. The server is another process on loopback, so this process
holds only the proxy and the host's end of the pipe.
"""

import argparse
import asyncio
import multiprocessing
import operator
import os
import statistics
import subprocess
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.setting import clean_state
from orchestrator.backends import launch
from orchestrator.backends.base import Launch
from orchestrator.config import SandboxConfig
from orchestrator.config.base import GIB, MIB
from orchestrator.errors import Status
from orchestrator.layout import PROXY_PORT, PYTHON
from orchestrator.principal import Principal
from orchestrator.proxy.proxy import Proxy
from orchestrator.proxy.setup import prepare
from orchestrator.records.runs import RunStore
from orchestrator.wire.guest import BOOT_COMMAND, Guest
from tests.proxy.server import serving

BLOCK = os.urandom(MIB)
LIFETIME = 1800
RAW = "Raw Docker attach"
PATHS = {
    "HTTPS, tunnelled": "https://tunnel.example.com",
    "Plain HTTP": "http://tunnel.example.com",
    "HTTPS, with a rule": "https://rule.example.com",
    "HTTPS, with a credential": "https://credential.example.com",
}
SLOW_PATHS = ["HTTPS, tunnelled", "HTTPS, with a credential"]
SINK = """
import os, sys
print(flush=True)
left = int(sys.argv[1])
while left:
    left -= len(os.read(0, 2**20))
print(flush=True)
os.read(0, 1)
"""


def serve(pipe):
    def answer(seen):
        size = int(seen.target[1:])
        yield b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size
        yield from [BLOCK] * (size // MIB)

    with serving(answer) as server:
        pipe.send((server.server_port, server.authority.certificate))
        pipe.recv()


async def raw_attach(config, size):
    """Bytes a second into a container's stdin, with no frames, guest or proxy."""
    async with launch(config, Launch([PYTHON, "-c", SINK, str(size)], LIFETIME)) as container:
        await container.pipe.receive()
        start = time.perf_counter()
        for _ in range(size // MIB):
            await container.pipe.send(BLOCK)
        await container.pipe.receive()
        return size / (time.perf_counter() - start)


@asynccontextmanager
async def downloader(config, port):
    async with (
        launch(config, Launch(BOOT_COMMAND, LIFETIME)) as container,
        Guest.boot(container.pipe, config.limits, lifetime=LIFETIME) as guest,
    ):
        setup = await prepare(guest, config.network, PROXY_PORT)
        run = RunStore(config.records).begin(Principal.local())
        guest.listen(PROXY_PORT, Proxy(config, run, setup).serve)

        async def download(site, size, *flags):
            report = "%{size_download} %{time_total} %{time_starttransfer}"
            curl = ["curl", "-sSf", "-o", "/dev/null", "-w", report, f"{site}:{port}/{size}"]
            process = await guest.spawn([*curl, *flags], env=setup.environment)
            done = await process.communicate(limit=MIB)
            received, total, first_byte = map(float, done.stdout.split())
            assert received == size, done.stderr
            return size / (total - first_byte)

        yield download
        run.finish(Status.DONE)


def resident():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024


async def growth(download):
    """The most that this process grows by while `download` runs."""
    before = peak = resident()
    task = asyncio.create_task(download)
    while not (await asyncio.wait([task], timeout=0.2))[0]:
        peak = max(peak, resident())
    task.result()
    return peak - before


async def measure(runtime, port, quick):
    size, slow_size, rounds = (16 * MIB, 16 * MIB, 1) if quick else (256 * MIB, GIB, 3)
    network = {
        "mode": "proxy",
        "allow": [f"tunnel.example.com:{port}"],
        "rules": [
            {"host": f"rule.example.com:{port}"},
            {"host": f"credential.example.com:{port}", "credential": {"env": "BENCHMARK_TOKEN"}},
        ],
        "addresses": {site.partition("//")[2]: "127.0.0.1" for site in PATHS.values()},
    }
    config = SandboxConfig(runtime=runtime, network=network)
    speeds = {name: [] for name in [RAW, *PATHS]}
    async with downloader(config, port) as download:
        for _ in range(rounds):  # in turns, so that a busy moment slows them all alike
            speeds[RAW].append(await raw_attach(config, size))
            for name, site in PATHS.items():
                speeds[name].append(await download(site, size))
        for name, samples in speeds.items():
            speed, grown = statistics.median(samples), ""
            share = statistics.median(map(operator.truediv, samples, speeds[RAW]))
            if name in SLOW_PATHS and runtime == "runc":  # the host's side is the same for both
                slowly = download(PATHS[name], slow_size, "--limit-rate", f"{speed / 2:.0f}")
                grown = f"{await growth(slowly) / MIB:.1f}"
            print(f"| {runtime} | {name} | {speed / 1e6:.0f} | {share:.0%} | {grown} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run: 16 MiB, runc only")
    quick = parser.parse_args().quick
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
    port, certificate = ours.recv()
    with clean_state() as folder:
        (bundle := Path(folder, "ca.pem")).write_bytes(certificate)
        os.environ["SSL_CERT_FILE"] = str(bundle)
        os.environ["BENCHMARK_TOKEN"] = "made-up-" + os.urandom(16).hex()
        slow = f"Host growth in MiB, {'16 MiB' if quick else '1 GiB'} read at half speed"
        print(f"| Runtime | Path | MB/s | Of raw attach | {slow} |\n|---|---|---|---|---|")
        for runtime in ["runc"] if quick else ["runc", "runsc"]:
            asyncio.run(measure(runtime, port, quick))


if __name__ == "__main__":
    main()
