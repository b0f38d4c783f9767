"""What checkpoints add to a long task: `python -m benchmarks.checkpoints`.

Each of 50 calls writes a file into a workspace of 2,000. The model answers at once, so it hides
nothing. Without checkpoints, the work is saved only at the end of the turn.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from claude_agent_sdk import ClaudeAgentOptions, ResultMessage

from benchmarks.setting import clean_state
from benchmarks.start import measure, report
from orchestrator import Sandbox, SandboxConfig
from orchestrator.run.saver import Saver
from orchestrator.testing import ScriptedModel, ToolUse

CALLS, FILES, FOLDERS = 50, 2000, 100
STEPS = [ToolUse("Bash", {"command": f"echo {n} > {n % FOLDERS}/new-{n}"}) for n in range(CALLS)]


async def nothing(*_):
    pass


async def task(model, workspace, runtime, checkpoints, prompt):
    off = mock.patch.multiple(Saver, follow=nothing, before_call=nothing)
    options = ClaudeAgentOptions(allowed_tools=["Bash"])
    with contextlib.nullcontext() if checkpoints else off:
        began = time.monotonic()
        async with (
            Sandbox(SandboxConfig(runtime=runtime), workspace=workspace) as box,
            box.client(options) as client,
        ):
            await client.query(prompt)
            async for message in client.receive_response():
                if isinstance(message, ResultMessage):
                    ended = time.monotonic()
    model.requests.clear()  # or each round would be slower than the last
    assert len((await box.changes()).files) == CALLS
    return ended - began


async def main(arguments):
    with tempfile.TemporaryDirectory() as name, ScriptedModel([*STEPS, "Done"]) as model:
        os.environ.update(model.environment)
        for number in range(FILES):
            file = Path(name, str(number % FOLDERS), f"{number}.txt")
            file.parent.mkdir(exist_ok=True)
            file.write_text(f"line {number}\n" * 200)
        arms, times = {}, {}
        for runtime, label, rounds in [("runc", "runc", 31), ("runsc", "gVisor", 9)]:
            arm, without = functools.partial(task, model, name, runtime), f"Without, {label}"
            pair = {
                without: (functools.partial(arm, False), {}),
                f"With checkpoints, {label}": (functools.partial(arm, True), {without: 1.05}),
            }
            arms |= pair
            times |= await measure(pair, 2 if arguments.quick else rounds)
        report("50 calls that each write a file", arms, times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    with clean_state():
        asyncio.run(main(parser.parse_args()))
