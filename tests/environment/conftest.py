import pytest

from orchestrator.backends.docker import engine, shared
from orchestrator.environment import boot
from tests.support.projects import Index


@pytest.fixture
def index():
    with Index() as made:
        yield made


@pytest.fixture(params=["copied", "shared"])
def either_way(request, monkeypatch, layers):
    """A result is copied in if it is small, and shared as a layer if it is large."""
    monkeypatch.setattr(boot, "SHARED_FROM", 0 if request.param == "shared" else 2**40)
    return request.param


@pytest.fixture
def layers(state_folder):
    """Lists the engine's volumes of this test's set-up, and removes them at the end."""
    api = engine.connect().api

    def ours():
        listed = api.volumes({"label": shared.LABEL})["Volumes"] or []
        return sorted(one["Name"] for one in listed if str(state_folder) in str(one["Labels"]))

    yield ours
    for name in ours():
        api.remove_volume(name)
    api.close()
