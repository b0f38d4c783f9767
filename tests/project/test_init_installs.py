"""The written steps install from an index that wants a password, which stays on the host."""

import base64
import os
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.project.host import write

BASIC = base64.b64encode(b"ann:s3cret").decode()


class Index(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == f"Basic {BASIC}":
            super().do_GET()
        else:
            self.send_error(403)


@pytest.mark.engine
def test_a_private_index(tmp_path, cli, monkeypatch):
    (folder := tmp_path / "index/tiny").mkdir(parents=True)
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    project, config = write(tmp_path / "project", {"requirements.txt": "tiny"}), tmp_path / "a.toml"
    run = partial(cli, "exec", "--config", config, "--workspace", project, "--", "python", "-mtiny")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://ann:s3cret@localhost:{server.server_port}/")
        assert cli("init", config, "--workspace", project).returncode == 0
        first = run()
        server.shutdown()
    assert first.stdout == "installed\n", first.stderr
    assert not any(secret in config.read_text() for secret in ("s3cret", BASIC))
    write(project, {"app.py": ""})
    assert run().stdout == "installed\n"
