"""The files that a conversation refers to, which the binary keeps beside its transcript.

They are the backups behind `rewind_files`, tool output too long to show, plans, tasks and notes.
The host never reads them: it keeps them for the sandbox that resumes the conversation.
`guard.gate.crossing` says which names are kept.

Each is one file under `side-files.1/` in the run's folder, where 1 is the format's version. Its
name there is its path below `~/.claude` with `+` for `/`, and `+x` at the end if it is executable.
`.hashes` there lists them, so that a damaged or missing one is noticed.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.limits import Limits
from orchestrator.errors import LimitError, OrchestratorError, SandboxError
from orchestrator.guard.gate import crossing
from orchestrator.layout import HOME
from orchestrator.tasks import in_thread, task_group
from orchestrator.wire.guest import Guest
from orchestrator.wire.process import NoRoom

_FOLDER = "side-files.1"
_HASHES = ".hashes"
_ROOT = f"{HOME}/.claude"
_GLOBS = " ".join(crossing.SIDE_FILES)
_MAX_FILES = 10_000
_AT_ONCE = 8
# The executable ones' paths, then every file's hash. Until there is a file it starts no program.
_LIST = f"""cd {_ROOT} || exit
for file in {_GLOBS}; do [ ! -x "$file" ] || echo "$file"; [ ! -f "$file" ] || any=1; done
[ -z "$any" ] || sha256sum {_GLOBS} || true"""
# The binary takes a file that is older than its backup for unchanged, so a backup must be older.
_WRITE = 'mkdir -p "${1%/*}" && cat > "$1" && chmod "$2" "$1" && touch -d @0 "$1"'


def remove(run_folder: Path, session_id: str) -> None:
    for file in _stored(run_folder):
        if session_id in file.name:
            file.unlink()
    if hashes := _read_hashes(run_folder):
        rest = {name: digest for name, digest in hashes.items() if session_id not in name}
        _write_hashes(run_folder / _FOLDER, rest)


class SideFiles:
    """One run's copy of them."""

    def __init__(self, guest: Guest, run_folder: Path, limits: Limits) -> None:
        self._guest = guest
        self._folder = run_folder / _FOLDER
        self._limits = limits
        self._kept: dict[str, tuple[str, int]] = {}  # each one's hash and size
        self._listed: dict[str, str] = {}
        self._refused: set[str] = set()

    async def save(self) -> None:
        listing = await self._guest.spawn(["/bin/sh", "-c", _LIST])
        done = await listing.communicate(limit=_MAX_FILES * 512)
        found = crossing.side_files(done.stdout.decode(errors="replace"))
        for name in self._kept.keys() - found.keys() if done.exit_code == 0 else ():
            del self._kept[name]
            (self._folder / name).unlink(missing_ok=True)
        self._refused &= set(found.values())
        failure = None
        for name, digest in found.items():
            if digest not in self._refused and digest != self._kept.get(name, ("", 0))[0]:
                try:
                    data = await self._guest.read_file(_inside(name), self._limits.output)
                    await self._keep(name, data)
                except OrchestratorError as error:  # it must not cost the others
                    if isinstance(error, LimitError) and not isinstance(error, NoRoom):
                        self._refused.add(digest)
                    failure = error
        await self._list()
        if failure:
            raise failure

    async def restore(self, earlier_run: Path) -> list[str]:
        """Put an earlier run's inside, and keep them, so that this run stands without that one.

        Returns the paths of those that are damaged or missing, which stay out.
        """
        damaged = await in_thread(_damaged, earlier_run)
        files = [file for file in _stored(earlier_run) if file.name not in damaged]
        for start in range(0, len(files), _AT_ONCE):
            async with task_group() as tasks:
                for file in files[start : start + _AT_ONCE]:
                    tasks.start_soon(self._put, file)
        await self._list()
        return [_inside(name) for name in damaged]

    async def _list(self) -> None:
        hashes = {name: digest for name, (digest, _) in self._kept.items() if digest}
        if hashes != self._listed:
            await in_thread(_write_hashes, self._folder, hashes)
            self._listed = hashes

    async def _put(self, file: Path) -> None:
        data = await in_thread(file.read_bytes)
        mode = "755" if file.name.endswith("+x") else "644"
        writer = await self._guest.spawn(["/bin/sh", "-c", _WRITE, "sh", _inside(file.name), mode])
        if (await writer.communicate(data, limit=2**16)).exit_code:
            raise SandboxError("The conversation's files do not fit inside. Raise limits.scratch.")
        await self._keep(file.name, data)

    async def _keep(self, name: str, data: bytes) -> None:
        others = [size for other, (_, size) in self._kept.items() if other != name]
        if len(others) >= _MAX_FILES or sum(others) + len(data) > self._limits.transcript:
            raise LimitError(
                f"They are more than {_MAX_FILES:,} files, or larger than limits.transcript."
            )
        self._kept[name] = "", len(data)  # it counts even if we are cancelled as it is written
        self._kept[name] = await in_thread(self._write, name, data), len(data)

    def _write(self, name: str, data: bytes) -> str:
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / f".{os.urandom(8).hex()}"
        draft.write_bytes(data)
        draft.replace(self._folder / name)
        return hashlib.sha256(data).hexdigest()


def _stored(run_folder: Path) -> Iterator[Path]:
    return (run_folder / _FOLDER).glob("[!.]*")


def _write_hashes(folder: Path, hashes: dict[str, str]) -> None:
    (folder / _HASHES).write_text(json.dumps(hashes))


def _read_hashes(run_folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((run_folder / _FOLDER / _HASHES).read_bytes()))
    except (FileNotFoundError, ValueError):  # it is only a witness, and older runs have none
        return {}


def _damaged(run_folder: Path) -> set[str]:
    found = {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in _stored(run_folder)}
    return {name for name, digest in _read_hashes(run_folder).items() if found.get(name) != digest}


def _inside(name: str) -> str:
    return f"{_ROOT}/{name.removesuffix('+x').replace('+', '/')}"
