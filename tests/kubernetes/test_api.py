"""Retries and credentials, against a server that fails on cue as a real one cannot be made to."""

import asyncio
import json
import os
import sys
from contextlib import aclosing

import anyio
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from orchestrator.backends.kubernetes import api as api_module
from orchestrator.backends.kubernetes import login
from orchestrator.backends.kubernetes.api import Api
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.errors import ConfigError, SandboxError

POD = {"metadata": {"name": "one"}}
CUT = object()


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    path = tmp_path / "kubeconfig"
    monkeypatch.setenv("KUBECONFIG", str(path))
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # the system's bundle is slow to read

    def write(server, **user):
        settings = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": user or {"token": "first"}}],
        }
        path.write_text(json.dumps(settings))

    write.path = path
    return write


@pytest.fixture
async def server(kubeconfig):
    """Gives each request the next of `answers`: a status, a body, a future of one, or CUT."""

    async def answer(request):
        server.methods.append(request.method)
        server.requests.append(request)
        step = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        if isinstance(step, asyncio.Future):
            step = await step
        if step is CUT:
            request.transport.abort()
            return web.Response()
        if isinstance(step, int):
            return web.Response(status=step, text="no", headers=server.headers)
        return web.json_response(step)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with Server(app) as server:
        server.methods, server.requests, server.headers = [], [], {}
        server.address = str(server.make_url(""))
        kubeconfig(server.address)
        yield server


@pytest.fixture
async def api(server):
    async with aclosing(await Api.connect(KubernetesSettings())) as api:
        yield api


@pytest.mark.parametrize(
    ("answers", "methods"),
    [
        ([429, 429, POD], ["POST", "POST", "POST"]),
        ([409, POD], ["POST", "POST"]),
        ([CUT, POD], ["POST", "GET"]),
        ([504, POD], ["POST", "GET"]),
        ([CUT, 404, POD], ["POST", "GET", "POST"]),
        ([CUT, 404, 409, POD], ["POST", "GET", "POST", "GET"]),
    ],
)
async def test_create_is_repeated_only_when_it_made_nothing(server, api, answers, methods):
    server.answers = answers
    assert await api.create(POD) == POD
    assert server.methods == methods


async def test_throttling_waits_as_long_as_it_is_told(server, api):
    server.answers, server.headers = [429, POD], {"Retry-After": "1"}
    started = asyncio.get_running_loop().time()
    assert await api.get("one") == POD
    assert asyncio.get_running_loop().time() - started >= 1


async def test_endless_throttling_is_given_up(server, api, monkeypatch):
    monkeypatch.setattr(api_module, "THROTTLED_SECONDS", 0.2)
    server.answers = [429]
    with pytest.raises(SandboxError, match="overloaded"):
        await api.create(POD)
    assert not api.may_have_made_pod


async def test_bad_credentials_are_not_retried(server, api):
    server.answers = [401]
    with pytest.raises(ConfigError, match="Renew the credentials"):
        await api.create(POD)
    assert server.methods == ["POST"]


async def test_a_refused_exec_names_the_role(server, api):
    server.answers = [403]
    with pytest.raises(ConfigError, match=r"pods/exec.*role\.yaml"):
        await api.execute("one", ["true"])


async def test_a_server_that_is_down(server, api, monkeypatch):
    monkeypatch.setattr(api_module, "FAULTY_SECONDS", 0.1)
    await server.close()
    with pytest.raises(SandboxError, match=f"no usable answer from {server.address}"):
        await api.create(POD)
    assert not api.may_have_made_pod


@pytest.mark.parametrize("reply", [POD, 401])
async def test_a_cancelled_create_waits_for_its_answer(server, api, reply):
    server.answers, scope = [answer := asyncio.Future()], anyio.CancelScope()

    async def create():
        with scope:
            await api.create(POD)

    creating = asyncio.create_task(create())
    while not server.methods:
        await asyncio.sleep(0.01)
    scope.cancel()
    await asyncio.sleep(0.1)
    assert not creating.done()
    answer.set_result(reply)
    await creating
    assert scope.cancelled_caught
    assert api.may_have_made_pod


async def test_a_list_is_read_page_by_page(server, api):
    server.answers = [
        {"items": [1], "metadata": {"continue": "next"}},
        {"items": [2], "metadata": {}},
    ]
    assert await api.ours() == [1, 2]
    assert server.requests[1].query["continue"] == "next"


async def test_a_new_token_is_used_but_never_another_clusters(server, kubeconfig, monkeypatch):
    monkeypatch.setattr(login, "FRESH_SECONDS", 0)
    server.answers = [POD]
    async with aclosing(await Api.connect(KubernetesSettings())) as api:
        await api.get("one")
        kubeconfig(server.address, token="second")
        await api.get("one")
        kubeconfig("http://127.0.0.1:1", token="other")
        await api.get("one")
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == ["Bearer first", "Bearer second", "Bearer second"]


async def test_many_sandboxes_log_in_once(kubeconfig, tmp_path):
    version = "client.authentication.k8s.io/v1"
    reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "t"}})
    program = f"open({str(tmp_path / 'logins')!r}, 'a').write('x'); print({reply!r})"
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", program]}
    kubeconfig("http://127.0.0.1:1", exec=plugin)
    loaded = await asyncio.gather(*(login.LoginSource.find(None).load() for _ in range(20)))
    assert {each.api_key["BearerToken"] for each in loaded} == {"Bearer t"}
    assert (tmp_path / "logins").read_text() == "x"


async def test_a_missing_kubeconfig_does_not_lead_to_another_cluster(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with pytest.raises(ConfigError, match="There is no kubeconfig"):
        await Api.connect(KubernetesSettings())


async def test_inside_a_cluster_the_pods_account_is_used(monkeypatch, tmp_path):
    for name, text in [("TOKEN", "mounted"), ("CERT", "certificate")]:
        (tmp_path / name).write_text(text)
        setting = f"kubernetes_asyncio.config.incluster_config.SERVICE_{name}_FILENAME"
        monkeypatch.setattr(setting, str(tmp_path / name))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    loaded = await login.LoginSource(str(tmp_path / "absent"), None).load()
    assert (loaded.host, loaded.api_key["BearerToken"]) == ("https://127.0.0.1:1", "Bearer mounted")


@pytest.mark.parametrize("text", ["", "[]", "users: [{token: made-up-secret", "clusters: 1"])
async def test_a_malformed_kubeconfig_is_one_line_that_quotes_none_of_it(kubeconfig, text):
    kubeconfig.path.write_text(text)
    with pytest.raises(ConfigError, match="Cannot load credentials") as error:
        await Api.connect(KubernetesSettings())
    assert "made-up-secret" not in str(error.value)
    assert "\n" not in str(error.value)


async def test_an_unknown_context(server):
    with pytest.raises(ConfigError, match=r"absent.*kubernetes\.context"):
        await Api.connect(KubernetesSettings(context="absent"))
