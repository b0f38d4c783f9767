import pytest

from orchestrator.config.records import RecordsSettings
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore


@pytest.fixture
def store():
    return RunStore(RecordsSettings())


@pytest.fixture
def ada():
    return Principal(user="ada", tenant="acme", attributes={"role": "dev"})


@pytest.fixture
def run(store, ada):
    """A run that has begun."""
    begun = store.begin(ada, workspace="/srv/shop", prompt="Fix the bug")
    yield begun
    begun.trail.close()
