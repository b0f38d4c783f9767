"""Lays out git's patch for reading: its lines by file, numbered, and bounded however long it is.

This only shows a patch. What is held, and what `apply` writes, is decided in `workspace`.
"""

import codecs
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from orchestrator.workspace.changes import Changes

MAX_LINES = 10_000  # and as many again for held files, which most need reading
MAX_FILE_LINES = 1000
MAX_LINE_BYTES = 2000

_FILE = b"diff --git "
_HUNK = re.compile(rb"@@ -(\d+)(?:,\d+)? \+(\d+)")
_MAX_HEADER_BYTES = 20_000  # twice the longest path, with every byte of it escaped
_NOTES = {
    b"new file mode 100644": "new",
    b"new file mode 100755": "new, executable",
    b"new file mode 120000": "new link",
    b"new mode 100755": "made executable",
    b"new mode 100644": "no longer executable",
    b"deleted file mode": "deleted",
    b"GIT binary patch": "binary",
}


class Line(NamedTuple):
    kind: str
    old: int | None
    new: int | None
    text: str


@dataclass
class FileDiff:
    path: str
    held: str | None
    """Why `apply` leaves it out."""
    notes: list[str] = field(default_factory=list)
    added: int = 0
    removed: int = 0
    lines: list[Line] = field(default_factory=list)
    left_out: int = 0


def lay_out(changes: Changes) -> list[FileDiff]:
    """Every changed file, the held ones first."""
    files = {path: FileDiff(path, changes.held.get(path)) for path in changes.files}
    shown = 0
    with tempfile.TemporaryFile() as patch:
        changes.write_patch(patch, include_held=True)
        patch.seek(0)
        for file, line in _read(patch, files):
            file.added += line.kind == "added"
            file.removed += line.kind == "removed"
            if len(file.lines) < MAX_FILE_LINES and shown < MAX_LINES * (2 if file.held else 1):
                file.lines.append(line)
                shown += 1
            else:
                file.left_out += 1
    return sorted(files.values(), key=lambda file: file.held is None)


def _read(patch: IO[bytes], files: dict[str, FileDiff]) -> Iterator[tuple[FileDiff, Line]]:
    """A file's own text cannot pass for a header, since git puts a sign before each line of it."""
    file, in_hunk, old, new = FileDiff("", None), False, 0, 0
    for line in _lines(patch):
        if line.startswith(_FILE):
            path = _path(line)
            file, in_hunk = files.setdefault(path, FileDiff(path, None)), False
        elif hunk := _HUNK.match(line):
            in_hunk, old, new = True, int(hunk[1]), int(hunk[2])
            yield file, Line("hunk", None, None, _text(line))
        elif not in_hunk:
            file.notes += [note for start, note in _NOTES.items() if line.startswith(start)]
        elif line.startswith(b"+"):
            yield file, Line("added", None, new, _text(line))
            new += 1
        elif line.startswith(b"-"):
            yield file, Line("removed", old, None, _text(line))
            old += 1
        elif line.startswith(b" "):
            yield file, Line("same", old, new, _text(line))
            old, new = old + 1, new + 1


def _lines(patch: IO[bytes]) -> Iterator[bytes]:
    while line := patch.readline(_MAX_HEADER_BYTES):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = patch.readline(_MAX_HEADER_BYTES)
        yield line.removesuffix(b"\n")


def _path(header: bytes) -> str:
    """With no renames, the header names one path twice. Git quotes an odd one as C would."""
    both = header.removeprefix(_FILE)
    name = both[: len(both) // 2]
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    return name.removeprefix(b"a/").decode(errors="surrogateescape")


def _text(line: bytes) -> str:
    text = line[:MAX_LINE_BYTES].removesuffix(b"\r").decode(errors="surrogateescape")
    return text if len(line) <= MAX_LINE_BYTES else f"{text} … [this line goes on]"
