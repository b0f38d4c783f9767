"""The whole way through real containers, and the commands that follow a run."""

import json
import os
import pty
import subprocess
import sys

import pytest

from orchestrator import Sandbox, SandboxConfig
from orchestrator.errors import LimitError
from orchestrator.store import shelves
from tests.workspace.trees import Link, Program, checkout, git, read, write

pytestmark = pytest.mark.engine

EDITS = r"""
set -e
test -z "$(git status --porcelain)" && git fsck && test ! -e .env
cp -p same /tmp/times; printf 22 > same; touch -r /tmp/times same
printf 'a\r\n\0\377' > "$(printf 'odd \377\nname')"
rm -r folder; ln -s same folder; chmod +x tool; mkfifo pipe
git commit -qam Work
mkdir .claude; echo {} > .claude/settings.json; ln -s /etc/passwd out
"""
MAP = "import mmap; f = open('mapped', 'r+b'); m = mmap.mmap(f.fileno(), 1); m[0] = m[0] + 1"


async def test_round_trip_and_resume(tmp_path, runtime):
    checkout(tmp_path, {"same": "11", "folder/a": "", "tool": "", ".env": "x", "mapped": "1"})
    config = SandboxConfig(runtime=runtime)
    async with Sandbox(config, workspace=tmp_path) as box:
        done = await box.exec(["sh", "-c", EDITS])
        assert done.exit_code == 0, done.stderr
        assert "same" in (await box.changes()).files
        assert (await box.exec(["python3", "-c", MAP])).exit_code == 0
    other = SandboxConfig(runtime={"runc": "runsc", "runsc": "runc"}[runtime])
    async with Sandbox(other, resume=box.run_id) as resumed:
        assert await resumed.read_file("folder") == b"22"
    changes = await resumed.changes()
    assert list(changes.held) == [".claude/settings.json", "out"]
    changes.apply()
    assert read(tmp_path) == {
        ".env": b"x",
        "same": b"22",
        "folder": Link("same"),
        "tool": Program(b""),
        "odd \udcff\nname": b"a\r\n\0\xff",
        "mapped": b"2",
    }


async def test_a_workspace_that_cannot_fit_is_refused(tmp_path):
    write(tmp_path, {"a": bytes(2**20)})
    with pytest.raises(LimitError, match=r"limits\.disk"):
        async with Sandbox(SandboxConfig(limits={"disk": "2m"}), workspace=tmp_path):
            pass


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run([sys.executable, "-m", "orchestrator", *arguments], stdout=terminal)
        return screen.read(4096)


async def test_diff_apply_and_rm(tmp_path, cli):
    top, copy = (write(tmp_path / name, {"a": "1\n"}) for name in ("top", "copy"))
    async with Sandbox(SandboxConfig(), workspace=top) as box:
        await box.write_file("a", b"\x1b[2J\xff\r\n")
        await box.write_file(".envrc", "held\n")

    piped = cli("diff", input=b"")
    assert b".envrc: a shell would load it" in piped.stderr
    git(copy, "apply", input=piped.stdout)
    assert read(copy) == {"a": b"\x1b[2J\xff\r\n"}
    shown = on_a_terminal("diff", "--include-held")
    assert rb"+\x1b[2J" in shown and b"\x1b[2J" not in shown and b"+held" in shown

    conflict = cli("apply", "--to", write(tmp_path / "edited", {"a": "mine\n"}))
    assert conflict.returncode == 1 and "conflict in a " in conflict.stderr
    applied = json.loads(cli("apply", box.run_id[:8], "--json").stdout)
    assert (applied["applied"], list(applied["held"])) == (["a"], [".envrc"])
    assert read(top) == read(copy)

    assert cli("rm", "last").returncode == 0
    assert cli("diff", box.run_id).returncode == 2
    assert os.listdir(shelves.shared()) == ["lock"]
