import pytest

from tests.workspace.checkouts import become_user


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """The home folder of a user whose git settings are the test's to choose."""
    return become_user(monkeypatch, tmp_path_factory.mktemp("home"))


@pytest.fixture
def no_fsync(monkeypatch):
    """Only a power cut can tell."""
    monkeypatch.setattr("os.fsync", lambda _: None)
