"""A kubeconfig means what it means to kubectl."""

import json
import os
import ssl
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import anyio
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from orchestrator.backends.kubernetes.api import Api
from orchestrator.backends.kubernetes.login import LoginSource
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.errors import ConfigError, SandboxError
from tests.support.engines import server_context, write_certificates

LOGIN = "client.authentication.k8s.io/v1"


def whole(name, cluster=None, user=None):
    cluster = {"server": f"https://{name}.example.com"} | (cluster or {})
    return {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user or {"token": name}}],
    }


@pytest.fixture
def files(tmp_path, monkeypatch):
    """`files(*contents)` lists them in KUBECONFIG, as 0/config, 1/config and so on."""

    def write(*contents):
        paths = [tmp_path / str(number) / "config" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.parent.mkdir(exist_ok=True)
            if content is not None:
                path.write_bytes(json.dumps(content).encode() if type(content) is dict else content)
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))

    return write


async def reached(context=None):
    access = await LoginSource.find(context).load()
    return access.host, access.api_key["BearerToken"]


@pytest.mark.parametrize(
    "contents",
    [
        [whole("dev"), whole("prod")],
        [None, b"", b"# nothing yet\n", whole("dev"), whole("prod")],
        [whole("prod") | {"current-context": ""}, whole("dev")],
        [whole("dev"), {"current-context": "", "clusters": None}],
        [{"current-context": "dev"}, whole("prod"), whole("dev")],
        [whole("dev"), whole("dev", {"server": "https://prod.example.com"}, {"token": "prod"})],
        [json.dumps(whole("dev"), indent=1).replace("\n", "\r\n").encode("utf-8-sig")],
        [json.dumps(whole("dev")).encode("utf-16")],
    ],
)
async def test_the_first_file_to_say_a_thing_wins(files, contents):
    files(*contents)
    assert await reached() == ("https://dev.example.com", "Bearer dev")


async def test_a_named_context_comes_before_the_current_one(files):
    files(whole("dev"), whole("prod"))
    assert await reached("prod") == ("https://prod.example.com", "Bearer prod")


async def test_with_no_context_none_is_guessed(files):
    files(whole("prod") | {"current-context": ""})
    with pytest.raises(ConfigError, match=r"no context is chosen.*kubernetes\.context"):
        await reached()


async def test_a_path_starts_from_the_file_that_holds_it(files, tmp_path):
    user = {"client-certificate": "c", "client-key": "k", "client-key-data": "", "tokenFile": "t"}
    settings = whole("dev", {"certificate-authority": "ca"}, user)
    files(settings | {"users": []}, {"users": settings["users"]})
    for name in ("0/ca", "1/c", "1/k", "1/t"):
        (tmp_path / name).write_text("from-file\n")
    access = await LoginSource.find(None).load()
    found = [access.ssl_ca_cert, access.cert_file, access.key_file]
    assert found == [str(tmp_path / name) for name in ("0/ca", "1/c", "1/k")]
    assert access.api_key["BearerToken"] == "Bearer from-file"


async def test_a_login_program_is_not_taken_from_the_current_folder(files, tmp_path, monkeypatch):
    files(whole("dev", user={"exec": {"apiVersion": LOGIN, "command": "./login"}}))
    monkeypatch.chdir(tmp_path)
    for program, token in [(Path("login"), "workspace"), (Path("0/login"), "own")]:
        reply = {"apiVersion": LOGIN, "kind": "ExecCredential", "status": {"token": token}}
        program.write_text(f"#!/bin/sh\ntouch {token}-ran; echo '{json.dumps(reply)}'")
        program.chmod(0o755)
    assert (await reached())[1] == "Bearer own"
    assert [path.name for path in tmp_path.glob("*-ran")] == ["own-ran"]


async def test_a_login_leaves_the_shared_threads_to_others(files):
    files(whole("dev"))
    shared = anyio.to_thread.current_default_thread_limiter()
    with pytest.MonkeyPatch.context() as patch, anyio.fail_after(5):
        patch.setattr(shared, "total_tokens", 0)
        assert (await reached())[1] == "Bearer dev"


@pytest.fixture
def ask(files, tmp_path):
    """`await ask(style, cluster, user)` gives the headers that a server behind TLS saw."""

    async def ask(style, cluster=None, user=None):
        async def answer(request):
            return web.json_response(list(request.headers.items()))

        write_certificates(tmp_path, style)
        app = web.Application()
        app.router.add_get("/{path:.*}", answer)
        async with serving(app) as server:
            cluster = {"server": server, "certificate-authority": "../ca.pem"} | (cluster or {})
            identity = {"client-certificate": "../cert.pem", "client-key": "../key.pem"}
            files(whole("dev", cluster, identity | (user or {})))
            async with aclosing(await Api.connect(KubernetesSettings())) as api:
                return await api.get("one")

    @asynccontextmanager
    async def serving(app):
        server = Server(app)
        await server.start_server(ssl=server_context(tmp_path))
        try:
            yield f"https://127.0.0.1:{server.port}"
        finally:
            await server.close()

    return ask


@pytest.mark.parametrize("style", ["complete", "old", "intermediate"])
async def test_a_certificate_that_kubectl_accepts_is_accepted(ask, style, monkeypatch):
    default = ssl.create_default_context

    def as_from_python_3_13(*arguments, **options):
        context = default(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    assert ["Authorization", "Bearer t"] in await ask(style, user={"token": "t"})


@pytest.mark.parametrize(
    "cluster",
    [
        {"certificate-authority": "../root.pem"},
        {"certificate-authority": ""},
        {"tls-server-name": "other.example.com"},
    ],
)
async def test_another_authority_or_name_is_refused(ask, cluster):
    with pytest.raises(SandboxError, match="CERTIFICATE_VERIFY_FAILED"):
        await ask("old", cluster)


async def test_verification_is_off_if_the_kubeconfig_says_so(ask):
    assert await ask("old", {"certificate-authority": "", "insecure-skip-tls-verify": True})


async def test_a_user_who_acts_as_another_does_so_here(ask):
    user = {"as": "ci", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}}
    sent = [header for header in await ask("complete", user=user) if "Impersonate" in header[0]]
    assert sent == [
        ["Impersonate-User", "ci"],
        ["Impersonate-Uid", "7"],
        ["Impersonate-Group", "a"],
        ["Impersonate-Group", "b"],
        ["Impersonate-Extra-x%2Fy", "z"],
    ]
