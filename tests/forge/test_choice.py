"""Which forge and which token a remote's URL gets. Nothing here makes a request."""

import pytest
from pydantic import ValidationError

from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.forge import forge_of

HUB, LAB = "https://api.github.com", "https://gitlab.com/api/v4"
OWN = "https://git.example.com"


@pytest.fixture(autouse=True)
def tokens(no_forge_variables, monkeypatch):
    for name, value in {"GITHUB_TOKEN": "hub", "GITLAB_TOKEN": "lab", "OWN_TOKEN": "own"}.items():
        monkeypatch.setenv(name, value)


def chosen(url, *forges, password=None):
    forge = forge_of(url, SandboxConfig(forges=forges), lambda: password)
    return forge.api, forge.project, forge.token


@pytest.mark.parametrize(
    "url",
    [
        "https://github.com/acme/app",
        "https://me@GitHub.com:443/acme/app.git/",
        "git@github.com:acme/app.git",
        "github.com:/acme/app",
        "ssh://git@github.com/acme/app.git",
        "ssh://git@ssh.github.com:443/acme/app.git",
    ],
)
def test_each_way_to_write_a_remote(url):
    assert chosen(url) == (HUB, "acme/app", "hub")


def test_gitlab_has_subgroups():
    assert chosen("git@gitlab.com:acme/web/app.js.git") == (LAB, "acme/web/app.js", "lab")


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com/acme/app",
        "https://github.com.example.com/acme/app",
        "https://github.com@example.com/acme/app",
        "https://example.com#@github.com/acme/app",
        "https://example.com\\@github.com/acme/app",
        "https://example.com/github.com/acme/app",
        "https://git\u200bhub.com/acme/app",
        "https://github.com:8443/acme/app",
        "http://github.com/acme/app",
        "git://github.com/acme/app",
        "git@example.com:github.com/acme/app",
        "ssh://example.com/acme/app",
        "/srv/github.com:acme/app",
        "https://github.com/acme",
        "https://github.com/acme/app/issues",
        "https://github.com/../user",
        "https://github.com/acme/...git",
        "https://github.com/acme/app?x=",
        "https://github.com/acme/app#x",
        "https://github.com/acme/app\n",
        "https://gitlab.com/acme/%2e%2e/app",
        "https://gitlab.com/acme//app",
        "https://gitlab.com/12",
        "https://s3cret@example.com/acme/app",
        "https://me:s3cret@github.com/acme/app",
        "",
    ],
)
def test_any_other_remote_gets_no_token(url):
    with pytest.raises(ConfigError) as caught:
        forge_of(url, SandboxConfig(), lambda: pytest.fail("the helper was asked"))
    assert str(caught.value).isprintable() and "s3cret" not in str(caught.value)


def test_gh_token_then_github_token_then_the_helper(monkeypatch):
    url = "https://github.com/acme/app"
    monkeypatch.setenv("GH_TOKEN", "gh\n")
    assert chosen(url, password="stored")[2] == "gh"
    monkeypatch.setenv("GH_TOKEN", "")
    assert chosen(url, password="stored")[2] == "hub"
    monkeypatch.delenv("GITHUB_TOKEN")
    assert chosen(url, password="stored")[2] == "stored"
    with pytest.raises(ConfigError, match="Set GH_TOKEN or GITHUB_TOKEN"):
        chosen(url)


@pytest.mark.parametrize(
    ("server", "api", "token", "public"),
    [
        ("GITHUB_SERVER_URL", "GITHUB_API_URL", "hub", "https://github.com"),
        ("CI_SERVER_URL", "CI_API_V4_URL", "lab", "https://gitlab.com"),
    ],
)
def test_in_a_job_the_variables_belong_to_its_forge_alone(monkeypatch, server, api, token, public):
    monkeypatch.setenv(server, OWN)
    monkeypatch.setenv(api, "https://api.example.com")
    assert chosen(f"{OWN}/acme/app") == ("https://api.example.com", "acme/app", token)
    assert chosen(f"{public}/acme/app", password="stored")[2] == "stored"
    monkeypatch.setenv(api, "http://api.example.com")
    with pytest.raises(ConfigError):
        chosen(f"{OWN}/acme/app")
    assert chosen(f"{public}/acme/app", password="stored")[2] == "stored"


def test_a_listed_forge_gets_its_own_token_or_the_helpers():
    listed, url = {"url": OWN, "kind": "github"}, f"{OWN}/acme/app"
    assert chosen(url, listed, password="stored") == (f"{OWN}/api/v3", "acme/app", "stored")
    assert chosen(url, listed | {"credential": {"env": "OWN_TOKEN"}})[2] == "own"
    assert chosen(url, listed | {"credential": {"command": ["echo", "said"]}})[2] == "said"
    with pytest.raises(ConfigError, match=r"a credential under \[\[forges\]\]"):
        chosen(url, listed)
    with pytest.raises(ConfigError, match=r"\$UNSET is empty"):
        chosen(url, listed | {"credential": {"env": "UNSET"}}, password="stored")


def test_a_listed_credential_comes_before_the_variables():
    listed = {"url": "https://github.com/", "kind": "github", "credential": {"env": "OWN_TOKEN"}}
    assert chosen("git@github.com:acme/app", listed) == (HUB, "acme/app", "own")
    assert chosen("git@gitlab.com:acme/app", listed) == (LAB, "acme/app", "lab")


def test_gitlab_under_a_path():
    listed = {"url": f"{OWN}:8443/lab", "kind": "gitlab", "credential": {"env": "OWN_TOKEN"}}
    expected = (f"{OWN}:8443/lab/api/v4", "acme/web/app", "own")
    assert chosen(f"{OWN}:8443/lab/acme/web/app.git", listed) == expected
    assert chosen("ssh://git@git.example.com:2222/acme/web/app.git", listed) == expected
    with pytest.raises(ConfigError, match="no forge is known"):
        chosen(f"{OWN}:8443/labs/acme/app.git", listed)


def test_githubs_cloud_with_data_residency():
    listed = {"url": "https://acme.ghe.com", "kind": "github"}
    assert chosen("acme@acme.ghe.com:a/b", listed, password="x")[0] == "https://api.acme.ghe.com"


@pytest.mark.parametrize("key", ["url", "api"])
def test_plain_http_is_for_loopback_alone(key):
    listed = {"url": OWN, "kind": "gitlab"}
    for address in ("http://localhost:8080", "http://127.0.0.1", "http://[::1]:8080"):
        assert getattr(SandboxConfig(forges=[listed | {key: address}]).forges[0], key) == address
    for address in ("http://git.example.com", "http://localhost.example.com", f"{OWN}/a/../b"):
        with pytest.raises(ValidationError, match="https"):
            SandboxConfig(forges=[listed | {key: address}])


def test_the_token_is_in_no_repr_and_no_error(monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "s3cret")
    forge = forge_of("github.com:acme/app", SandboxConfig(), lambda: None)
    assert forge.token == "s3cret" and "s3cret" not in repr(forge)
    monkeypatch.setenv("GH_TOKEN", "s3cret\nx: y")
    with pytest.raises(ConfigError, match="GH_TOKEN is not one line") as caught:
        chosen("github.com:acme/app")
    assert "s3cret" not in str(caught.value)
