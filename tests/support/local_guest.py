"""The real guest as a local subprocess, for tests that need the wire but no isolation."""

import os
import sys
import tempfile
from contextlib import asynccontextmanager

import anyio
from anyio.streams.stapled import StapledByteStream

from orchestrator.config.limits import Limits
from orchestrator.wire.guest import BOOT_COMMAND, Guest


@asynccontextmanager
async def local_guest(cwd=None, limits=None):
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, *BOOT_COMMAND[1:]]
        async with await anyio.open_process(
            command, env={"PATH": os.defpath, "HOME": home}, stderr=None
        ) as child:
            carrier = StapledByteStream(child.stdin, child.stdout)
            async with Guest.boot(carrier, limits or Limits(), lifetime=600) as guest:
                guest.python, guest.cwd = sys.executable, str(cwd or empty)
                guest.export({"HOME": home})
                yield guest
