"""The program that writes the files inside, given its input in pieces."""

import marshal
import os
import subprocess
import sys
import time

import pytest

from orchestrator.guard.files.tree import FILE
from orchestrator.store import packs
from orchestrator.wire import programs
from tests.workspace.trees import read

FILES = {"first": b"1", "blocks": os.urandom(150_000), "empty": b"", "twin": b"1"}


def message(*value):
    data = marshal.dumps(value)
    return len(data).to_bytes(8) + data


@pytest.fixture
def loader(tmp_path):
    """The program, told of a pack, and the pack."""
    pack = packs.Pack()
    rows = [(path.encode(), FILE, pack.add(b"blob", data)[1]) for path, data in FILES.items()]
    data = bytes(pack.finish()[0])
    command = [sys.executable, *programs.arguments("workspace_load"), tmp_path / "inside"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(message("pack", len(data), b"kept", rows))
        yield process, data


def test_a_file_is_written_before_the_rest_of_its_pack_is_there(tmp_path, loader):
    process, data = loader
    process.stdin.write(data[:100_000])
    process.stdin.flush()
    while not (tmp_path / "inside/first").exists():
        assert process.poll() is None
        time.sleep(0.01)
    assert process.communicate(data[100_000:] + message("end")) == (b".", b"")
    assert read(tmp_path / "inside") == FILES | {"kept": data}


def test_a_pack_that_is_cut_short_leaves_no_part_of_a_file(tmp_path, loader):
    process, data = loader
    assert b"EOFError" in process.communicate(data[:100_000])[1]
    assert read(tmp_path / "inside") == {"first": b"1", "kept": data[:100_000]}
