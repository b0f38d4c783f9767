"""Removes a container whose owner was killed after asking for it and before it ran.

The engine removes only containers that have started. For that short time a shell waits on a pipe
from the owner; if the pipe ends, the owner is dead, and the shell runs this module.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import anyio

from orchestrator.backends.docker import api
from orchestrator.backends.docker.address import Address


@contextlib.contextmanager
def watching(address: Address, removal: str) -> Iterator[None]:
    """Send DELETE to `removal` if this process dies inside the block."""
    rescue = [sys.executable, "-m", __name__, removal, address.url, address.certificates or ""]
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read _; exec "$@"', "orchestrator-watchdog", *rescue],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={name: os.environ[name] for name in ("HOME", "PYTHONPATH") if name in os.environ},
        start_new_session=True,  # out of reach of a signal to the owner's whole group
    ) as shell:
        try:
            yield
        finally:
            shell.kill()


async def _remove(removal: str, url: str, certificates: str) -> None:
    address = Address(url, Path(certificates) if certificates else None)
    for _ in range(20):  # the engine may still be creating it
        with contextlib.suppress(api.EngineRefused):
            await api.call(address, "DELETE", removal)
            return
        await anyio.sleep(0.25)


if __name__ == "__main__":
    anyio.run(lambda: _remove(*sys.argv[1:]))
