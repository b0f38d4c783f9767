"""What set-up, services and the check printed: `logs.1/NUMBER-NAME.log` in a run's folder.

A log is text with the run's secrets taken out. Past its limit it loses its middle, because a
command's first error is at its start and its verdict is at its end. The words are untrusted.
"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.store import disk

if TYPE_CHECKING:  # a log can be read without the database's library
    from orchestrator.records.run import Run

_FOLDER = "logs.1"
_NAME = re.compile(r"(\d+)-(.+)\.log")
_CUT_WORD = 4096  # a word that the cut divides may be half a secret, which could not be found

_CANNOT = "Cannot use the run's logs: {error}. Check the disk that holds ORCHESTRATOR_HOME."


class Log:
    def __init__(self, run: "Run", name: str, limit: int) -> None:
        self._trail, self._half = run.trail, limit // 2
        self._start, self._end, self._left_out = bytearray(), bytearray(), 0
        with disk.storing(_CANNOT):
            (folder := run.folder / _FOLDER).mkdir(mode=0o700, exist_ok=True)
            self._path = folder / f"{len(_files(run.folder)) + 1}-{name}.log"
            self._path.touch(0o600)

    def add(self, data: bytes) -> None:
        room = self._half - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        if (over := len(self._end) - self._half) > 0:
            del self._end[:over]
            self._left_out += over

    def snapshot(self) -> bytes:
        start, end = bytes(self._start), bytes(self._end)
        if not self._left_out:
            return start + end
        start = start[: _line_end(start[::-1], backwards=True)]
        end = end[_line_end(end) :]
        missing = self._left_out + 2 * self._half - len(start) - len(end)
        return start + f"[{missing:,} bytes left out: see limits.log]\n".encode() + end

    def text(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        return str(self._trail.excerpt(text, 2 * len(text) + 1024))

    def write(self, snapshot: bytes) -> str:
        """Replace the file, whole. Blocks."""
        text, draft = self.text(snapshot), self._path.with_suffix(".draft")
        with disk.storing(_CANNOT):
            draft.write_bytes(text.encode())
            draft.replace(self._path)
        return text


def _line_end(data: bytes, *, backwards: bool = False) -> int:
    """Where to cut, so that no part of a line, or at least of a word, is kept."""
    found = data.find(b"\n", 0, _CUT_WORD)
    found = found if found >= 0 else max(data.find(b" ", 0, _CUT_WORD), 0) or _CUT_WORD
    return len(data) - found if backwards else found + 1


class Stored(NamedTuple):
    name: str
    text: str


def read(run_folder: Path) -> list[Stored]:
    """In the order of their starts."""
    with disk.storing(_CANNOT):
        return [
            Stored(name, (run_folder / _FOLDER / file).read_bytes().decode(errors="replace"))
            for _, name, file in _files(run_folder)
        ]


def in_brief(text: str, room: int) -> str:
    """Its start and its end, in about `room` characters."""
    if len(text) <= room:
        return text
    start, end = text[: room // 2], text[-(room // 2) :]
    start, end = start.rpartition("\n")[0] or start, end.partition("\n")[2] or end
    return f"{start}\n[…]\n{end}"


def _files(run_folder: Path) -> list[tuple[int, str, str]]:
    names = os.listdir(run_folder / _FOLDER) if (run_folder / _FOLDER).is_dir() else []
    return sorted((int(at[1]), at[2], at[0]) for at in map(_NAME.fullmatch, names) if at)
