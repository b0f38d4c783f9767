"""Measures a workspace on disk from a container beside it, which the sandbox cannot reach."""

import time

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from orchestrator.backends.docker.api import STREAM_ERRORS
from orchestrator.errors import LimitError, SandboxError
from orchestrator.guard.isolation import disk

INTERVAL = 2
_ANSWER_SECONDS = 60
# For each line: KiB or a dash, then the disk's free blocks and their size. Files that vanish while
# they are counted are ordinary. Any other complaint, or a count that takes too long, is not.
_SCRIPT = """\
PATH=/usr/bin:/bin
while read -r _; do
    used=$(timeout 20 du -sk . 2>&1 | grep -v 'No such file or directory$' | head -n 1 | cut -f 1)
    case $used in '' | *[!0-9]*) used=- ;; esac
    echo "$used $(stat -f -c '%a %S' .)"
done
"""
COMMAND = ("/bin/sh", "-c", _SCRIPT)


async def until_past(pipe: ByteStream, first_free: int, limit: int) -> LimitError:
    answers = BufferedByteReceiveStream(pipe)
    while True:
        began = time.monotonic()
        try:
            with anyio.fail_after(_ANSWER_SECONDS):
                await pipe.send(b"\n")
                used, blocks, size = (await answers.receive_until(b"\n", 100)).split()
            now = disk.Usage(None if used == b"-" else 1024 * int(used), int(blocks) * int(size))
        except (*STREAM_ERRORS, ValueError, anyio.IncompleteRead, anyio.DelimiterNotFound):
            raise SandboxError("The container that measures the workspace has stopped.") from None
        if not (verdict := disk.judge(now, first_free, limit)).allowed:
            return LimitError(f"{verdict.reason} {verdict.mend}")
        await anyio.sleep(max(INTERVAL, min(4 * (time.monotonic() - began), 10)))
