"""A stand-in forge with a branch to propose, and none of the developer's own tokens."""

import os
from dataclasses import replace

import pytest

from orchestrator.config import SandboxConfig
from orchestrator.forge import Proposal, forge_of
from tests.support.forges import GitHub, GitLab

PROPOSAL = Proposal(
    branch="agent/fix+é#1",
    base="main",
    title="Fix the parser",
    note="Closes #12",
    summary="Done, @alice. Closes #13",
    facts=[("Run", "r1")],
    receipt='{"payload": "e30="}',
    draft=False,
)


@pytest.fixture(autouse=True)
def no_forge_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GH_", "GITHUB_", "GITLAB_", "CI_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(params=[GitHub, GitLab])
def kind(request):
    return request.param


@pytest.fixture
def branch():
    return PROPOSAL.branch


@pytest.fixture
def tls():
    return None


@pytest.fixture
def server(kind, tls, tmp_path, monkeypatch):
    with kind(tmp_path / "served", tls=tls) as server:
        server.commit("main", {"a.txt": "a\n"})
        server.commit(PROPOSAL.branch, {"a.txt": "b\n"})
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def propose(server):
    def propose(**changes):
        forge = forge_of(server.url, SandboxConfig(), lambda: None)
        return forge.propose(replace(PROPOSAL, **changes))

    return propose
