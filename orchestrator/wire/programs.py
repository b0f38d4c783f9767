"""The programs in `orchestrator.guest`, as text that a sandbox's Python can run."""

import functools
from importlib.resources import files

# Isolated and without `site`: nothing in the workspace or the home folder is imported.
FLAGS = ["-I", "-S", "-X", "utf8", "-c"]


@functools.cache
def source(module: str) -> str:
    package, _, name = module.rpartition(".")
    return files(package).joinpath(f"{name}.py").read_text(encoding="utf-8")


def arguments(name: str) -> list[str]:
    return [*FLAGS, source(f"orchestrator.guest.{name}")]
