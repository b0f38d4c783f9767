"""`make bench`: every benchmark that needs only Docker, each in its own process."""

import subprocess
import sys

NAMES = (
    "start",
    "growth",
    "neighbours",
    "command",
    "checkpoints",
    "density",
    "policy",
    "gateway",
    "proxy",
    "workspace",
    "setup",
    "terminal",
)

for name in NAMES:
    print(f"\n## {name}\n", flush=True)
    chart = ["--chart", "docs/start.svg"] if name == "start" and not sys.argv[1:] else []
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *chart, *sys.argv[1:]], check=True)
