"""A settings file goes in unless it holds a credential, or cannot be checked for one."""

import pytest

from orchestrator.store.packer import LARGE
from orchestrator.workspace.inbound.loading import copy_in
from tests.support.local_guest import local_guest
from tests.workspace.trees import changed, checkout, configured, read, scan, write

REGISTRY = "//npm.example.com/"
SERVER = "<settings><servers><server><id>a</id>{}</server></servers></settings>"
PLAIN = [
    (".npmrc", "ignore-scripts=true\n"),
    (".npmrc", "\ufeff; Saved on Windows\r\nignore-scripts = true\r\n\r\nsave-exact\r\n"),
    (".npmrc", ""),
    (".npmrc", f"@a:registry=https:{REGISTRY}\nalways-auth=true\ninit-author-name=Zoë\n"),
    (".npmrc", f"{REGISTRY}:_authToken=${{NPM_TOKEN}}\nengine-strict=true\n"),
    (".npmrc", "# Why: https://example.com/issues/12\npublic-hoist-pattern[]=*eslint*\n"),
    (".npmrc", "strictPeerDependencies=false\nenablePrePostScripts=true\n"),
    (".pypirc", "[distutils]\nindex-servers =\n    a\n[a]\nrepository: https://example.com/\n"),
    (".aws/config", "[default]\nregion = eu-west-1\nrole_arn = arn:aws:iam::123456789012:role/a\n"),
    (".my.cnf", "[mysql]\ndefault-character-set=utf8mb4\nno-auto-rehash\n"),
    (".docker/config.json", '{"auths": {}, "credsStore": "desktop"}'),
    (".m2/settings.xml", SERVER.format("<password>${env.PASSWORD}</password>\n")),
    (".terraformrc", 'plugin_cache_dir = "$HOME/.terraform.d/plugin-cache"\n'),
    (".yarnrc.yml", 'enableScripts: false\nnpmAlwaysAuth: true\nnpmAuthToken: "${TOKEN:-}"\n'),
    ("pip.conf", "[global]\nindex-url = https://${USER}:${TOKEN}@example.com/simple\n"),
    (".npmrc", f"@a:registry=https:{REGISTRY}@a/\n{REGISTRY}:email=me@example.com\n"),
    ("bunfig.toml", '[install.scopes]\na = { token = "$npm_token", url = "https://example.com" }'),
    ("bunfig.toml", 'a = { username = "me", password = "$npm_pass", url = "https://example.com" }'),
    (".condarc", "channels:\n  - https://$USER:$PASSWORD@example.com/conda\n"),
    (".yarnrc.yml", 'packageExtensions:\n  a@*:\n    dependencies:\n      jsonwebtoken: "*"\n'),
    (".yarnrc.yml", "packageExtensions:\n  a@*:\n    dependencies:\n      cookie: ^0.7.0\n"),
]
SECRET = [
    (".npmrc", f"ignore-scripts=true\n{REGISTRY}:_authToken=made-up\n"),
    (".npmrc", f"ignore-scripts=true\r{REGISTRY}:_password = 'x'\r"),
    (".npmrc", "_auth=bWFkZQ==\n"),
    (".NPMRC", '"_AUTHTOKEN"=x\n'),
    (".npmrc", f"; {REGISTRY}:_authToken=old\n"),
    (".npmrc", "_authToken=${TOKEN:-made-up}\n"),
    (".npmrc", "_authToken=made${UP}\n"),
    (".npmrc", 'key="-----BEGIN PRIVATE KEY-----\\nmade-up"\n'),
    (".npmrc", "registry=https://me:made-up@example.com/\n"),
    (".npmrc", "proxy=me:made-up@example.com:8080\n"),
    (".npmrc", "registry=https://example.com/x7Kq9mZp2LbV8wTn/me/\n"),
    (".npmrc", "registry=https://example.com/?sig=x\n"),
    (".npmrc", "fontawesome=1f0e4c1a-77b2-4d6e-9a31-5c2b8d7e6f40\n"),
    (".npmrc", "ignore-scripts=true\n".encode("utf-16")),
    (".npmrc", "the word is swordfish\n"),
    (".npmrc", "#\n" * 2**15 + "_auth=x"),
    (".npmrc", "#" * LARGE + "\n_auth=x"),
    (".pypirc", "[a]\npassword:\n    made-up\n"),
    (".aws/config", "[default]\naws_secret_access_key = made-up\n"),
    (".boto", "[Credentials]\ngs_oauth2_refresh_token = made-up\n"),
    (".s3cfg", "[default]\ngpg_passphrase = made-up\n"),
    (".my.cnf", "[client]\npassword=1234\n"),
    (".docker/config.json", '{"auths": {"example.com": {"auth": "bWFkZQ=="}}}'),
    (".docker/config.json", '{"auths": {"example.com": {"auth"\n:\n"bWFkZQ=="}}}'),
    (".m2/settings.xml", SERVER.format("<password>\n made-up</password>")),
    (".m2/settings.xml", SERVER.format("<password><![CDATA[made-up]]></password>")),
    (".m2/settings.xml", SERVER.format("<db.password>made-up</db.password>")),
    (".m2/settings.xml", SERVER.format("<name>Private-Token</name><value>made-up</value>")),
    (".terraformrc", 'credentials "example.com" {\n  token = "made-up"\n}\n'),
    (".yarnrc.yml", "npmAuthToken: made-up\n"),
    ("bunfig.toml", '[install]\nregistry = { url = "https://example.com", token = "made-up" }\n'),
    ("pip.conf", "[global]\nindex-url = https://made-up@example.com/simple\n"),
    (".npmrc", "proxy=http://me:made/up@example.com:8080\n"),
    (".npmrc", f"{REGISTRY}:_password\xa0= made-up\n"),
    (".my.cnf", "[client]\npassword=$ecret\n"),
    (".my.cnf", "[client]\npassword=^1.2\n"),
    (".boto", "[GSUtil]\ndecryption_key1 = made-up\n"),
    (".aws/config", "[default]\ncredential_process = /opt/login me made-up\n"),
    (".s3cfg", "[default]\ngpg_decrypt = gpg -d --passphrase made-up\n"),
    (".docker/config.json", '{"proxies": {"default": {"httpProxy": "me:made-up@example.com"}}}'),
    (".docker/config.json", r'{"proxies": {"a": {"httpProxy": "http:\/\/me:pw@example.com"}}}'),
    (".docker/config.json", '{"HttpHeaders": {"X-Access": "made-up"}}'),
    (".m2/settings.xml", SERVER.format('<password xml:space="preserve">made-up</password>')),
    (".m2/settings.xml", SERVER.format('<property name="password" value="made-up"/>')),
    (".m2/settings.xml", SERVER.format("<db.url>jdbc:oracle:thin:me/made-up@db</db.url>")),
    (".m2/settings.xml", SERVER.format("<db.pw>made-up</db.pw>")),
    (".m2/settings.xml", SERVER.format("<db.pass.live>made-up</db.pass.live>")),
    ("bunfig.toml", 'a = { token = "$unset", password = "made-up" }\n'),
    (".yarnrc.yml", "npmAuthToken: 1234\n"),
]


def in_folders(examples):
    return {f"{number}/{name}": text for number, (name, text) in enumerate(examples)}


def test_plain_settings_go_in(tmp_path):
    baseline = scan(checkout(tmp_path, in_folders(PLAIN)))
    assert baseline.withheld == {}
    assert baseline.files.keys() == in_folders(PLAIN).keys()


def test_credentials_stay_out_until_named(tmp_path):
    files = in_folders(SECRET)
    baseline = scan(checkout(tmp_path, files))
    assert list(baseline.files) == []
    assert baseline.withheld.keys() == files.keys()
    assert scan(tmp_path, include=list(files)).files.keys() == files.keys()


async def test_a_change_to_settings_that_steer_credentials_is_held(tmp_path):
    names = [".pypirc", ".aws/config", ".boto", ".s3cfg", ".my.cnf", ".terraformrc", ".npmrc"]
    names += [".docker/config.json", ".m2/settings.xml"]
    top = write(tmp_path, dict.fromkeys([*names, ".docker/Dockerfile"], "a=1\n"))
    changes = await changed(top, dict.fromkeys(read(top), "a=2\n"))
    assert list(changes.held) == sorted(names)


def test_the_reason_names_an_encoding_that_cannot_be_read(tmp_path):
    write(tmp_path, {".npmrc": "ignore-scripts=true\n".encode("utf-16")})
    assert "save it as UTF-8" in scan(tmp_path).withheld[".npmrc"]


@pytest.mark.parametrize("glob", ["tests/app/.env", "./tests/app/.env", "tests/**/.env"])
@pytest.mark.parametrize("ignored", ["", ".env\n", "tests/\n"])
def test_a_fixture_goes_in_by_its_path(tmp_path, glob, ignored):
    write(checkout(tmp_path, {".gitignore": ignored}), {"tests/app/.env": "A=1", ".env": "B=2"})
    assert "tests/app/.env" not in scan(tmp_path).files
    baseline = scan(tmp_path, include=[glob])
    assert "tests/app/.env" in baseline.files
    assert list(baseline.withheld) == [".env"]


async def test_copy_in_judges_by_the_whole_path(tmp_path):
    files = {".aws/config": "aws_secret_access_key=x", ".aws/credentials": "x", ".npmrc": "a=1"}
    top, inside = write(tmp_path / "top", files), tmp_path / "inside"
    async with local_guest() as guest:
        for name in files:
            await copy_in(guest, top / name, f"{inside}/{name}", configured())
    assert read(inside) == {".npmrc": b"a=1"}
