import os

import pytest

from tests.support.projects import write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A workspace, with the current folder outside any repository."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    write(tmp_path / "project", {"a.txt": "old\n"})
    return tmp_path / "project"
