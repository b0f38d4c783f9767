"""Makes two names trade places, so that nothing is overwritten and no name stands empty.

Linux does it in one step. POSIX alone, which is what macOS and NFS get, can do it for files and
links, by way of a hard link. For a folder, or where a hard link is refused, it takes two renames.
Between those the name is empty, and what it had is under the spare name.
"""

import ctypes
import errno
import os

from orchestrator.workspace.nofollow import Root

_NOREPLACE, _EXCHANGE = 1, 2
renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)

_Place = tuple[int, str]


def spare(slot: str) -> str:
    return f"{slot}.spare"


def swap(staging: Root, slot: str, root: Root, path: str) -> None:
    """Either name may be unused, and then the other one's file just moves."""
    ours, theirs, aside = staging.locate(slot), root.locate(path), staging.locate(spare(slot))
    if not staging.stat(slot):
        _take(theirs, ours, root.is_folder(path))
    elif not root.stat(path):
        if not linux_rename(ours, theirs, _NOREPLACE):
            _rename(ours, theirs)
    elif not linux_rename(ours, theirs, _EXCHANGE):
        if staging.is_folder(slot) or root.is_folder(path) or not _link(theirs, aside):
            _take(theirs, aside, root.is_folder(path))
        _rename(ours, theirs)
        _rename(aside, ours)


def linux_rename(source: _Place, target: _Place, flag: int) -> bool:
    """False if this system or file system cannot."""
    if renameat2 is None:
        return False
    if renameat2(source[0], os.fsencode(source[1]), target[0], os.fsencode(target[1]), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        return False
    raise OSError(code, os.strerror(code), target[1])


def _rename(source: _Place, target: _Place) -> None:
    os.rename(source[1], target[1], src_dir_fd=source[0], dst_dir_fd=target[0])


def _take(source: _Place, target: _Place, is_folder: bool) -> None:
    try:
        _rename(source, target)
    except OSError as error:
        if not (is_folder and error.errno == errno.EXDEV):
            raise
        # An overlay cannot move a folder of its image. Only empty folders are ever swapped.
        os.mkdir(target[1], dir_fd=target[0])
        os.rmdir(source[1], dir_fd=source[0])


def _link(source: _Place, target: _Place) -> bool:
    try:
        os.link(
            source[1], target[1], src_dir_fd=source[0], dst_dir_fd=target[0], follow_symlinks=False
        )
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.EMLINK):
            return False
        raise
    return True
