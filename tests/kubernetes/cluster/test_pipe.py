"""The exec session as a byte stream: whole, in order, and only as fast as its reader."""

import asyncio
import hashlib
import random

import anyio
import pytest

pytestmark = pytest.mark.engine

SIZE = 50 * 10**6
EMIT = f"import random, sys; sys.stdout.buffer.write(random.Random(1).randbytes({SIZE}))"


async def test_50_mb_reaches_a_slow_reader_whole(cluster):
    _, guest = await cluster.boot()
    digest, received = hashlib.sha256(), 0
    async with await guest.spawn(["python3", "-c", EMIT]) as process:
        async for data in process.stdio:
            digest.update(data)
            before, received = received, received + len(data)
            await asyncio.sleep(0.002)
            if before < SIZE - 150_000 <= received:
                await asyncio.sleep(3)  # the writer ends meanwhile, which is when exec loses a tail
        assert await process.wait() == 0
    assert received == SIZE
    assert digest.digest() == hashlib.sha256(random.Random(1).randbytes(SIZE)).digest()


async def test_a_stalled_reader_stalls_the_writer_and_loses_nothing(cluster):
    """`cat` cannot write while we do not read, so it stops reading, so our `send` must wait."""
    pipe = (await cluster.launch(["/bin/cat"])).pipe
    block, blocks, sent = random.Random(2).randbytes(2**20), 128, 0

    async def send():
        nonlocal sent
        for sent in range(1, blocks + 1):  # noqa: B007 - the test reads it
            await pipe.send(block)

    sending = asyncio.create_task(send())
    earlier = None
    while earlier != sent:
        earlier = sent
        await asyncio.sleep(1)
    assert sent < blocks

    unchecked = b""
    for _ in range(blocks):
        while len(unchecked) < len(block):
            unchecked += await pipe.receive()
        assert unchecked.startswith(block)
        unchecked = unchecked[len(block) :]
    await sending


async def test_the_end_of_input_reaches_the_process(cluster):
    pod = await cluster.launch(["/bin/sh", "-c", "wc -c; echo '$(HOME) $$' >&2; sleep 1; exit 3"])
    await pod.pipe.send(b"12345")
    await pod.pipe.send_eof()
    assert await pod.pipe.receive() == b"5\n"
    with pytest.raises(anyio.EndOfStream):
        await pod.pipe.receive()
    assert "ended with code 3 ($(HOME) $$)" in str(await pod.diagnose())
