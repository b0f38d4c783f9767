"""Writes the profiles from groups.toml.

The profiles are plain OCI seccomp JSON, which Docker and a Kubernetes node both read.
"""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PROFILES = ("default", "debug")
# One ABI each. A 32-bit or x32 call has other numbers and other bugs, and kills its thread.
ARCHITECTURES = {"amd64": "SCMP_ARCH_X86_64", "arm64": "SCMP_ARCH_AARCH64"}

ENOSYS = 38  # Linux's number, whatever system builds the profiles

Json = dict[str, Any]


def groups() -> list[Json]:
    return list(tomllib.loads((HERE / "groups.toml").read_text())["group"])


def profile(name: str, architecture: str) -> Json:
    chosen = [group for group in groups() if group.get("profile", name) == name]
    return {
        "defaultAction": "SCMP_ACT_ERRNO",
        "architectures": [ARCHITECTURES[architecture]],
        "syscalls": [rule for group in chosen for rule in _rules(group, architecture)],
    }


def _rules(group: Json, architecture: str) -> Iterator[Json]:
    if names := group.get("calls", "").split() + group.get(architecture, "").split():
        yield {"names": sorted(names), "action": "SCMP_ACT_ALLOW"}
    for call, ways in group.get("only", {}).items():
        for way in ways:
            arguments = [_argument(int(index), wanted) for index, wanted in way.items()]
            yield {"names": [call], "action": "SCMP_ACT_ALLOW", "args": arguments}
    if names := group.get("missing", "").split():
        yield {"names": sorted(names), "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS}


def _argument(index: int, wanted: int | list[int]) -> Json:
    if isinstance(wanted, int):
        return {"index": index, "op": "SCMP_CMP_EQ", "value": wanted}
    mask, value = wanted
    return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}


def outputs() -> dict[Path, str]:
    """Each generated file, with the text that it should hold."""
    return {
        HERE / f"{name}-{architecture}.json": json.dumps(profile(name, architecture), indent=2)
        + "\n"
        for name in PROFILES
        for architecture in ARCHITECTURES
    }


if __name__ == "__main__":
    for path, text in outputs().items():
        path.write_text(text)
