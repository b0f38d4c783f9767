"""A host with no package settings but those that a test makes."""

import os
from pathlib import Path


def bare_host(home: Path, monkeypatch) -> Path:
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "NPM_", "GO", "CARGO_", "NETRC")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", str(home / "bin"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    return home


def write(folder: Path, files: dict[str, str | bytes]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
