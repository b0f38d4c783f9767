"""Starting from cached set-up, beside installing the same packages and beside a plain start.

The packages are 300 wheels of 100 modules each, from an index on loopback. Each arm ends when a
command has read one of their files, or one of the project's. The arms take turns.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.setting import clean_state
from orchestrator import Sandbox, SandboxConfig
from orchestrator.backends.docker import engine, shared
from tests.support.projects import Index

FILES, FILE_SIZE = 100, 10_000
# Without byte code the files are as many as stated, and the install is at its quickest.
INSTALL = "pip install --quiet --no-compile --no-cache-dir --target deps -r requirements.txt"
READ = "cat deps/package0/module0.py >/dev/null"


def publish(index: Index, packages: int) -> str:
    generator = random.Random(0)
    names = [f"package{number}" for number in range(packages)]
    for name in names:
        texts = (generator.randbytes(FILE_SIZE // 2).hex() for _ in range(FILES))
        index.add_python(name, 1, {f"{name}/module{n}.py": text for n, text in enumerate(texts)})
    return "\n".join(names)


async def until_done(config: SandboxConfig, project: Path, script: str) -> float:
    started = time.perf_counter()
    async with Sandbox(config, workspace=project) as box:
        done = await box.exec(["sh", "-c", script])
        took = time.perf_counter() - started
    if done.exit_code:
        raise SystemExit(done.stderr)
    return took


async def measure(project: Path, index: Index, runtime: str, rounds: int) -> str:
    variables = {"PIP_INDEX_URL": f"{index.url}/simple", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    plain = SandboxConfig(runtime=runtime, workspace={"exclude": "deps"}, limits={"scratch": "1g"})
    online = plain.changed(
        environment={"variables": variables}, network={"mode": "proxy", "allow": [index.host]}
    )
    step = {"run": INSTALL, "inputs": "requirements.txt", "allow": index.host}
    cached = plain.changed(environment={"setup": [step | {"variables": variables}]})
    await until_done(plain, project, "true")  # imports and the database are not measured
    first = await until_done(cached, project, READ)
    installs = [await until_done(online, project, f"{INSTALL} && {READ}") for _ in range(3)]
    plains, starts = [], []
    for _ in range(rounds):
        plains.append(await until_done(plain, project, "cat requirements.txt >/dev/null"))
        starts.append(await until_done(cached, project, READ))
    install, cold, start = map(statistics.median, (installs, plains, starts))
    times = " | ".join(f"{each:.2f} s" for each in (cold, install, first, start))
    return f"| {runtime} | {times} | {start / install:.2f} x | {start / cold:.2f} x |"


def remove_layers(home: str) -> None:
    api = engine.connect().api
    for volume in api.volumes({"label": shared.LABEL})["Volumes"] or ():
        if home in str(volume["Labels"]):
            api.remove_volume(volume["Name"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on 20 packages")
    parser.add_argument("--runtime", action="append")
    arguments = parser.parse_args()
    packages, rounds = (20, 1) if arguments.quick else (300, 11)
    print("| Runtime | Plain | Installing | First run | Cached | Of installing | Of plain |")
    print("|---" * 7 + "|")
    with Index() as index, tempfile.TemporaryDirectory() as folder:
        Path(folder, "requirements.txt").write_text(publish(index, packages))
        for runtime in arguments.runtime or (["runc"] if arguments.quick else ["runc", "runsc"]):
            with clean_state() as home:
                try:
                    print(asyncio.run(measure(Path(folder), index, runtime, rounds)), flush=True)
                finally:
                    remove_layers(home)


if __name__ == "__main__":
    main()
