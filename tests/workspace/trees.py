"""Builds and reads small trees of files, and runs the real guest over one."""

import os
import shutil
import stat
import subprocess
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from orchestrator.config import SandboxConfig
from orchestrator.config.paths import home
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.workspace.inbound.loading import Workspace
from orchestrator.workspace.inbound.source import Source
from tests.support.local_guest import local_guest

_numbers = count()


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Program:
    data: bytes


def write(folder, files):
    """Text, bytes, a Link or a Program puts a file at a path; None deletes the one there."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if isinstance(value, Link):
            path.symlink_to(value.target)
        elif isinstance(value, Program):
            path.write_bytes(value.data)
            path.chmod(0o755)
        elif value is not None:
            path.write_bytes(value.encode() if isinstance(value, str) else value)
    return folder


def read(folder):
    """All but the top .git, in the form that `write` takes."""
    found = {}
    for above, folders, files in os.walk(folder):
        if Path(above) == folder:
            folders[:], files = ([n for n in names if n != ".git"] for names in (folders, files))
        for path in (Path(above, name) for name in folders + files):
            mode, name = path.lstat().st_mode, str(path.relative_to(folder))
            if stat.S_ISLNK(mode):
                found[name] = Link(os.readlink(path))
            elif stat.S_ISREG(mode):
                found[name] = Program(path.read_bytes()) if mode & 0o100 else path.read_bytes()
    return found


def git(folder, *arguments, input=None):
    settings = ["user.name=Test", "user.email=test@example.com", "protocol.file.allow=always"]
    options = [part for setting in settings for part in ("-c", setting)]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(
        ["git", *options, *map(str, arguments)],
        cwd=folder,
        env=environment,
        input=input,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


def checkout(folder, files):
    write(folder, files)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-q", "-m", "First")
    return folder


def configured(**settings):
    return SandboxConfig(workspace=settings)


def scan(folder, **settings):
    return Source.scan(folder, configured(**settings)).baseline


@dataclass
class Box:
    inside: Path
    run_folder: Path
    space: Workspace
    guest: object
    keeper: object

    async def save(self, edits=None, **options):
        write(self.inside, edits or {})
        changes = await self.keeper.keep(await self.keeper.look(**{"afresh": True, **options}))
        await self.keeper.tidy()
        return changes


def no_secrets():
    return Redactor(SandboxConfig().policy)


@asynccontextmanager
async def opened(source, limits=None, redactor=no_secrets, **settings):
    """A workspace loaded from a folder or a Source, with a plain folder for the sandbox's side."""
    config, number = configured(**settings), next(_numbers)
    inside, run_folder = home() / f"inside-{number}", home() / "runs" / f"run-{number}"
    inside.mkdir()
    run_folder.mkdir(parents=True)
    async with local_guest(inside, limits) as guest:
        source = source if isinstance(source, Source) else Source.scan(source, config)
        space = await Workspace.load(guest, source, config)
        del source
        yield Box(inside, run_folder, space, guest, space.keeper(run_folder, redactor))


async def changed(folder, edits, **settings):
    async with opened(folder, **settings) as box:
        return await box.save(edits)
