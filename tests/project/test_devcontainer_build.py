"""A dev container's build: what it can see, and that nothing runs without consent."""

import contextlib
import io
import json
import os
import pty
import re
import secrets
import subprocess
import sys
import time
from http.client import HTTPConnection

import pytest

from orchestrator.backends.docker import binary, build, dockerfile
from orchestrator.backends.docker.engine import connect
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.guard.devcontainer import Build
from orchestrator.project import devcontainer_context
from orchestrator.workspace.nofollow import Root
from tests.cli.in_process import command
from tests.project.host import write
from tests.support.agents import bash
from tests.support.projects import Index

KEY = "-----BEGIN PRIVATE KEY-----\nmade up\n"


@pytest.fixture
def recipe(tmp_path):
    def recipe(text, context="", arguments=None, target="", file="Dockerfile", **settings):
        write(tmp_path, {"Dockerfile": text})
        asked, config = Build(file, context, arguments or {}, target), SandboxConfig(**settings)
        with (
            Root(tmp_path) as top,
            devcontainer_context.recipe(top, tmp_path, asked, config) as got,
        ):
            return got

    return recipe


def test_secrets_and_links_that_lead_out_stay_out_of_the_context(recipe, tmp_path, caplog):
    write(tmp_path, {"app/a": "", "app/.env": "A=1", "app/deploy": KEY, "app/mine": "", "b": ""})
    for name, target in {"in": "a", "up": "../b", "out": "/etc/passwd"}.items():
        (tmp_path / "app" / name).symlink_to(target)
    assert {*recipe("COPY . /", "app", workspace={"exclude": "app/mine"}).files} == {"a", "in"}
    assert all(f"{name} (" in caplog.text for name in (".env", "deploy", "up", "out"))
    assert ".env" in recipe("COPY . /", "app", workspace={"include": "app/.env"}).files


def test_neither_dockerfile_nor_context_is_a_link_or_a_secret(recipe, tmp_path):
    write(tmp_path, {".env": "A=1", "real/a": ""})
    (tmp_path / "link").symlink_to("real")
    for wrong in ({"context": "link"}, {"file": "link/a"}, {"file": ".env"}):
        with pytest.raises(ConfigError):
            recipe("COPY . /", **wrong)
    assert {*recipe("COPY . /", "real").files} == {"a"}


@pytest.mark.parametrize(
    ("text", "ignore", "sent"),
    [
        ("RUN true", "", ""),
        ("COPY --from=a / /", "", ""),
        ("copy --chown=1 \\\r\n # why\r\n ./a.md d/e/ /x/", "", "a.md d/e/c.md"),
        ("ADD *.md /", "", "a.md"),
        ('COPY ["a.md", "/"]', ".*\nD*", "a.md d/b.md d/e/c.md"),
        ("COPY . /", "\ufeff*.md\r\n# d\r\n.*\r\n/Dockerfile", "d/b.md d/e/c.md"),
        ("COPY $WHAT /", "*\n! ./d/e/", "d/e/c.md"),
        ("COPY d /", "**/b.md", "d/e/c.md"),
        ("COPY d /", "**.md", ""),
    ],
)
def test_only_what_is_copied_and_not_ignored_is_sent(recipe, tmp_path, text, ignore, sent):
    write(tmp_path, {"a.md": "", "d/b.md": "", "d/e/c.md": "", ".dockerignore": ignore})
    assert sorted(recipe(text).files) == sent.split()


def test_the_images_that_get_a_login_are_those_that_the_build_needs(recipe):
    text = """ARG VARIANT="1" HOST=a.example.com
        FROM --platform=linux/amd64 $HOST/base:${VARIANT}-${SUITE:-old} AS Base
        FROM scratch
        FROM base as dev
        COPY --from=0 / /
        COPY --from=b.example.com/tool /tool /
        FROM c.example.com/unused"""
    found = recipe(text, arguments={"VARIANT": "2"}, target="dev").images
    assert found == ["a.example.com/base:2-old", "b.example.com/tool"]


@pytest.fixture
def no_binary(marked, monkeypatch):
    """It is large, and only an agent needs it."""
    monkeypatch.setattr(binary, "for_linux", lambda _: contextlib.nullcontext(io.BytesIO(b"")))


@pytest.fixture
def marked():
    """The start of a Dockerfile, and a list of what is made from it."""
    found = connect()
    base, mark = build.build(found), f"test={secrets.token_hex(6)}"

    def images():
        return found.api.images(filters={"label": mark})

    yield f"FROM {base}\nLABEL {mark}\n", images
    for each in images():
        for name in each["RepoTags"] or [each["Id"]]:
            found.api.remove_image(name, force=True)
    found.api.close()


def at_a_terminal(words, answer):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    run = [sys.executable, "-m", "orchestrator", *map(str, words)]
    code = subprocess.run(run, stdin=theirs, stdout=theirs, stderr=theirs).returncode
    said = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    return code, said


@pytest.mark.engine
def test_a_dockerfile_is_built_only_with_consent_and_once(marked, no_binary, cli, tmp_path):
    start, images = marked
    steps = "ARG WORD\nCOPY tools /opt/tools\nUSER 0\nRUN echo $WORD > /opt/built\n"
    asked = {
        "build": {"dockerfile": "Dockerfile", "context": "..", "args": {"WORD": "built"}},
        "remoteEnv": {"PATH": "/opt/tools:${containerEnv:PATH}"},
        "postCreateCommand": "id -u > ~/created",
        "postStartCommand": "true",
        "initializeCommand": f"touch {tmp_path}/on-host",
    }
    write(tmp_path, {"tools/show": "#!/bin/sh\ncat /opt/built ~/created; ls -A /opt/tools"})
    write(tmp_path, {"tools/.env": "A=1"})
    write(tmp_path / ".devcontainer", {"Dockerfile": start + steps})
    write(tmp_path / ".devcontainer", {"devcontainer.json": json.dumps(asked)})
    (tmp_path / "tools/show").chmod(0o755)
    words = ["exec", "--workspace", tmp_path, "--devcontainer"]

    refused = command(*words, "true")
    assert refused.returncode == 2
    assert "outside the sandbox" in refused.stderr and "--allow-build" in refused.stderr
    code, said = at_a_terminal([*words, "true"], b"\n")
    assert code == 2
    assert ".devcontainer/Dockerfile" in said and "[y/N]" in said
    assert images() == []

    assert command(*words, "--allow-build", "true").returncode == 0
    again = cli(*words, "sh", "-c", "show")
    assert again.stdout == "built\n1000\nshow\n", again.stderr
    assert "Left out postStartCommand" in again.stderr
    assert not (tmp_path / "on-host").exists()
    write(tmp_path, {"tools/show": "changed"})
    assert "--allow-build" in command(*words, "true").stderr


@pytest.mark.engine
def test_an_image_needs_consent_too_and_a_failed_build_says_why(marked, no_binary, tmp_path):
    start, images = marked
    for step, why in [("RUM", "unknown instruction"), ("RUN echo oh dear; false", "oh dear")]:
        with pytest.raises(ConfigError, match=f"did not build: .*{why}"):
            dockerfile.make(
                connect(), dockerfile.Recipe((start + step).encode(), {}, "", [], bytes), "me"
            )
    (theirs,) = images()  # what the failed build got as far as
    write(tmp_path, {".devcontainer.json": json.dumps({"image": theirs["Id"]})})
    words = ["exec", "--workspace", tmp_path, "--devcontainer"]
    assert "--allow-build" in command(*words, "true").stderr
    assert images() == [theirs]
    assert command(*words, "--allow-build", "true").returncode == 0
    assert command(*words, "true").returncode == 0
    assert "--allow-build" in command(*words, "--tenant", "other", "true").stderr
    write(tmp_path / "other", {".devcontainer.json": json.dumps({"image": theirs["Id"]})})
    elsewhere = command("exec", "--workspace", tmp_path / "other", "--devcontainer", "true")
    assert "--allow-build" in elsewhere.stderr


SERVE_ONCE = """
import socket, subprocess
said = subprocess.getoutput('cat /opt/built ~/created ~/started; echo $WORD; python -m greeting')
client = socket.create_server(("127.0.0.1", 3000)).accept()[0]
client.recv(4096)
client.sendall(f"HTTP/1.0 200 OK\\r\\n\\r\\n{said}".encode())
"""


def served(*words):
    """Runs a command, and returns what the sandbox says at the port that the command prints."""
    run = [sys.executable, "-m", "orchestrator", *map(str, words), "--timeout", "60s"]
    with subprocess.Popen(run, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as it:
        said, page = "", b""
        while not (found := re.search(r"Port 3000 .*:(\d+)", said)):
            line = it.stderr.readline()
            assert line, said
            said += line
        while not page and it.poll() is None:
            time.sleep(0.2)
            connection = HTTPConnection("127.0.0.1", int(found[1]))
            with contextlib.suppress(OSError), contextlib.closing(connection):
                connection.request("GET", "/")
                page = connection.getresponse().read()
        said += it.stderr.read()
    assert it.returncode == 0, said
    return page.decode().split()


@pytest.mark.engine
def test_a_run_gets_the_dev_container_and_resume_keeps_it(marked, script, tmp_path, monkeypatch):
    asked = {
        "build": {"dockerfile": "Dockerfile"},
        "containerEnv": {"WORD": "variable"},
        "onCreateCommand": ["pip", "install", "greeting"],
        "postCreateCommand": "git rev-parse && curl -sd x $PIP_INDEX_URL; echo created > ~/created",
        "postStartCommand": "echo started > ~/started",
        "forwardPorts": [3000],
    }
    files = {"Dockerfile": f"{marked[0]}USER 0\nRUN echo built > /opt/built", "it.py": SERVE_ONCE}
    write(tmp_path, files | {".devcontainer.json": json.dumps(asked)})
    model = script(bash("cat /opt/built; echo $WORD"), "Done", "Again")
    flags = ["--workspace", tmp_path, "--devcontainer", "--allow-build", "--check", "python it.py"]
    whole = ["built", "created", "started", "variable", "installed"]
    with Index() as index:
        index.add_python("greeting", 1, {"greeting.py": "print('installed')"})
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
        assert served("run", "Go", *flags) == whole
    assert "built\\nvariable" in json.dumps(model.requests[-1].body["messages"])
    assert "501" not in command("logs", "last", "setup-1").stdout  # the index's answer to a POST
    write(tmp_path, {".devcontainer.json": "{}"})
    assert served("resume", "last", "Go on") == whole
