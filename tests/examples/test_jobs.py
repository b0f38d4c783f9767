"""The job pages' commands, each page in the kind of project that it speaks of."""

import json
import os

import pytest

from tests.examples.test_manual import ROOT, blocks, project, run  # noqa: F401
from tests.gateway.conftest import stand_in  # noqa: F401
from tests.support.agents import bash
from tests.support.clouds import only
from tests.support.forges import GitHub
from tests.support.projects import PACKAGES, Index, write

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("project")]

FIX, NOTE = "Put the state right", "Say why in a note"


@pytest.fixture(autouse=True)
def image_that_is_built(monkeypatch):
    """Its packages take in all that the pages name."""
    monkeypatch.setenv("ORCHESTRATOR_ENVIRONMENT_PACKAGES", ",".join(PACKAGES))


def follow(page, url=""):
    commands = "".join(blocks(ROOT / "docs" / page, "sh"))
    return run("bash", "-ec", commands.replace("https://git.example.com/acme/app.git", url))


def test_a_python_and_a_node_project(script, tmp_path, monkeypatch):
    script(bash("echo fixed > state"), FIX, bash("echo why > note"), NOTE)
    python = {
        "requirements.txt": "greeting\npytest\n",
        "test_it.py": "import greeting\nassert open('state').read() == 'fixed\\n'\n",
    }
    write(tmp_path / "project/app", python)
    manifest = {"dependencies": {"greeting": "1"}, "scripts": {"test": "node test/it.js"}}
    node = {
        "package.json": json.dumps(manifest),
        "test/it.js": "require('greeting'); require('fs').accessSync('state')",
    }
    with Index() as index, GitHub(tmp_path / "forge") as forge:
        index.add_python("greeting", 1, {"greeting.py": ""})
        index.add_python("pytest", 1, {"pytest.py": "import test_it"})
        index.add_node("greeting", "1.0.0", "")
        forge.commit("main", node)
        for name in ("PIP_EXTRA_INDEX_URL", "NPM_CONFIG_REGISTRY"):
            monkeypatch.delenv(name, raising=False)
        own = {"PIP_INDEX_URL": f"{index.url}/simple", "npm_config_registry": index.url}
        none = dict.fromkeys(["PIP_CONFIG_FILE", "npm_config_userconfig"], os.devnull)
        for name, value in (own | none | forge.environment).items():
            monkeypatch.setenv(name, value)
        follow("project.md", forge.url)
        (request,) = forge.requests
        assert "passed, in a fresh sandbox" in request.body
        assert forge.git("log", "--format=%s", "main..agent/fix").split("\n")[:2] == [NOTE, FIX]


def test_a_database(tmp_path):
    files = {
        "app/schema.sql": "create table prices as select 7 as amount;",
        "db.toml": blocks(ROOT / "docs/database.md", "toml")[0],
    }
    write(tmp_path / "project", files)
    assert "ready to accept connections" in follow("database.md")
    assert "(1 row)" in run("orchestrator", "logs", "last", "check")


@only("bedrock", "vertex", "foundry")
def test_a_cloud_account(stand_in, monkeypatch):  # noqa: F811
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "ORCHESTRATOR_ENVIRONMENT_PACKAGES"):
        monkeypatch.delenv(name)
    assert "$0.0" in follow("cloud.md")
    assert any("Fix the failing test" in request.prompt for request in stand_in.requests)


def test_a_service(tmp_path):
    (program,) = blocks(ROOT / "docs/service.md", "python")
    assert run("python", "-c", program).count("prices.py") == 2
    shown = follow("service.md")
    assert "ada" in shown and "globex" not in shown
