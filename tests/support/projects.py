"""Small projects, a package index on loopback for them, and the image that has their tools."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from orchestrator.backends.docker import build, engine

PACKAGES = ["nodejs", "npm", "postgresql"]


def wheel(name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as made:
        for path, content in files.items():
            made.writestr(path, content)
    return data.getvalue()


def tarball(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as made:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text.encode())
            made.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


class Index:
    """Speaks enough of pip's and npm's protocols. With a token, it answers nobody else."""

    def __init__(self, token=None):
        self.requests, self.pages = [], {}
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                index.requests.append(self.path)
                kind, body = index.pages.get(self.path, (None, b""))
                allowed = not token or self.headers["Authorization"] == f"Bearer {token}"
                self.send_response(401 if not allowed else 200 if kind else 404)
                self.send_header("Content-Type", kind or "text/plain")
                self.send_header("Content-Length", len(body) * allowed)
                self.end_headers()
                self.wfile.write(body * allowed)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def downloads(self):
        return [path for path in self.requests if path.startswith("/files/")]

    def add_python(self, name, version, files):
        file = f"/files/{name}-{version}-py3-none-any.whl"
        self.pages[file] = "application/zip", wheel(name, version, files)
        _, links = self.pages.get(f"/simple/{name}/", (None, b""))
        self.pages[f"/simple/{name}/"] = "text/html", links + f'<a href="{file}">x</a>'.encode()

    def add_node(self, name, version, source):
        manifest, file = {"name": name, "version": version}, f"/files/{name}-{version}.tgz"
        data = tarball({"package.json": json.dumps(manifest), "index.js": source})
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()
        listed = json.loads(self.pages.get(f"/{name}", (None, '{"versions": {}}'))[1])["versions"]
        listed[version] = manifest | {"dist": {"tarball": self.url + file, "integrity": integrity}}
        page = {"name": name, "dist-tags": {"latest": version}, "versions": listed}
        self.pages[f"/{name}"] = "application/json", json.dumps(page).encode()
        self.pages[file] = "application/gzip", data


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


if __name__ == "__main__":  # scripts/setup-engine does the slow build ahead of the tests
    build.build(engine.connect(), packages=PACKAGES)
