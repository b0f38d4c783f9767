import pytest

from tests.support.projects import write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A workspace, with the current folder outside any repository."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "project", {"a.txt": "old\n"})
    return tmp_path / "project"
