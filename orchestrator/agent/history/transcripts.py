"""Conversations, kept on the host as the binary mirrors them, so that they outlive its container.

A run's `transcript.jsonl` is a version line and then one line for each mirrored batch:
`{"file": ..., "entries": [...]}`. The container names the file, so the name is only ever data here.
`transcript.end` says how many bytes of it are safely on disk, so that a shorter one is damaged.
"""

import fcntl
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO

import anyio

from orchestrator.errors import ConfigError, LimitError, SandboxError
from orchestrator.guard import long_json
from orchestrator.guard.gate.crossing import PROJECT
from orchestrator.guard.gate.protocol import Json, table
from orchestrator.layout import HOME
from orchestrator.store.disk import storing, sync
from orchestrator.tasks import in_thread, shielded

VERSION = 1
FILE = "transcript.jsonl"
_END = "transcript.end"
SESSION_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_PROJECTS = f"{HOME}/.claude/projects"
_NAME = re.compile(rf"{SESSION_ID.pattern}(?:/[\w-]{{1,100}}){{0,5}}\.jsonl", re.ASCII)
_BATCH = re.compile(rb'{"file": "([^"]*)"')
_END_BYTES = 2**17  # the SDK reads half of this at each end of a file
_CANNOT_SAVE = "Cannot save the transcript: {reason}. Check the disk that holds ORCHESTRATOR_HOME."

Conversation = dict[str, list[Json]]
"""Entries by file: `SESSION.jsonl`, and a subagent's `SESSION/subagents/NAME.jsonl`."""


def mirrored(frame: Json) -> tuple[str, list[Json]] | None:
    """The file and entries of a `transcript_mirror` frame, if it is well formed."""
    path, entries = frame.get("filePath"), frame.get("entries")
    if not isinstance(path, str) or not isinstance(entries, list):
        return None
    file = path.removeprefix(f"{_PROJECTS}/").partition("/")[2]
    well_formed = _NAME.fullmatch(file) and all(isinstance(entry, dict) for entry in entries)
    return (file, entries) if well_formed else None


def blocks(entries: list[Json]) -> Iterator[Json]:
    for entry in entries:
        if isinstance(content := table(entry.get("message")).get("content"), list):
            yield from map(table, content)


def tool_results(entries: list[Json]) -> Iterator[str]:
    """Those that are plain text, as a command's output is."""
    return (text for block in blocks(entries) if isinstance(text := block.get("content"), str))


def files_inside(conversation: Conversation) -> dict[str, bytes]:
    """What to write, by path in the container, for the binary to resume this conversation."""
    files = {}
    for file, entries in conversation.items():
        if not _NAME.fullmatch(file):
            raise ConfigError(f"The stored conversation has a part with a bad name, {file!r}.")
        path = f"{HOME}/.claude/{PROJECT}/{file}"
        lines = [json.dumps(e) + "\n" for e in entries if e.get("type") != "agent_metadata"]
        files[path] = "".join(lines).encode()
        for entry in entries:  # a subagent's description is a file of its own; the last one holds
            if entry.get("type") == "agent_metadata":
                described = {key: value for key, value in entry.items() if key != "type"}
                files[path.removesuffix("jsonl") + "meta.json"] = json.dumps(described).encode()
    return files


def read(run_folder: Path, session_id: str) -> Conversation:
    """A conversation that the run is on record as holding."""
    lines = (line for file, line in _lines(run_folder) if file.startswith(session_id))
    if not (conversation := parse(run_folder, lines)):
        raise _damaged(run_folder)
    return conversation


def parse(run_folder: Path, lines: Iterable[bytes]) -> Conversation:
    conversation: Conversation = defaultdict(list)
    for line in lines:
        try:
            batch = json.loads(line)
        except ValueError:
            raise _damaged(run_folder) from None
        conversation[batch["file"]] += batch["entries"]
    return dict(conversation)


@dataclass
class Ends:
    """The first and last lines of one file, which are all that the SDK makes a summary from."""

    size: int = 0
    head: list[bytes] = field(default_factory=list)
    tail: deque[bytes] = field(default_factory=deque)
    _tail_size: int = 0

    def add(self, line: bytes) -> None:
        if self.size < _END_BYTES:
            self.head.append(line)
        else:
            self.tail.append(line)
            self._tail_size += len(line)
            while self._tail_size - len(self.tail[0]) > _END_BYTES:
                self._tail_size -= len(self.tail.popleft())
        self.size += len(line)


def ends(run_folder: Path) -> dict[str, Ends]:
    """Of each conversation in a run, by its id. The container may have begun a thousand."""
    found: dict[str, Ends] = defaultdict(Ends)
    for file, line in _lines(run_folder):
        if "/" not in file:
            found[file.removesuffix(".jsonl")].add(line)
    return found


def add(run_folder: Path, file: str, entries: list[Json]) -> None:
    """Add the host's own entries to a transcript, whether or not its run is still writing."""
    with _locked(run_folder / FILE, "r+b") as lines:
        lines.seek(sum(len(line) for line in lines if line.endswith(b"\n")))
        lines.truncate()  # a line that a dying host left unfinished
        lines.write(_line({"file": file, "entries": entries}))
        _settle(run_folder, lines)


def remove(run_folder: Path, session_id: str) -> None:
    """Take one conversation out of the transcript of a run that has ended."""
    path, draft = run_folder / FILE, run_folder / f"{FILE}.draft"
    with _locked(path, "rb"), draft.open("wb") as lines:
        lines.write(_line({"version": VERSION}))
        lines.writelines(line for f, line in _lines(run_folder) if not f.startswith(session_id))
        _settle(run_folder, lines)
        draft.replace(path)


class Transcript:
    """The writer of one run's file."""

    def __init__(self, run_folder: Path, max_bytes: int) -> None:
        self._path = run_folder / FILE
        self._max_bytes = max_bytes
        self._size = self._secured = 0
        self._turn = anyio.Lock(fast_acquire=True)

    async def append(self, file: str, entries: list[Json]) -> None:
        """What has reached the host is kept, even if the run ends meanwhile."""
        batch = {"file": file, "entries": entries}
        with shielded():
            async with self._turn:
                if long_json.is_short(batch):
                    self._write(batch)
                else:  # not in steps on the loop, where an `add` would wait for the lock for ever
                    await in_thread(self._write, batch)

    def _write(self, batch: Json) -> None:
        version = [] if self._size else [_line({"version": VERSION})]
        with storing(_CANNOT_SAVE), _locked(self._path, "ab") as handle:
            size, start = self._size, handle.seek(0, os.SEEK_END)
            for piece in chain(version, long_json.line(batch)):
                if (size := size + len(piece)) > self._max_bytes:
                    handle.truncate(start)
                    raise LimitError(
                        f"The transcript has reached {self._max_bytes:,} bytes. "
                        "Raise limits.transcript."
                    )
                handle.write(piece)
        self._size = size

    def secure(self) -> None:
        """Wait for the disk. It may be called from a thread while `append` goes on."""
        if (size := self._size) > self._secured:
            with storing(_CANNOT_SAVE):
                sync(self._path)
                _note_end(self._path.parent, size)
            self._secured = size


def _note_end(run_folder: Path, size: int) -> None:
    (run_folder / _END).write_bytes(_line({"version": VERSION, "bytes": size}))


def _settle(run_folder: Path, lines: IO[bytes]) -> None:
    lines.flush()
    os.fsync(lines.fileno())
    _note_end(run_folder, lines.tell())
    sync(run_folder / _END)


def _require_whole(run_folder: Path) -> None:
    try:
        end = json.loads((run_folder / _END).read_bytes())["bytes"]
    except (FileNotFoundError, ValueError):  # it is only a witness, and is not itself flushed
        return
    path = run_folder / FILE
    if not path.exists() or path.stat().st_size < end:
        raise _damaged(run_folder)


def _lines(run_folder: Path) -> Iterator[tuple[str, bytes]]:
    """Each batch with the name of its file, unparsed."""
    _require_whole(run_folder)
    path = run_folder / FILE
    if not path.exists():
        return
    with path.open("rb") as lines:
        # A line with no end is one that the host died while writing.
        for number, line in enumerate(line for line in lines if line.endswith(b"\n")):
            if number and (named := _BATCH.match(line)):
                yield named[1].decode(errors="replace"), line
            elif number or not line.startswith(b'{"version": '):
                raise _damaged(run_folder)
            elif line != _line({"version": VERSION}):
                raise ConfigError(f"{path} was written by a newer release. Upgrade to read it.")


def _damaged(run_folder: Path) -> SandboxError:
    return SandboxError(
        f"{run_folder / FILE} is damaged. Restore it, or take the run's changes with "
        f"`orchestrator apply {run_folder.name}` and start a new run."
    )


def _line(value: Json) -> bytes:
    return json.dumps(value).encode() + b"\n"


@contextmanager
def _locked(path: Path, mode: str) -> Iterator[IO[bytes]]:
    with path.open(mode) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file
