"""Reaches files below a folder without following a link, even one that appears meanwhile.

Every name is opened by itself, relative to its open parent and with O_NOFOLLOW, so there is no
moment between checking a path and using it.
"""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from orchestrator.errors import ConfigError
from orchestrator.text import one_line

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a FIFO must not make us wait


class Root:
    """An open folder. It keeps the last subfolder open too, as paths mostly come in order."""

    def __init__(self, path: Path, within: int | None = None) -> None:
        self._top = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=within)
        self._names: list[str] = []
        self._descriptors = [self._top]
        self._current: str | None = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def folder(self, path: str) -> int:
        """A descriptor that is valid until the next call."""
        if path != self._current:
            self._current = None
            names = path.split("/") if path else []
            while self._names != names[: len(self._names)]:
                self._names.pop()
                os.close(self._descriptors.pop())
            for name in names[len(self._names) :]:
                if name in ("", ".", ".."):
                    raise OSError(errno.EINVAL, "it is not a plain path", path)
                self._descriptors.append(os.open(name, _FOLDER, dir_fd=self._descriptors[-1]))
                self._names.append(name)
            self._current = path
        return self._descriptors[-1]

    def inside(self, path: str) -> "Root":
        return Root(Path(), self.folder(path))

    def locate(self, path: str) -> tuple[int, str]:
        """The descriptor of a path's folder, and its name in there."""
        folder, _, name = path.rpartition("/")
        return self.folder(folder), name

    def stat(self, path: str) -> os.stat_result | None:
        """None if nothing is there, or if something on the way is not a real folder."""
        try:
            folder, name = self.locate(path)
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def is_folder(self, path: str) -> bool:
        return not path or bool((status := self.stat(path)) and stat.S_ISDIR(status.st_mode))

    def names(self, path: str) -> list[str]:
        return os.listdir(self.folder(path))

    def descriptor(self, path: str) -> tuple[int, os.stat_result]:
        """Open a regular file for reading."""
        folder, name = self.locate(path)
        descriptor = os.open(name, _FILE, dir_fd=folder)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "it is not a regular file", path)
        return descriptor, status

    def open(self, path: str) -> BinaryIO:
        return open(self.descriptor(path)[0], "rb")

    def target(self, path: str) -> bytes:
        folder, name = self.locate(path)
        return os.readlink(os.fsencode(name), dir_fd=folder)

    def peek(self, path: str, limit: int) -> bytes:
        """The start of an optional file; empty unless it is a regular one that can be read."""
        with suppress(OSError), self.open(path) as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return b""


def open_folder(folder: Path) -> Root:
    try:
        return Root(folder)
    except OSError as error:
        raise ConfigError(
            f"Cannot open the folder {one_line(str(folder))}: {error.strerror}. Check the path."
        ) from None
