"""Decides which of the sandbox's answers about its files are believed.

The sandbox supplies only single names, and only in folders that the host's own walk has reached.
Nor does it supply a hash: the host hashes content, so it cannot name a file that it does not have.
Only files, links and folders can be expressed at all, and every count and size is bounded.

A denial is `by` "forged", or by the setting that was passed: "max_files" or "max_size".
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.tree import EXECUTABLE, FILE, LINK, MAX_PATH, decode, join
from orchestrator.guard.verdict import Denied
from orchestrator.text import one_line

MODES = {b"f": FILE, b"x": EXECUTABLE, b"l": LINK}
MAX_TOUCHED = 5000
AHEAD_BYTES = 2**16
"""How much content may come along with the touched paths."""
SLACK = 3
"""Room is given by the sizes in a listing. What is sent may be up to this many times max_size."""
SPARE_NAMES = 100_000  # so that a low max_files can still choose among many
_NAMES_PER_FILE = 3  # folders, deletions and ignored files are listed too
_BYTES_PER_PATH = 128  # on average; real projects are near half of that
_MAX_NAME, _MAX_TARGET = 255, 4095  # Linux's own limits


@dataclass
class Listing:
    """Of one folder, by name. No name is both a folder and a file."""

    folders: dict[str, int] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file or link that is new, or that may have changed."""
    gone: list[str] = field(default_factory=list)


class AnswerChecks:
    """For one look. Each method takes an answer, and raises `Denied` unless it is believed."""

    def __init__(self, settings: WorkspaceSettings) -> None:
        self._settings = settings
        self._most_names = _NAMES_PER_FILE * settings.max_files + SPARE_NAMES
        self._names = self._path_bytes = self._bytes = self._touched = self._ahead = 0

    def touched(self, kind: bytes, path: bytes) -> str:
        """It counts only where it names something in a folder that is known already."""
        self._touched += 1
        if kind != b"f" or self._touched > MAX_TOUCHED or len(path) > MAX_PATH + 1 + _MAX_NAME:
            raise _forged("a list of changes that cannot be")
        folder, slash, name = path.rpartition(b"/")
        return join(decode(folder), _name(path if slash and not folder else name))

    def listed(self, listing: Listing, folder: str, kind: bytes, raw: bytes, size: int) -> None:
        """Add a name to its folder's listing."""
        name = _name(raw)
        self._names += 1
        self._path_bytes += len(folder) + len(raw)
        self._require_few(self._names, self._path_bytes)
        if kind == b"-":
            listing.gone.append(name)
        elif name in listing.files or name in listing.folders:
            raise _forged("one name twice")
        elif kind in (b"d", b"f"):
            (listing.folders if kind == b"d" else listing.files)[name] = size
        else:
            raise _forged("an unknown kind of file")

    def replacing(self, size: int) -> None:
        """New versions may take the place of this much that the host has."""
        self._bytes -= size

    def announced(self, path: str, kind: bytes, size: int, *, ahead: bool = False) -> int:
        """The mode of a file whose content is yet to be read."""
        if kind not in MODES:
            raise _forged("an unknown kind of file")
        if ahead:
            self._ahead += size
            if self._ahead > AHEAD_BYTES + _MAX_TARGET:
                raise _forged("more than it was asked for")
        else:
            self._bytes += size
            self._require_small(self._bytes, path)
        if kind == b"l" and not 0 < size <= _MAX_TARGET:
            raise _forged("a link that cannot exist")
        return MODES[kind]

    def content(self, mode: int, data: bytes) -> bytes:
        if mode == LINK and b"\0" in data:
            raise _forged("a link that cannot exist")
        return data

    def gathered(self, paths: Collection[str], size: int) -> None:
        """Many looks, each within the limits, must not add up to more."""
        self._require_few(len(paths), sum(map(len, paths)))
        self._require_small(size)

    def _require_few(self, names: int, path_bytes: int) -> None:
        if names > self._most_names or path_bytes > _BYTES_PER_PATH * self._most_names:
            raise _too_much(f"{self._settings.max_files:,} files", "max_files")

    def _require_small(self, size: int, last: str = "") -> None:
        if size > SLACK * self._settings.max_size:
            counting = last and f", counting {one_line(last, 80)}"
            raise _too_much(f"{self._settings.max_size:,} bytes{counting}", "max_size")


def _name(raw: bytes) -> str:
    if len(raw) > _MAX_NAME or raw in (b"", b".", b"..") or b"/" in raw or b"\0" in raw:
        raise _forged("a name that no file can have")
    return decode(raw)


def _forged(what: str) -> Denied:
    return Denied(
        f"The sandbox sent {what}, which our own program there never does. "
        "Its reply was dropped; the last save stands.",
        "forged",
    )


def _too_much(what: str, setting: str) -> Denied:
    return Denied(
        f"The sandbox's changes come to more than {what}, so they were not saved. List generated "
        f"files in .gitignore or workspace.exclude, or raise workspace.{setting}.",
        setting,
    )
