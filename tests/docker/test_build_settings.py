"""The user's registry logins and proxies, as a build meets them."""

import base64
import json
import os
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator.backends.docker import blocking, build, proxies
from orchestrator.backends.docker.engine import connect
from orchestrator.errors import ConfigError

COMPANY, LOOPBACK = "http://proxy.example.com:3128", "http://me:secret@127.0.0.1:3128"
HELPERS = {
    "working": """echo '{"Username": "me", "Secret": "from-helper"}'""",
    "failing": "echo locked; exit 1",
    "babbling": "echo not JSON",
    "terse": "echo {}",
}


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """`settings(**content)` writes Docker's config.json. A helper that runs leaves NAME.ran."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, script in HELPERS.items():
        helper = tmp_path / f"docker-credential-{name}"
        helper.write_text(f"#!/bin/sh\ntouch {tmp_path}/{name}.ran; {script}")
        helper.chmod(0o755)
    return lambda **content: (tmp_path / "config.json").write_text(json.dumps(content))


def login(password):
    return {"auth": base64.b64encode(f"me:{password}".encode()).decode()}


def watched(engine):
    """The engine with a client that has read today's settings, and the logins that it sends."""
    engine, sent = replace(engine), []

    def note(response, **_):
        for name, value in response.request.headers.items():
            if name.startswith("X-Registry"):
                sent.append(json.loads(base64.urlsafe_b64decode(value)))

    engine.api.hooks["response"].append(note)
    return engine, sent


@pytest.mark.engine
def test_a_build_runs_no_helper_and_sends_no_login(
    engine, derive, small_binary, settings, tmp_path
):
    base = derive()
    helpers = {"a.example.com": "working", "b.example.com": "failing"}
    settings(credsStore="absent", credHelpers=helpers, auths={"c.example.com": login("c")})
    engine, sent = watched(engine)
    engine.api.remove_image(build.build(engine, base), force=True)
    assert (sent, list(tmp_path.glob("*.ran"))) == ([], [])


@pytest.mark.engine
@pytest.mark.parametrize(("helper", "password"), [("working", "from-helper"), ("", "from-file")])
def test_a_pull_sends_only_its_own_registrys_login(
    engine, closed_registry, settings, tmp_path, helper, password
):
    auths = {closed_registry: login("from-file"), "a.example.com": login("other")}
    settings(auths=auths, credHelpers={closed_registry: helper, "b.example.com": "failing"})
    engine, sent = watched(engine)
    with pytest.raises(ConfigError, match="Cannot get the base image"):
        build.build(engine, f"{closed_registry}/mine")
    assert [one.get("Password") or one["password"] for one in sent] == [password]
    assert not (tmp_path / "failing.ran").exists()


@pytest.mark.engine
@pytest.mark.filterwarnings("ignore::UserWarning:docker.credentials.store")
@pytest.mark.parametrize("helper", ["absent", "failing", "babbling", "terse"])
def test_a_pull_goes_on_without_a_broken_helper(engine, closed_registry, settings, caplog, helper):
    settings(credsStore=helper)
    engine, sent = watched(engine)
    with pytest.raises(ConfigError, match=r"Cannot get the base image.*refused"):
        build.build(engine, f"{closed_registry}/mine")
    assert sent == [{}]
    assert f"docker-credential-{helper} failed for {closed_registry}" in caplog.text


@pytest.mark.engine
@pytest.mark.parametrize("entry", [{"auth": ""}, {"auth": "x"}, "text"])
def test_a_malformed_login_is_named(settings, entry):
    settings(auths={"a.example.com": entry})
    with pytest.raises(ConfigError, match=r"config\.json is empty or malformed"):
        build.build(connect())


@pytest.mark.parametrize("report", [{"error": "no"}, {"errorDetail": {"message": "no"}}])
def test_a_failure_is_seen_in_either_form(report):
    assert (blocking.error_in(report), blocking.error_in({"stream": "error"})) == ("no", None)


@pytest.mark.parametrize(
    "url",
    [
        LOOPBACK,
        "localhost:3128",
        "http://LOCALHOST.",
        "socks5h://[::1]:1",
        "0.0.0.0:1",
        "127.8.0.1",
    ],
)
def test_a_proxy_on_loopback_is_passed_only_to_a_build_that_can_reach_it(url):
    host = {"http": url, "https": COMPANY, "no": "localhost"}
    near, far = (proxies.for_build(host, {}, local) for local in (True, False))
    assert (near.variables, near.host_network) == (proxies.variables(host), True)
    assert sorted(far.variables) == ["HTTPS_PROXY", "NO_PROXY", "https_proxy", "no_proxy"]
    assert not far.host_network
    assert "secret" not in near.notice + far.notice


@pytest.mark.parametrize(
    ("host", "docker"),
    [
        ({"http": COMPANY}, {}),
        ({}, {"httpProxy": COMPANY}),
        ({"http": COMPANY}, {"httpProxy": "http://other.example.com"}),
        ({"http": LOOPBACK}, {"httpProxy": COMPANY}),
    ],
)
def test_a_proxy_that_containers_can_reach_needs_no_more(host, docker):
    route = proxies.for_build(host, docker, local=True)
    assert route == proxies.BuildNetwork({"http_proxy": COMPANY, "HTTP_PROXY": COMPANY})


@pytest.mark.engine
@pytest.mark.parametrize(
    ("info", "visits", "notice"),
    [
        ({}, 2, "shares this machine's network"),
        ({"Name": "docker-desktop"}, 0, "cannot reach"),
        ({"SecurityOptions": ["name=rootless"]}, 0, "cannot reach"),
    ],
)
def test_a_build_behind_a_proxy_on_loopback(
    engine, derive, small_binary, settings, monkeypatch, caplog, info, visits, notice
):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(200)
            self.end_headers()

    apt = '#!/bin/sh\\n[ -z "$http_proxy" ] || curl --silent --noproxy "*" "$http_proxy"'
    base, seen = derive(run=f"rm /usr/bin/rg; echo '{apt}' >/usr/bin/apt-get"), []
    ordinary = replace(engine, info=engine.info | {"Labels": []} | info)
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{server.server_port}")
        engine.api.remove_image(build.build(ordinary, base), force=True)
        server.shutdown()
    assert min(len(seen), 2) == visits  # apt-get is run to update, then to install
    assert notice in caplog.text
