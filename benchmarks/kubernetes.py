"""What a pod costs: `scripts/test-kubernetes -- python -m benchmarks.kubernetes`.

It measures whichever cluster the settings name. Each pod runs the guest and no agent.
"""

import asyncio
import resource
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from benchmarks.setting import clean_state
from orchestrator.backends import launch
from orchestrator.backends.base import Launch
from orchestrator.config import SandboxConfig
from orchestrator.tasks import background
from orchestrator.wire.guest import BOOT_COMMAND, Guest

LIFETIME = 600


@asynccontextmanager
async def started(config: SandboxConfig) -> AsyncIterator[Guest]:
    async with (
        launch(config, Launch(BOOT_COMMAND, LIFETIME)) as pod,
        Guest.boot(pod.pipe, config.limits, lifetime=LIFETIME) as guest,
    ):
        yield guest


async def seconds_to_start(config: SandboxConfig) -> float:
    began = time.perf_counter()
    async with started(config):
        return time.perf_counter() - began


async def megabytes_a_second(guest: Guest, megabytes: int) -> float:
    began = time.perf_counter()
    async with await guest.spawn(["head", "-c", f"{megabytes}MB", "/dev/zero"]) as process:
        received = sum([len(data) async for data in process.stdio])
    return received / 1e6 / (time.perf_counter() - began)


async def round_trip_seconds(guest: Guest) -> float:
    times = []
    async with await guest.spawn(["cat"]) as process:
        for _ in range(200):
            began = time.perf_counter()
            await process.stdio.send(b".")
            await process.stdio.receive()
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def peak_kibibytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def measure(rounds: int, crowd: int, megabytes: int) -> dict[str, str]:
    # Small requests, so that the scheduler fits the crowd on one small node.
    small = {"cpu_request": 0.01, "memory_request": "64m"}
    config = SandboxConfig.load(backend="kubernetes", kubernetes=small)
    alone = statistics.median([await seconds_to_start(config) for _ in range(rounds)])
    guests: asyncio.Queue[Guest] = asyncio.Queue()

    async def keep() -> None:
        async with started(config) as guest:
            guests.put_nowait(guest)
            await anyio.sleep_forever()

    memory, cpu, began = peak_kibibytes(), time.process_time(), time.perf_counter()
    async with background(*[keep] * crowd):
        guest, *_ = [await guests.get() for _ in range(crowd)]
        return {
            "Start, one at a time (median)": f"{alone:.2f} s",
            f"Start, {crowd} at once (until the last)": f"{time.perf_counter() - began:.1f} s",
            "Host CPU for each start": f"{(time.process_time() - cpu) / crowd * 1000:.0f} ms",
            "Host memory for each pod": f"{(peak_kibibytes() - memory) / crowd:.0f} KiB",
            "Round trip on the pipe (median)": f"{await round_trip_seconds(guest) * 1000:.2f} ms",
            "Pod to host": f"{await megabytes_a_second(guest, megabytes):.0f} MB/s",
        }


def main() -> None:
    with clean_state():
        figures = asyncio.run(measure(1, 2, 5) if "--quick" in sys.argv else measure(9, 50, 200))
    print("| Kubernetes | |\n|---|---|")
    for name, figure in figures.items():
        print(f"| {name} | {figure} |")


if __name__ == "__main__":
    main()
