"""What each sandbox costs, idle and at work, from 10 to 300: `python -m benchmarks.density`."""

import argparse
import asyncio
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions

from benchmarks.setting import clean_state, model_apart
from orchestrator import SandboxConfig, SandboxPool, Status
from orchestrator.backends import ownership
from orchestrator.backends.docker import engine

OPTIONS = ClaudeAgentOptions(allowed_tools=["Bash"])
SCRIPT = '[ToolUse("Bash", {"command": "echo done > out"}), "Done"]'
MIB = 2**20


def own_memory():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def container_memory():
    """The mean of what `docker stats` shows for this process's containers, on a few of them."""
    api = engine.connect().api
    ours = api.containers(filters={"label": f"{ownership.OWNER}={ownership.current()}"})
    figures = [api.stats(each, stream=False, one_shot=True)["memory_stats"] for each in ours[:10]]
    used = [each["usage"] - each["stats"].get("inactive_file", 0) for each in figures]
    return sum(used) / len(used)


async def task(pool, everyone):
    async with pool.acquire() as box, box.client(OPTIONS) as client:
        await client.query("Go")
        [message async for message in client.receive_response()]
        await everyone.wait()  # so that all really are open at once
    return box.status == Status.DONE and (await box.changes()).files == ["out"]


async def measure(runtime, count):
    config = SandboxConfig(runtime=runtime)
    async with SandboxPool(config, OPTIONS, size=1) as pool:  # pays the process's one-off costs
        await task(pool, asyncio.Barrier(1))
    memory, descriptors = own_memory(), len(os.listdir("/proc/self/fd"))
    cpu, began = time.process_time(), time.monotonic()
    async with SandboxPool(config, OPTIONS, size=count) as pool:
        await pool.ready()
        await asyncio.sleep(3 + count / 10)
        cpu_so_far = time.process_time() - cpu  # measuring memory takes CPU time too
        idle = own_memory() - memory
        descriptors = len(os.listdir("/proc/self/fd")) - descriptors
        inside = await asyncio.to_thread(container_memory)
        cpu, everyone = time.process_time(), asyncio.Barrier(count + 1)
        tasks = [asyncio.create_task(task(pool, everyone)) for _ in range(count)]
        await asyncio.sleep(0)  # each claims its sandbox, and the pool closes before it refills
    await asyncio.wait(
        [*tasks, asyncio.create_task(everyone.wait())], return_when="FIRST_COMPLETED"
    )
    cpu_so_far += time.process_time() - cpu
    busy, cpu = own_memory() - memory, time.process_time()
    finished = sum(await asyncio.gather(*tasks))
    cells = [
        f"{count} under {runtime}",
        f"{finished} in {time.monotonic() - began:.0f} s",
        *(f"{figure / MIB:.2f} MiB" for figure in (inside, idle / count, busy / count)),
        f"{(cpu_so_far + time.process_time() - cpu) / count * 1000:.0f} ms",
        f"{descriptors / count:.1f}",
    ]
    print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--row", nargs=2, metavar=("RUNTIME", "COUNT"), help="measure one row")
    arguments = parser.parse_args()
    if arguments.row:
        with clean_state(), model_apart(SCRIPT):
            asyncio.run(measure(arguments.row[0], int(arguments.row[1])))
        return
    print(
        "| Sandboxes | Finished | Container, idle | Host, idle | Host, at work | Host CPU "
        "| Descriptors, idle |\n|---|--:|--:|--:|--:|--:|--:|",
        flush=True,
    )
    rows = [("runc", 2)] if arguments.quick else [("runc", 10), ("runc", 300), ("runsc", 10)]
    for runtime, count in rows:  # each in a new process, whose memory no earlier row has grown
        command = [sys.executable, "-m", "benchmarks.density", "--row", runtime, str(count)]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
