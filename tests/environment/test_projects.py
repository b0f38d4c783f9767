"""A Python and a Node project install once from an index on loopback, and then work without it."""

import json

import pytest

from tests.cli.in_process import command
from tests.support.agents import bash
from tests.support.projects import PACKAGES, Index, write

pytestmark = pytest.mark.engine

PYTHON = {
    "requirements.txt": "greeting==1\n",
    "test_it.py": "import greeting\nprint('version', greeting.VERSION)\n",
}
NODE = {
    "package.json": '{"dependencies": {"greeting": "1.0.0"}, "scripts": {"test": "node it.js"}}',
    "it.js": "console.log('version', require('greeting'))\n",
}
PYTHON_CONFIG = """
[environment]
variables = {{ PATH = "/workspace/.venv/bin:$PATH" }}
[[environment.setup]]
run = "python3 -m venv --without-pip .venv && pip --python .venv install -r requirements.txt"
inputs = ["requirements.txt"]
variables = {{ PIP_INDEX_URL = "{url}/simple", PIP_DISABLE_PIP_VERSION_CHECK = 1 }}
rules = [{{ host = "{host}", credential = {{ env = "INDEX_TOKEN", plain_http = true }} }}]
[task]
check = "python test_it.py"
"""
NODE_CONFIG = """
[environment]
packages = {packages}
[[environment.setup]]
run = "npm install --no-audit --registry {url}"
inputs = ["package.json"]
rules = [{{ host = "{host}", credential = {{ env = "INDEX_TOKEN", plain_http = true }} }}]
[task]
check = "npm test"
"""


@pytest.mark.parametrize(
    ("files", "settings"), [(PYTHON, PYTHON_CONFIG), (NODE, NODE_CONFIG)], ids=["python", "node"]
)
def test_a_project_installs_once(script, cli, tmp_path, state_folder, monkeypatch, files, settings):
    monkeypatch.setenv("INDEX_TOKEN", "made-up-index-token")
    workspace, config = write(tmp_path / "project", files), tmp_path / "config.toml"
    manifest, source = (workspace / name for name in files)

    def run():
        # By the host's address, through the port that set-up's proxy had, and directly.
        tries = f"curl -s -x 127.0.0.1:17702 --noproxy '' {index.url}/agent; curl {index.url}/agent"
        model = script(bash(f"{tries}; echo $PATH; echo work > work.txt"), "Done")
        done = cli("run", "Go", "--json", "--workspace", workspace, "--config", config)
        outcome = json.loads(done.stdout)
        assert (outcome["status"], outcome["changed_files"]) == ("done", ["work.txt"]), done.stderr
        said = json.dumps(model.requests[-1].body["messages"])
        assert "the network is off" in said
        assert ("/workspace/.venv/bin:" in said) == (files is PYTHON)
        return outcome["output"].splitlines()[-1]

    with Index("made-up-index-token") as index:
        for version in (1, 2):
            index.add_python("greeting", version, {"greeting.py": f"VERSION = {version}"})
            index.add_node("greeting", f"{version}.0.0", f"module.exports = {version}")
        config.write_text(settings.format(url=index.url, host=index.host, packages=PACKAGES))
        assert run() == "version 1"
        assert len(index.downloads) == 1
        assert "greeting" in command("logs", "last", "setup-1").stdout or files is NODE

        manifest.write_text(manifest.read_text().replace("1", "2"))
        assert run() == "version 2"
        assert len(index.downloads) == 2
        assert "/agent" not in index.requests

    source.write_text(source.read_text().replace("version", "still"))
    assert run() == "still 2"
    stored = b"".join(file.read_bytes() for file in state_folder.rglob("*") if file.is_file())
    assert b"made-up-index-token" not in stored


def test_a_package_that_debian_lacks_is_named(cli, tmp_path):
    (config := tmp_path / "config.toml").write_text('environment.packages = ["jq", "no-such.*"]')
    assert "not a Debian package" in cli("exec", "--config", config, "true").stderr
    config.write_text('environment.packages = ["jq", "no-such-thing"]')
    done = cli("exec", "--config", config, "true")
    assert (done.returncode, "no package no-such-thing. Mend" in done.stderr) == (2, True)
