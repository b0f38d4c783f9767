"""The container's stdin and stdout, over a Unix socket and over TLS."""

import asyncio
import hashlib
import random
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.docker.attach import Frames
from tests.support.engines import tls_engine


@pytest.fixture(params=["socket", "tls"])
def connection(request, monkeypatch):
    if request.param == "socket":
        yield
        return
    with tls_engine() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=40))), st.integers(1, 60))
def test_frames_come_apart_however_they_are_cut(pieces, cut):
    wire = b"".join(struct.pack(">BxxxI", kind, len(data)) + data for kind, data in pieces)
    frames = Frames()
    stdout = b"".join(frames.feed(wire[at : at + cut]) for at in range(0, len(wire), cut))
    assert stdout == b"".join(data for kind, data in pieces if kind == 1)
    assert frames.stderr == b"".join(data for kind, data in pieces if kind == 2)[-4096:]


def test_only_the_end_of_stderr_is_kept():
    frames = Frames()
    frames.feed(struct.pack(">BxxxI", 2, 2**32 - 1) + bytes(2**20) + b"the end")
    assert len(frames.stderr) == 4096
    assert frames.stderr.endswith(b"the end")


@pytest.mark.engine
async def test_bytes_pass_both_ways_from_the_very_first(connection, start):
    data = random.Random(0).randbytes(8 * 2**20)
    container = await start(f"printf first; head -c {len(data)}")
    sending = asyncio.create_task(container.pipe.send(data))
    echoed = b"".join([piece async for piece in container.pipe])
    await sending
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(b"first" + data).digest()


@pytest.mark.engine
async def test_the_end_of_stdin_reaches_the_container(start):
    container = await start("wc -c")
    await container.pipe.send(b"four")
    await container.pipe.send_eof()
    assert await container.pipe.receive() == b"4\n"


@pytest.mark.engine
async def test_a_host_that_does_not_read_stops_the_container(connection, start):
    container = await start("cat")
    block = bytes(2**20)
    for sent in range(200):  # noqa: B007
        sending = asyncio.create_task(container.pipe.send(block))
        if not (await asyncio.wait([sending], timeout=0.5))[0]:
            break
    assert sent < 100
    unread = (sent + 1) * len(block)
    while unread:
        unread -= len(await container.pipe.receive())
    await sending
