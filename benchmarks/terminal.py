"""How long a keystroke takes to come back: `python -m benchmarks.terminal`.

Both arms have bash in one and the same container: ours by `orchestrator shell`, the other by
`docker exec -it`. They take turns, a key at a time, each on a pseudo-terminal.
"""

import argparse
import contextlib
import json
import os
import pty
import select
import statistics
import sys
import time
from pathlib import Path

from benchmarks.setting import clean_state
from orchestrator.backends.docker import engine

PAUSE = 0.02  # between two keys, as when one is held down


@contextlib.contextmanager
def at_prompt(argv, **variables):
    pid, terminal = pty.fork()
    if not pid:
        os.execvpe(argv[0], argv, os.environ | variables)
    try:
        read_until(terminal, b"$ ")
        yield terminal
    finally:
        os.write(terminal, b"\x15exit\r")
        with contextlib.suppress(OSError):
            while os.read(terminal, 4096):
                pass
        os.waitpid(pid, 0)
        os.close(terminal)


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        if not select.select([terminal], [], [], 120)[0]:
            raise TimeoutError(seen)
        seen += os.read(terminal, 4096)


def echo(terminal):
    """In milliseconds."""
    start = time.perf_counter()
    os.write(terminal, b"x")
    read_until(terminal, b"x")
    took = time.perf_counter() - start
    os.write(terminal, b"\x7f")
    read_until(terminal, b"\b")
    time.sleep(PAUSE)
    return took * 1000


def measure(runtime, keys):
    with clean_state() as home, contextlib.chdir(home):
        shell = [sys.executable, "-m", "orchestrator", "shell", "--runtime", runtime]
        with at_prompt(shell) as ours:
            (trail,) = Path(home).glob("runs/*/audit.jsonl")
            events = map(json.loads, trail.read_text().splitlines())
            container = next(e["data"]["container"] for e in events if e["kind"] == "sandbox.ready")
            docker = ["docker", "exec", "-it", container, "bash"]
            with at_prompt(docker, DOCKER_HOST=engine.connect().address.url) as theirs:
                return zip(*((echo(theirs), echo(ours)) for _ in range(keys)), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    keys = 20 if parser.parse_args().quick else 500
    print("| Runtime | `docker exec -it` | `shell` | Added, median | Added, 95th percentile |")
    print("|---|--:|--:|--:|--:|")
    for runtime in ("runc", "runsc"):
        arms = [
            (statistics.median(t), statistics.quantiles(t, n=20)[-1])
            for t in measure(runtime, keys)
        ]
        (theirs, their_slow), (ours, our_slow) = arms
        figures = (theirs, ours, ours - theirs, our_slow - their_slow)
        print(f"| {runtime} | " + " | ".join(f"{ms:.2f} ms" for ms in figures) + " |")


if __name__ == "__main__":
    main()
