"""Start-up and a long task against no sandbox and the recipe: `python -m benchmarks.start`.

Each round runs every arm once, in a shuffled order, so that a slow spell falls on all alike.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions

import orchestrator
from benchmarks import chart, recipe
from benchmarks.setting import clean_state, model_apart
from orchestrator import SandboxConfig, SandboxPool
from orchestrator.testing import ScriptedModel

REPO = Path(__file__).parents[1] / "examples/demo/repo"
LONG = '[ToolUse("Bash", {"command": f"echo {n}"}) for n in range(50)] + ["Done"]'
RULES = [
    {"tool": "Bash", "match": {"command": f"tool{n} *"}, "decision": "deny"} for n in range(20)
]
IDLE_SECONDS = {"runc": 1, "runsc": 2}  # for a pool's binary to finish starting


class Arms:
    """Each method runs one task, and returns how long it took."""

    def __init__(self, folder, model, socket):
        self.model = model
        self.workspace, mounted = folder / "repo", folder / "mounted"
        shutil.copytree(REPO, self.workspace)
        (self.workspace / "CLAUDE.md").write_text("Run the tests before you finish.\n")
        identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.com"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
            subprocess.run(["git", "-C", self.workspace, *command], check=True)
        shutil.copytree(self.workspace, mounted)
        subprocess.run(["chown", "-R", "1000:1000", mounted], check=True)
        self.home = folder / "home"
        self.wrappers = {
            "runc": recipe.wrapper(folder, "runc", socket, mounted),
            "runsc": recipe.wrapper(folder, recipe.GVISOR, socket, mounted),
        }

    async def no_sandbox(self, prompt):
        env = {"HOME": str(self.home), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        options = self._options(cwd=self.workspace, env=env)
        return await self._timed(claude_agent_sdk.query(prompt=prompt, options=options))

    async def recipe(self, runtime, prompt, **more):
        options = self._options(cli_path=self.wrappers[runtime], **more)
        return await self._timed(claude_agent_sdk.query(prompt=prompt, options=options))

    async def cold(self, runtime, prompt, backend="docker"):
        options = self._options(cwd=self.workspace)
        config = self._config(runtime).changed(backend=backend)
        return await self._timed(orchestrator.query(prompt=prompt, options=options, config=config))

    async def warm(self, runtime, ahead, prompt):
        options = self._options()

        async def messages():
            async with pool.acquire(workspace=self.workspace) as box, box.client(options) as client:
                await client.query(prompt)
                async for message in client.receive_response():
                    yield message

        loaded = self.workspace if ahead else None
        async with SandboxPool(self._config(runtime), options, size=1, workspace=loaded) as pool:
            await pool.ready()
            await asyncio.sleep(IDLE_SECONDS[runtime])
            return await self._timed(messages())

    def _options(self, **options):
        return ClaudeAgentOptions(allowed_tools=["Bash"], **options)

    def _config(self, runtime):
        return SandboxConfig(runtime=runtime, policy={"rules": RULES})

    async def _timed(self, messages):
        """To the first request if the model is in this process, and else to the result."""
        requests = self.model.requests if self.model else []
        requests.clear()
        began = time.monotonic()
        async for message in messages:
            if isinstance(message, claude_agent_sdk.ResultMessage):
                assert message.result == "Done", message
                ended = time.monotonic()
        if self.model:
            assert "Run the tests before" in str(requests[0].body)
            ended = requests[0].received_at
        return ended - began


def plan(arms):
    """Label: what to run, and the ratio aimed for by the label of each baseline."""
    bind, none = functools.partial, "No sandbox"
    bubblewrap = bind(arms.cold, None, backend="bubblewrap")
    start = {
        none: (arms.no_sandbox, {}),
        "Warm, workspace loaded ahead, runc": (bind(arms.warm, "runc", True), {none: 0.4}),
        "Warm, workspace at acquire, runc": (bind(arms.warm, "runc", False), {none: 0.8}),
        "Warm, workspace loaded ahead, gVisor": (bind(arms.warm, "runsc", True), {none: 1.0}),
        "Cold, bubblewrap": (bubblewrap, {none: 1.4, "Recipe, runc": 0.7}),
    }
    long = {}
    for runtime, name in [("runc", "runc"), ("runsc", "gVisor")]:
        for table, ours, target in [(start, "Cold", 1.1), (long, "Sandbox", 1.15)]:
            table[f"Recipe, {name}"] = (bind(arms.recipe, runtime), {})
            table[f"{ours}, {name}"] = (bind(arms.cold, runtime), {f"Recipe, {name}": target})
    # The floor: what the binary and the SDK take to show a host each call and the conversation.
    hooks = {"PreToolUse": [claude_agent_sdk.HookMatcher(hooks=[no_opinion])]}
    watched = bind(arms.recipe, "runc", hooks=hooks, extra_args={"session-mirror": None})
    long["Recipe with an empty hook and a transcript, runc"] = (watched, {"Recipe, runc": ""})
    return start, long


async def no_opinion(*_):
    return {}


async def measure(arms, rounds):
    times, order = {label: [] for label in arms}, list(arms)
    shuffle = random.Random(0).shuffle
    for round_ in range(1 + rounds):  # the first only fills caches
        shuffle(order)
        for label in order:
            measured = await arms[label][0]("Go")
            await asyncio.sleep(0.2)  # the engine tidies up after a container has gone
            if round_:
                times[label].append(measured)
    return times


def report(title, arms, times):
    print(f"| {title} | Median | Middle half | Ratio | Target |\n|---|--:|--:|---|--:|")
    for label, (_, targets) in arms.items():
        low, median, high = statistics.quantiles(times[label], n=4, method="inclusive")
        ratios = [f"{median / statistics.median(times[each]):.2f} x {each}" for each in targets]
        aims = "; ".join(map(str, targets.values()))
        spread = f"{low:.3f} to {high:.3f}"
        print(f"| {label} | {median:.3f} s | {spread} | {'; '.join(ratios)} | {aims} |")
    print(flush=True)


@contextlib.asynccontextmanager
async def arms_for(model):
    port = int(os.environ["ANTHROPIC_BASE_URL"].rpartition(":")[2])
    with tempfile.TemporaryDirectory() as name:
        async with recipe.model_socket(Path(name, "model.sock"), port) as socket:
            yield Arms(Path(name), model, socket)


async def main(arguments):
    with ScriptedModel(["Done"]) as model:
        os.environ.update(model.environment)
        async with arms_for(model) as arms:
            times = await measure(start := plan(arms)[0], 2 if arguments.quick else 15)
    report("Time to the first model request", start, times)
    if arguments.chart:
        Path(arguments.chart).write_text(chart.bars(times))
    with model_apart(LONG):  # or its threads would take turns with the gateway
        async with arms_for(None) as arms:
            times = await measure(long := plan(arms)[1], 2 if arguments.quick else 9)
    report("A task of 50 tool calls, to its result", long, times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--chart", metavar="FILE", help="also draw the start-up times, as SVG")
    with recipe.engine_for_both(), clean_state():
        asyncio.run(main(parser.parse_args()))
