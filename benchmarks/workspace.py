"""Copying a workspace in and finding one change, beside `tar | docker run -i tar x`.

Both copies include starting the container, and neither takes `.git`. Each row is measured in a
process of its own, so that the peak memory is its own, and "first" means that nothing is in the
store yet. Every run follows a run of tar, and a ratio is the median of those pairs' ratios.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.setting import clean_state
from orchestrator import Sandbox, SandboxConfig
from orchestrator.backends.docker import engine
from orchestrator.store import seen, shelves

FILE_SIZE = 10_000


def make_project(top: Path, files: int) -> None:
    generator = random.Random(0)
    for number in range(files):
        path = top / f"package-{number // 400}/module-{number // 20}/file-{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(generator.randbytes(FILE_SIZE // 2).hex("\n", 40)[:FILE_SIZE])
    (top / ".gitignore").write_text("*.o\nbuild/\n")


def make_checkout(top: Path) -> None:
    """Clean and packed, with an ignored file, for which the index has to be read."""
    settings = ["user.name=Ada", "user.email=ada@example.com", "gc.auto=0", "core.compression=1"]
    settings += ["core.bigFileThreshold=1"]  # straight into a pack
    git = ["git", "-C", top, *(part for setting in settings for part in ("-c", setting))]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *command], check=True, env={"PATH": os.environ["PATH"]})
    (top / "main.o").touch()


def copy_with_tar(top: Path, image: str, runtime: str) -> float:
    docker = ["docker", "--host", engine.connect().url, "run", "--rm", "-i", "--network=none"]
    docker += ["--runtime", runtime, "--tmpfs", "/copy:mode=1777", "--entrypoint", "tar", image]
    names = [name for name in os.listdir(top) if name != ".git"]
    started = time.perf_counter()
    with subprocess.Popen(["tar", "-C", top, "-c", *names], stdout=subprocess.PIPE) as tar:
        subprocess.run([*docker, "-C", "/copy", "-x"], stdin=tar.stdout, check=True)
    return time.perf_counter() - started


async def one_run(top: Path, config: SandboxConfig) -> tuple[float, float]:
    started = time.perf_counter()
    async with Sandbox(config, workspace=top) as box:
        copied = time.perf_counter() - started
        await box.write_file("package-0/module-0/file-0.py", "changed\n")
        started = time.perf_counter()
        changes = await box.changes()
        found = time.perf_counter() - started
    if len(changes.files) != 1:
        raise SystemExit(f"Expected one changed file, found {changes.files}")
    return copied, found


def beside(pairs: list[tuple[float, float]]) -> str:
    ratio = statistics.median(ours / tar for tar, ours in pairs)
    return f"{statistics.median(ours for _, ours in pairs):.2f} s ({ratio:.2f}x)"


async def measure(folder: Path, files: int, kind: str, runtime: str, rounds: int) -> str:
    top, config = folder / "project", SandboxConfig(runtime=runtime)
    make_project(top, files)
    if kind == "checkout":
        make_checkout(top)
    async with Sandbox(config) as box:  # imports, the database and the image are not measured
        image = box.isolation.image
    await asyncio.sleep(seen.SETTLED / 1e9)  # files as new as these are read every time

    async def pair() -> tuple[float, float, float]:
        os.sync()
        return copy_with_tar(top, image, runtime), *await one_run(top, config)

    first = []
    for _ in range(rounds):
        shutil.rmtree(shelves.shared(), ignore_errors=True)
        first.append(await pair())
    again = [await pair() for _ in range(2 * rounds - 1)]
    stored = sum(file.stat().st_size for file in shelves.shared().iterdir())
    cells = [
        f"{files:,} files, {files * FILE_SIZE / 1e6:.0f} MB, {kind}",
        f"{statistics.median(tar for tar, _, _ in first + again):.2f} s",
        *(beside([(tar, copied) for tar, copied, _ in runs]) for runs in (first, again)),
        beside([(tar, found) for tar, _, found in again]),
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB",
        f"{stored / 1e6:.0f} MB for {len(again) + 1} runs",
    ]
    return f"| {' | '.join(cells)} |"


def row(files: int, kind: str, runtime: str, rounds: int) -> str:
    with clean_state(), tempfile.TemporaryDirectory() as folder:
        return asyncio.run(measure(Path(folder), files, kind, runtime, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on a small project")
    parser.add_argument("--runtime", default="runc")
    arguments = parser.parse_args()
    print("| Workspace | tar | In, first | In, again | One change | Host memory | Stored |")
    print("|---" * 7 + "|")
    sizes, rounds = ([200], 1) if arguments.quick else ([2_000, 20_000], 5)
    for files, kind in itertools.product(sizes, ["folder", "checkout"]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(row, files, kind, arguments.runtime, rounds).result(), flush=True)


if __name__ == "__main__":
    main()
