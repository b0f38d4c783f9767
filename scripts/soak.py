"""Many real runs at once, some of them killed at random. Fails on lost work, a leak or a bad trail.

    python scripts/soak.py [--runs 500] [--at-once 25] [--seed 1] [--runtime runsc]

The engine and Claude Code are real and the model is scripted. The seed fixes each run's fate and
when it comes, though not what the run happens to be doing then. Each killed run is resumed,
and the model does only what its conversation does not show as done.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKError

from orchestrator import ConfigError, OrchestratorError, Sandbox, SandboxConfig, Status
from orchestrator.backends.docker import api
from orchestrator.records import verify
from orchestrator.records.runs import RunStore
from orchestrator.testing import ModelRequest, ScriptedModel, ToolUse

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.setting import clean_state
from tests.proof import leaks
from tests.support import kills

FATES = {"left alone": 7, "task cancelled": 1, "container killed": 1, "agent killed": 1}
# A kill may come too late to matter, so any run may be done.
ENDINGS = {
    "left alone": set(),
    "task cancelled": {Status.INTERRUPTED},
    "container killed": {Status.SANDBOX_FAILED},
    "agent killed": {Status.FAILED},
}
RUN_SECONDS = 600  # after which a run counts as hung
FILES = [f"file-{number}" for number in range(5)]
OPTIONS = ClaudeAgentOptions(permission_mode="bypassPermissions")


def next_step(request: ModelRequest) -> ToolUse | str:
    for name in FILES:
        if f"wrote {name}" not in request.tool_results:
            return ToolUse("Bash", {"command": f"sleep 0.05; touch {name} && echo wrote {name}"})
    return "Done."


async def ask(box: Sandbox, prompt: str = "Write the files.") -> None:
    async with box.client(OPTIONS) as client:
        await client.query(prompt)
        async for _ in client.receive_response():
            pass


class Soak:
    def __init__(self, config: SandboxConfig, project: Path) -> None:
        self.config, self.project = config, project
        self.endings: Counter[tuple[str, str]] = Counter()
        self.problems: list[str] = []
        self.typical = 1.0  # seconds that the last whole run took, over which kills are spread

    async def run(self, fate: str, moment: float) -> None:
        box, started = Sandbox(self.config, workspace=self.project), asyncio.Event()
        work = asyncio.create_task(self._work(box, started))
        kill = asyncio.create_task(self._kill(fate, moment, box, started, work))
        await asyncio.wait([work], timeout=RUN_SECONDS)
        kill.cancel()
        await asyncio.wait([kill])
        if not work.done():
            work.cancel()
            self.problems.append(f"a run ({fate}) hung")
            return
        error = None if work.cancelled() else work.exception()
        status = box.status if started.is_set() else Status.INTERRUPTED
        self.endings[fate, status] += 1
        expected = status in ENDINGS[fate] and (started.is_set() or not error)
        if status == Status.DONE and not work.cancelled():
            expected = not error and (await box.changes()).files == FILES
        elif status == Status.DONE:
            expected = True
        if not expected or not isinstance(error, OrchestratorError | ClaudeSDKError | None):
            self.problems.append(f"a run ({fate}) ended as {status}: {error!r}")
        elif status != Status.DONE and started.is_set():
            await asyncio.wait_for(self._resume(fate, box.run_id), RUN_SECONDS)

    async def _resume(self, fate: str, run_id: str) -> None:
        box = Sandbox(self.config, resume=run_id)
        try:
            async with box:
                await ask(box, "Go on.")
        except ConfigError as error:
            if "before its first save" not in str(error):
                raise
            self.endings[fate, "nothing to resume, and said so"] += 1
            return
        if (files := (await box.changes()).files) == FILES:
            self.endings[fate, "resumed, with all its files"] += 1
        else:
            self.problems.append(f"a run ({fate}) was resumed, and ended with only {files}")

    async def _work(self, box: Sandbox, started: asyncio.Event) -> None:
        began = time.monotonic()
        async with box:
            started.set()
            await ask(box)
        self.typical = time.monotonic() - began

    async def _kill(
        self, fate: str, moment: float, box: Sandbox, started: asyncio.Event, work: asyncio.Task
    ) -> None:
        await asyncio.sleep(moment * self.typical)
        if fate == "task cancelled":
            work.cancel()
        await started.wait()
        with contextlib.suppress(OrchestratorError, api.EngineRefused):  # it has ended already
            if fate == "container killed":
                await kills.kill(box.isolation.container)
            elif fate == "agent killed":
                await box.exec(["sh", "-c", "kill -KILL -1"])  # all inside but the guest

    def check_records(self) -> int:
        """Returns how many trails verified."""
        verified = 0
        for run in RunStore(self.config.records).list():
            found, _ = verify.verify(run.folder, run=run.id, last_hash=run.audit_hash)
            verified += found.by == "complete"
            if found.by != "complete" or run.status in (Status.RUNNING, Status.CRASHED):
                self.problems.append(f"run {run.id} is {run.status}; its trail is {found.by}")
        return verified


def resident_mib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 2**20


async def soak(options: argparse.Namespace, project: Path, model: ScriptedModel) -> list[str]:
    session = Soak(SandboxConfig(runtime=options.runtime), project)
    chance = random.Random(options.seed)
    fates = chance.choices(list(FATES), list(FATES.values()), k=options.runs)
    waiting, memory = iter([(fate, chance.random()) for fate in fates]), []

    async def worker() -> None:
        for fate, moment in waiting:
            await session.run(fate, moment)
            model.requests.clear()  # or they would count as the host's growth
            memory.append(resident_mib())
            if len(memory) % 50 == 0:
                print(f"{len(memory)} runs", file=sys.stderr)

    before, began = await leaks.stock(), time.monotonic()
    await asyncio.gather(*(worker() for _ in range(options.at_once)))
    seconds, left = time.monotonic() - began, await leaks.left_since(before)
    rows = {
        "Runs": f"{options.runs}, {options.at_once} at a time, seed {options.seed}",
        "Time": f"{seconds:.0f} s",
        **{f"{fate.capitalize()}: {end}": n for (fate, end), n in sorted(session.endings.items())},
        "Audit trails that verify": session.check_records(),
        "Containers, volumes, threads, tasks, descriptors or children left": len(left),
        "Host memory half-way, and at the end": f"{memory[len(memory) // 2]}, {memory[-1]} MiB",
    }
    print("| Soak | Result |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")
    return session.problems + [f"left behind: {item}" for item in sorted(left)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--at-once", type=int, default=25)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runtime")
    options = parser.parse_args()
    logging.getLogger("claude_agent_sdk").addHandler(logging.NullHandler())  # it logs each kill
    logging.getLogger("orchestrator").addHandler(logging.NullHandler())  # and we, each resume
    script = [next_step] * 4 * len(FILES)
    with clean_state(), tempfile.TemporaryDirectory() as folder, ScriptedModel(script) as model:
        os.environ.update(model.environment)
        project = Path(folder, "project")
        project.mkdir()
        (project / "notes.txt").write_text("notes\n")
        problems = asyncio.run(soak(options, project, model))
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
