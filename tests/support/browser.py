"""Opens pages in headless Chromium, served from loopback. No other address resolves."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # as root it will not start otherwise
]

# Each page is in a frame of the same origin, so this one can look into it without changing it.
_INSPECTOR = """<!doctype html><pre></pre>%s<script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(Object.fromEntries(
  [...document.querySelectorAll("iframe")].map(({name, contentDocument: page}) => [name, {
    title: page.title,
    text: page.body.textContent,
    tags: [...new Set([...page.querySelectorAll("*")].map(element => element.localName))],
    attributes: [...new Set([...page.querySelectorAll("*")].flatMap(e => e.getAttributeNames()))],
    styled: page.defaultView.getComputedStyle(page.body).display === "grid",
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  }])))
</script>"""


def inspect(pages):
    """What the browser makes of each page, by name, and the other paths that it asked for."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is not installed (Debian's package is chromium).")
    frames = "".join(f'<iframe name="{name}" src="/{name}" width=1200></iframe>' for name in pages)
    site = {"/": _INSPECTOR % frames, "/favicon.ico": ""} | {f"/{k}": v for k, v in pages.items()}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(site.get(self.path, "").encode())

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = [browser, *FLAGS, f"--user-data-dir={profile}", "--dump-dom", url]
        try:
            dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        finally:
            server.shutdown()
    facts = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    return facts, [path for path in asked if path not in site]
