"""Copying a workspace in and finding one change, beside `tar | docker run -i tar x`.

Both copies include starting the container. Each size is measured in a process of its own, so that
the peak memory is its own, and "first" means that nothing is in the store yet.
"""

import argparse
import asyncio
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
from orchestrator.store import shelves

FILE_SIZE = 10_000


def make_project(top: Path, files: int) -> None:
    generator = random.Random(0)
    for number in range(files):
        path = top / f"package-{number // 400}/module-{number // 20}/file-{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(generator.randbytes(FILE_SIZE // 2).hex("\n", 40)[:FILE_SIZE])
    (top / ".gitignore").write_text("*.o\nbuild/\n")


def copy_with_tar(top: Path, image: str, runtime: str) -> float:
    docker = ["docker", "--host", engine.connect().url, "run", "--rm", "-i", "--network=none"]
    docker += ["--runtime", runtime, "--tmpfs", "/copy:mode=1777", "--entrypoint", "tar", image]
    started = time.perf_counter()
    with subprocess.Popen(
        ["tar", "-C", top, "-c", *os.listdir(top)], stdout=subprocess.PIPE
    ) as tar:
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


async def measure(folder: Path, files: int, runtime: str, rounds: int) -> str:
    top, config = folder / "project", SandboxConfig(runtime=runtime)
    make_project(top, files)
    async with Sandbox(config) as box:  # imports, the database and the image are not measured
        image = box.isolation.image
    tar, first = [], []
    for _ in range(rounds):
        shutil.rmtree(shelves.shared(), ignore_errors=True)
        os.sync()
        tar.append(copy_with_tar(top, image, runtime))
        first.append((await one_run(top, config))[0])
    again = [await one_run(top, config) for _ in range(9 if rounds > 1 else 1)]
    stored = sum(file.stat().st_size for file in shelves.shared().iterdir())
    reference = statistics.median(tar)
    times = [statistics.median(each) for each in (first, *zip(*again, strict=True))]
    cells = [
        f"{files:,} files, {files * FILE_SIZE / 1e6:.0f} MB",
        f"{reference:.2f} s",
        *(f"{each:.2f} s ({each / reference:.2f}x)" for each in times),
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB",
        f"{stored / 1e6:.0f} MB for {len(again) + 1} runs",
    ]
    return f"| {' | '.join(cells)} |"


def row(files: int, runtime: str, rounds: int) -> str:
    with clean_state(), tempfile.TemporaryDirectory() as folder:
        return asyncio.run(measure(Path(folder), files, runtime, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on a small project")
    parser.add_argument("--runtime", default="runc")
    arguments = parser.parse_args()
    print("| Workspace | tar | In, first | In, again | One change | Host memory | Stored |")
    print("|---" * 7 + "|")
    for files, rounds in [(200, 1)] if arguments.quick else [(2_000, 3), (20_000, 3)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(row, files, arguments.runtime, rounds).result(), flush=True)


if __name__ == "__main__":
    main()
