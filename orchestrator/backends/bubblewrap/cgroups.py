"""Holds a sandbox's memory and CPU in cgroups, made below one that is delegated to this user.

Nothing is changed in a cgroup that we did not make. The sandbox has no /sys, so it cannot leave.
"""

import errno
import fcntl
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tenacity

from orchestrator.backends import ownership
from orchestrator.config.limits import Limits

TOP, OWN, SWAPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc/swaps")
_CONTROLLERS = {"memory": "memory", "cpus": "cpu"}  # by the name of the limit
_PERIOD = 100_000  # microseconds, as the kernel has it by default
_IN_THE_MAKING = 10  # seconds for which a new one may not be locked yet


@dataclass(frozen=True)
class Cgroups:
    folders: dict[str, Path]
    """By the name of the limit that each can hold. With version 2, they are the same."""
    version: int

    @classmethod
    def delegated(cls) -> Self:
        own: dict[str, Path] = {}
        for line in OWN.read_text().splitlines():
            _, names, path = line.split(":", 2)
            own |= dict.fromkeys(names.split(","), Path(path.lstrip("/")))
        if not (TOP / "cgroup.controllers").exists():
            folders = {k: TOP / name / own[name] for k, name in _CONTROLLERS.items() if name in own}
            return cls({limit: path for limit, path in folders.items() if _is_ours(path)}, 1)
        # One that holds processes, as ours does, can have no limits below it. One above it can.
        # So a limit on this program's own unit does not cover its sandboxes.
        above = [TOP / path for path in (own[""], *own[""].parents) if ".." not in path.parts]
        return cls(max(map(_offered, filter(_is_ours, above)), key=len, default={}), 2)

    def child(self, name: str, limits: set[str]) -> Self:
        """Not made yet."""
        folders = {limit: path / name for limit, path in self.folders.items() if limit in limits}
        return type(self)(folders, self.version)

    def confine(self, pid: int, limits: Limits, held: ExitStack) -> None:
        """Each stays locked until `held` is closed, which tells `gc` that it is in use. Blocks."""
        for folder in {*self.folders.values()}:
            folder.mkdir(exist_ok=True)
            held.enter_context(_locked(folder))
        for limit, folder in self.folders.items():
            for name, value in self._settings(limit, limits).items():
                try:
                    with open(folder / name, "r+") as file:
                        file.write(str(value))
                except OSError as error:
                    if not _is_harmless(name, error):
                        raise
        for folder in {*self.folders.values()}:
            (folder / "cgroup.procs").write_text(str(pid))

    def remove(self) -> None:
        for folder in self.folders.values():
            with suppress(OSError):  # it was never made, or is left to `gc`
                folder.rmdir()

    def kills_for_memory(self) -> int:
        with suppress(KeyError, OSError):
            events = "memory.events" if self.version == 2 else "memory.oom_control"
            text = (self.folders["memory"] / events).read_text()
            return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", text)))
        return 0

    def collect(self, dry_run: bool) -> Iterator[Path]:
        """Removes, with all in them, those whose host process and keeper were killed together."""
        for folder in sorted({one for top in self.folders.values() for one in top.iterdir()}):
            if not ownership.NAME.fullmatch(folder.name):
                continue
            with suppress(OSError):  # it is in use, is another user's, or has just gone
                if time.time() - folder.stat().st_mtime > _IN_THE_MAKING:
                    with _locked(folder):
                        if not dry_run:
                            _empty_and_remove(folder)
                    yield folder

    def _settings(self, limit: str, limits: Limits) -> dict[str, object]:
        """No swap, so that no secret reaches a swap file. Version 1 counts memory plus swap."""
        memory, quota = limits.memory, round(limits.cpus * _PERIOD)
        settings: dict[tuple[str, int], dict[str, object]] = {
            ("memory", 1): {"memory.limit_in_bytes": memory, "memory.memsw.limit_in_bytes": memory},
            ("memory", 2): {"memory.max": memory, "memory.swap.max": 0},
            ("cpus", 1): {"cpu.cfs_quota_us": quota},
            ("cpus", 2): {"cpu.max": f"{quota} {_PERIOD}"},
        }
        return settings[limit, self.version]


def _is_harmless(name: str, error: OSError) -> bool:
    if name == "cpu.cfs_quota_us":
        return error.errno == errno.EINVAL  # a cgroup above allows even less
    # A kernel that does not count swap has no such file.
    return "sw" in name and error.errno == errno.ENOENT and SWAPS.read_text().count("\n") == 1


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@tenacity.retry(wait=tenacity.wait_fixed(0.05), stop=tenacity.stop_after_delay(3), reraise=True)
def _empty_and_remove(folder: Path) -> None:
    # A process of another namespace is listed as 0, which to `kill` means our own group.
    for pid in filter(None, map(int, (folder / "cgroup.procs").read_text().split())):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    folder.rmdir()


def _is_ours(folder: Path) -> bool:
    return os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK)


def _offered(folder: Path) -> dict[str, Path]:
    enabled = (folder / "cgroup.subtree_control").read_text().split()
    return {limit: folder for limit, name in _CONTROLLERS.items() if name in enabled}
