"""How the host's CPU time grows with the length of a task: `python -m benchmarks.growth`."""

import asyncio
import statistics
import sys
import time

from claude_agent_sdk import ClaudeAgentOptions

import orchestrator
from benchmarks.setting import clean_state, model_apart
from benchmarks.start import REPO, RULES

TARGET = 12


async def cpu_seconds(calls):
    options = ClaudeAgentOptions(allowed_tools=["Bash"], cwd=REPO)
    config = orchestrator.SandboxConfig(policy={"rules": RULES})
    began = time.process_time()
    task = orchestrator.query(prompt=f"<{calls}>", options=options, config=config)
    result = [message async for message in task][-1]
    assert (result.result, result.num_turns) == ("Done", calls + 1), result
    return time.process_time() - began


async def measure(short, long, rounds):
    await cpu_seconds(short)  # pays the process's one-off costs
    times = {short: [], long: []}
    for calls in [short, long, short] * rounds:
        times[calls].append(await cpu_seconds(calls))
    base, grown = (statistics.median(times[calls]) for calls in (short, long))
    print("| Tool calls | Host CPU | For each call | Ratio | Target |\n|--:|--:|--:|--:|--:|")
    print(f"| {short} | {base:.2f} s | {base / short * 1000:.1f} ms | | |")
    cells = f"{grown:.2f} s | {grown / long * 1000:.1f} ms | {grown / base:.1f} x | {TARGET}"
    print(f"| {long} | {cells} |")


if __name__ == "__main__":
    short, long, rounds = (2, 20, 1) if "--quick" in sys.argv else (50, 500, 3)
    steps = '[ToolUse("Bash", {"command": f"echo {n}"}) for n in range(calls)] + ["Done"]'
    scripts = f'branches={{f"<{{calls}}>": {steps} for calls in {short, long}}}'
    with clean_state(), model_apart(scripts):
        asyncio.run(measure(short, long, rounds))
