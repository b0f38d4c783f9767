"""The volumes that a container may be given besides its own, as a Docker engine takes them.

An overlay makes a cached set-up writable and private without copying it. The engine mounts that as
root, by path, so no path in it may be one that a container could have turned into a link. The lower
folder is the root of a volume. The other two are made by the engine, in a volume whose own root no
container may write to.
"""

import re

from orchestrator.guard.isolation.wanted import Json
from orchestrator.guard.verdict import Denied

UPPER, WORK = "upper", "work"


def shared(name: str, target: str) -> Json:
    """One that many containers use, so none may write to it."""
    options = {"NoCopy": True}
    return {
        "Type": "volume",
        "Source": name,
        "Target": target,
        "ReadOnly": True,
        "VolumeOptions": options,
    }


def to_fill(name: str, target: str) -> Json:
    """It takes its owner from the image's folder."""
    return {"Type": "volume", "Source": name, "Target": target}


def for_writes(target: str, size: int | None, marks: dict[str, str]) -> Json:
    """Where an overlay's writes go: to memory of this size, or else to disk. Its root is root's."""
    memory = {"type": "tmpfs", "device": "tmpfs", "o": f"nosuid,nodev,mode=0700,size={size}"}
    return _private(target, memory if size else {}, marks)


def overlay(target: str, lower: str, writes: str, marks: dict[str, str]) -> Json:
    """`lower` and `writes` are where the engine keeps two volumes."""
    if re.search(r"[,:\\]", lower + writes):
        raise Denied("the path of its volumes holds a comma, a colon or a backslash")
    folders = f"lowerdir={lower},upperdir={writes}/{UPPER},workdir={writes}/{WORK}"
    # Without redirect_dir, a folder that set-up made could not be renamed.
    options = f"nosuid,nodev,redirect_dir=on,{folders}"
    return _private(target, {"type": "overlay", "device": "overlay", "o": options}, marks)


def _private(target: str, mount: dict[str, str], marks: dict[str, str]) -> Json:
    """With no name, it goes with its container."""
    driver = {"DriverConfig": {"Name": "local", "Options": mount}} if mount else {}
    options = {"NoCopy": True, "Labels": marks, **driver}
    return {"Type": "volume", "Target": target, "VolumeOptions": options}
