"""The written config installs from an index that wants a credential, which stays on the host."""

import base64
import json
import os

import pytest

from tests.cli.in_process import command
from tests.project.host import write
from tests.support.projects import PACKAGES, Index

pytestmark = pytest.mark.engine

TOKEN = "made-up-index-token"
BASIC = base64.b64encode(f"ann:{TOKEN}".encode()).decode()


def demand(index, header):
    """Serve below /team alone, to this header alone. Returns the other paths that it came to."""
    elsewhere = []

    class Private(index._server.RequestHandlerClass):
        def do_GET(self):
            known = self.headers["Authorization"] == header
            if known and self.path.startswith("/team/"):
                self.path = self.path.removeprefix("/team")
                return super().do_GET()
            elsewhere.extend([self.path] * known)
            return self.send_error(403)

    index._server.RequestHandlerClass = Private
    index.url += "/team"
    return elsewhere


@pytest.fixture
def installed(tmp_path, script, state_folder, monkeypatch):
    """Installs, stops the index, changes the source, and returns what a run's check prints."""
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)

    def installed(index, files):
        project, config = write(tmp_path / "project", files), tmp_path / "a.toml"
        assert command("init", config, "--workspace", project).returncode == 0
        flags = ["--config", config, "--workspace", project]
        first = command("exec", *flags, "true")
        assert first.returncode == 0, first.stderr + command("logs", "last").stdout
        index.stop()
        write(project, {"new.txt": ""})
        script("Done")
        outcome = json.loads((second := command("run", "Go", "--json", *flags)).stdout)
        assert (outcome["status"], outcome["changed_files"]) == ("done", []), second.stderr
        kept = [file.read_bytes() for file in [config, *state_folder.rglob("*")] if file.is_file()]
        seen = b"".join(kept) + (first.stderr + second.stderr).encode()
        assert TOKEN.encode() not in seen and BASIC.encode() not in seen
        return outcome["output"]

    return installed


def test_pip(installed, monkeypatch):
    with Index() as index:
        elsewhere = demand(index, f"Basic {BASIC}")
        index.add_python("greeting", 1, {"greeting.py": "WORD = 'hello'"})
        index.add_python("pytest", 1, {"pytest.py": "import test_it"})
        for path, (kind, page) in index.pages.items():
            if kind == "text/html":
                index.pages[path] = kind, page.replace(b"/files", b"/team/files")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://ann:{TOKEN}@{index.host}/team/simple")
        files = {
            "requirements.txt": f"--find-links http://{index.host}/repositories\ngreeting\npytest",
            "test_it.py": "import greeting\nprint(greeting.WORD)",
        }
        assert installed(index, files) == "hello\n"
    assert elsewhere == []


def test_npm(installed, tmp_path, monkeypatch):
    # The image that the other tests have built, whose packages take in those that are written.
    monkeypatch.setenv("ORCHESTRATOR_ENVIRONMENT_PACKAGES", ",".join(PACKAGES))
    with Index() as index, Index() as theirs:
        demand(index, f"Bearer {TOKEN}")
        index.add_node("greeting", "1.0.0", "module.exports = 'hello'")
        ours = f"registry={index.url}/\n//{index.host}/team/:_authToken={TOKEN}\n"
        monkeypatch.setenv("npm_config_userconfig", str(write(tmp_path, {"rc": ours}) / "rc"))
        for name in ("npm_config_registry", "NPM_CONFIG_REGISTRY"):
            monkeypatch.delenv(name, raising=False)
        scripts = {"postinstall": "cp source.js built.js", "test": "node built.js"}
        files = {
            "package.json": json.dumps({"dependencies": {"greeting": "1"}, "scripts": scripts}),
            ".npmrc": f"registry={theirs.url}",
            "source.js": "console.log(require('greeting'))",
        }
        assert installed(index, files).endswith("\nhello\n")
    assert theirs.requests == []
