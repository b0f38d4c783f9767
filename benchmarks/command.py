"""Whole commands as a user waits for them, imports included: `python -m benchmarks.command`.

Each round runs every arm once, in a shuffled order, so that a slow spell falls on all alike.
CPU time is that of the command's own process, to its end. It leaves out a container's.
"""

import argparse
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.setting import clean_state
from orchestrator.backends.binary import bundled
from orchestrator.testing import ScriptedModel, ToolUse

REPO = Path(__file__).parents[1] / "examples/demo/repo"
OURS = [sys.executable, "-m", "orchestrator"]
EDIT = [ToolUse("Bash", {"command": "echo changed | tee NOTES >> CLAUDE.md"}), "Done"]
LOOK_SECONDS = 0.25


def make_workspace(folder):
    shutil.copytree(REPO, folder)
    (folder / "CLAUDE.md").write_text("Run the tests before you finish.\n")
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", "-C", folder, *command], check=True)
    return folder


def timed(argv, prints, **options):
    """When it began, when it ended, and its CPU time."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run(argv, input="", capture_output=True, text=True, **options)
    ended, after = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0 and prints in done.stdout, done
    return began, ended, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def to_its_end(argv, prints):
    began, ended, cpu = timed(argv, prints)
    return ended - began, cpu


def to_first_request(model, argv, **options):
    model.requests.clear()
    began, _, cpu = timed(argv, "Done", **options)
    assert "Run the tests before" in str(model.requests[0].body)
    time.sleep(0.2)  # the engine tidies up after a container has gone
    return model.requests[0].received_at - began, cpu


def measure(arms, rounds):
    times, order = {label: [] for label in arms}, list(arms)
    shuffle = random.Random(0).shuffle
    for round_ in range(1 + rounds):  # the first only fills caches
        shuffle(order)
        for label in order:
            measured = arms[label]()
            if round_:
                times[label].append(measured)
    return times


def report(title, times, target=""):
    """The first arm is the baseline."""
    print(f"| {title} | Median | Middle half | CPU | Added | Target |\n|---|--:|--:|--:|--:|--:|")
    baseline = None
    for label, measured in times.items():
        seconds, cpu = zip(*measured, strict=True)
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        figures = f"{median:.3f} s | {low:.3f} to {high:.3f} | {statistics.median(cpu):.3f} s"
        against = f"{median - baseline:.3f} s | {target}" if baseline else " | "
        print(f"| `{label}` | {figures} | {against} |")
        baseline = baseline or median
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    with clean_state() as state, ScriptedModel(["Done"], branches={"EDIT": EDIT}) as model:
        os.environ.update(model.environment)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        workspace = make_workspace(Path(state, "bench/repo"))
        timed([*OURS, "run", "EDIT", "--workspace", workspace], "Done")
        (run,) = os.listdir(Path(state, "runs"))
        looks = {
            "python -c pass": lambda: to_its_end([sys.executable, "-c", "pass"], ""),
            "runs": lambda: to_its_end([*OURS, "runs"], run),
            "show RUN": lambda: to_its_end([*OURS, "show", run], "NOTES"),
            "diff RUN": lambda: to_its_end([*OURS, "diff", run], "+changed"),
        }
        report("Whole command", measure(looks, 2 if quick else 21), f"{LOOK_SECONDS} s")

        (home := Path(state, "bench/home")).mkdir()
        quiet = {"HOME": str(home), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        stock = {"cwd": workspace, "env": {"PATH": os.defpath, **model.environment, **quiet}}
        ours = [*OURS, "run", "Go", "--workspace", workspace]
        starts = {
            "claude -p": lambda: to_first_request(model, [bundled(), "-p", "Go"], **stock),
            "orchestrator run": lambda: to_first_request(model, ours),
        }
        report("Time to the first model request", measure(starts, 2 if quick else 11))


if __name__ == "__main__":
    main()
