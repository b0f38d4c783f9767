import pytest

from tests.delivery.project import FILES
from tests.support.forges import GitHub
from tests.workspace.checkouts import become_user


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    return become_user(monkeypatch, tmp_path_factory.mktemp("home"))


@pytest.fixture
def forge(request, home, tmp_path, monkeypatch):
    """GitHub, unless a parameter names another, with the project on main and the user logged in."""
    with getattr(request, "param", GitHub)(tmp_path / "server") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        server.commit("main", FILES)
        yield server
