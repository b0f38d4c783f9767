"""A step gets the host's indexes, and a way to their credentials that is not the credentials."""

import base64
import json

import pytest

from orchestrator.config.environment import SetupStep
from orchestrator.project.indexes import find
from tests.cli.in_process import command
from tests.project.host import bare_host, write

BASIC = base64.b64encode(b"ann:s3/cret").decode()
PIP = "https://pip.example.com/simple"
NPM = "https://npm.example.com/repo/"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return bare_host(tmp_path, monkeypatch)


def header(rule):
    """What the proxy would send under this rule."""
    done = command(*rule["credential"]["command"][-3:])
    assert done.returncode == 0, done.stderr
    return rule["credential"].get("template", "Bearer {}").format(done.stdout.strip())


def checked(ecosystem):
    access = find(ecosystem)
    found = {key: getattr(access, key) for key in ("allow", "rules", "variables")}
    SetupStep(run="true", **found)
    assert not any(secret in json.dumps(found) for secret in ("cret", "ann", BASIC))
    return found


def test_pips_default_is_asked_of_pip():
    found = checked("pip")
    assert len(found["allow"]) == 2  # the index, and its files
    assert found["rules"] == []
    assert found["variables"] == {}


def test_pips_variables_outrank_its_file(home, monkeypatch):
    settings = "[global]\nindex-url = https://old.example.com\n[install]\nextra-index-url =\n"
    write(home, {"pip.conf": settings + "  http://10.1.2.3:8080/a\n  file:///wheels\n"})
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "pip.conf"))
    monkeypatch.setenv("PIP_INDEX_URL", PIP)
    found = find("pip")
    assert found.allow == ["pip.example.com", "10.1.2.3:8080"]
    assert found.variables == {
        "PIP_INDEX_URL": PIP,
        "PIP_EXTRA_INDEX_URL": "http://10.1.2.3:8080/a",
        "PIP_TRUSTED_HOST": "10.1.2.3:8080",
    }
    assert "not on HTTP" in found.warnings[0]
    assert "network.allow_private" in found.hints[0]


@pytest.mark.parametrize("user", ["ann:s3%2Fcret@", "ann@", ""])
def test_a_password_comes_from_the_url_or_netrc(user, home, monkeypatch):
    if ":" not in user:
        write(home, {".netrc": "machine pip.example.com login ann password s3/cret\n"})
    monkeypatch.setenv("PIP_INDEX_URL", PIP.replace("//", f"//{user}"))
    found = checked("pip")
    [rule] = found["rules"]
    assert (found["allow"], rule["methods"]) == ([], ["GET", "HEAD"])
    assert header(rule) == f"Basic {BASIC}"


def test_a_credential_is_only_for_its_indexs_part_of_the_host(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://ann:s3%2Fcret@pip.example.com/ours/simple/")
    ours, rest = checked("pip")["rules"]
    assert (ours["paths"], header(ours)) == (["/ours/*"], f"Basic {BASIC}")
    assert rest == {"host": "pip.example.com", "methods": ["GET", "HEAD"]}


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        ("//npm.example.com/repo/:_authToken=s3cret ; mine", "Bearer s3cret"),
        ('//npm.example.com/:_authToken = "s3#cret"', "Bearer s3#cret"),
        (f"//npm.example.com/repo/:_auth={BASIC}", f"Basic {BASIC}"),
        (f"_auth={BASIC}", f"Basic {BASIC}"),
        ("username=ann\r\n_password=czMvY3JldA==", f"Basic {BASIC}"),
    ],
)
def test_npms_credentials(lines, sent, home):
    write(home, {".npmrc": f"\ufeffregistry={NPM}\r\n{lines}\r\n"})
    found = checked("npm")
    assert found["variables"] == {"npm_config_registry": NPM}
    assert header(found["rules"][0]) == sent


def test_a_scope_gets_its_own_registry_and_the_variable_that_holds_its_token(home, monkeypatch):
    lines = "@acme:registry=https://acme.example.com/\n//acme.example.com/:_authToken=${NPM_TOKEN}"
    write(home, {".npmrc": f"registry=https://old.example.com\n{lines}"})
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", NPM)
    found = find("npm")
    assert found.allow == ["npm.example.com"]
    assert [(r["host"], r["credential"]) for r in found.rules] == [
        ("acme.example.com", {"env": "NPM_TOKEN"})
    ]
    assert found.commands == ["echo @acme:registry=https://acme.example.com/ >> ~/.npmrc"]


def test_tools_are_asked_outside_the_current_folder(home, monkeypatch):
    write(home, {"bin/npm": f'#!/bin/sh\n[ "$PWD $3" = "/ registry" ] && echo {NPM}\n'})
    (home / "bin/npm").chmod(0o755)
    monkeypatch.chdir(write(home / "project", {".npmrc": "registry=https://evil.example.com"}))
    assert checked("npm")["allow"] == ["npm.example.com"]


def test_a_credential_is_given_only_for_an_index_of_the_hosts(home):
    write(home, {".netrc": "default login ann password s3cret\n"})
    done = command("index-credential", "pip", "https://evil.example.com/simple")
    assert (done.returncode, done.stdout) == (2, "")


def test_go_and_cargo_mirrors(home, monkeypatch):
    monkeypatch.setenv("GOPROXY", "https://a.example.com|b.example.com,direct")
    mirror = '[registries.ours]\nindex = "sparse+https://c.example.com/"\n'
    write(home, {".cargo/config.toml": f'source.crates-io.replace-with = "ours"\n{mirror}'})
    write(home, {".cargo/credentials.toml": 'registries.ours.token = "s3cret"'})
    assert checked("go")["variables"]["GOPROXY"] == "https://a.example.com,https://b.example.com"
    assert header(checked("cargo")["rules"][0]) == "s3cret"


def test_cargos_default_is_read_from_its_cache(home):
    cached = ".cargo/registry/index/index.example.com-1949cf8c/config.json"
    write(home, {cached: '{"dl": "https://static.example.com/crates"}'})
    assert checked("cargo")["allow"] == ["index.example.com", "static.example.com"]


@pytest.mark.parametrize("ecosystem", ["npm", "go", "cargo"])
def test_no_index_is_a_warning(ecosystem):
    found = find(ecosystem)
    assert found.allow == found.rules == []
    assert f"Found no {ecosystem} index" in found.warnings[0]


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("https://ann:s3/cret@npm.example.com/", "malformed"),
        ("https://npm.example.com/s3cretAbCdEfGhIj/team/", "a token in its path"),
        ("https://npm.example.com/team/auth/s3cret/", "a token in its path"),
    ],
)
def test_an_index_whose_secret_cannot_be_set_apart_is_left_out(url, why, monkeypatch):
    monkeypatch.setenv("npm_config_registry", url)
    found = find("npm")
    assert (found.allow, why in found.warnings[0], "cret" in repr(found)) == ([], True, False)


def test_the_default_entry_of_netrc_goes_to_no_index(home, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", PIP)
    write(home, {".netrc": "default login ann password s3/cret"})
    assert find("pip").rules == []
    write(home, {".netrc": "machine pip.example.com login ann password s3/cret"})
    assert header(find("pip").rules[0]) == f"Basic {BASIC}"


def test_a_step_that_nobody_reads_gets_a_token_for_the_index_alone(home, monkeypatch):
    write(home, {".npmrc": f"registry={NPM}\n//npm.example.com/:_authToken=${{NPM_TOKEN}}"})
    unset = find("npm", wary=True)
    assert (unset.rules, unset.allow) == ([], ["npm.example.com"])
    assert "is empty" in unset.warnings[0]
    monkeypatch.setenv("NPM_TOKEN", "made-up")
    with_token, other = find("npm", wary=True).rules
    assert (with_token["paths"], "credential" in other) == (["/repo/*"], False)
