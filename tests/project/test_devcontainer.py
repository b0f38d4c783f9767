"""What a devcontainer.json becomes, and what it never can."""

import functools
import json
import os
import subprocess

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli.devcontainer import with_devcontainer
from orchestrator.cli.options import workspace_option
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.guard.devcontainer import MAX_PORTS, Build, judge
from orchestrator.guard.verdict import Denied
from orchestrator.project import devcontainer, indexes

USUAL = ".devcontainer/devcontainer.json"
AS_PEOPLE_WRITE = """// For format details, see the specification.
{
\t"name": "app", /* "image": "old", */
\t"containerEnv": {"URL": "http://example.com/*x*/,]", "FACE": "\\ud83d\\ude00é",},
\t"forwardPorts": [3000,], // the server
}"""


@pytest.fixture(autouse=True)
def index(monkeypatch):
    access = indexes.Access(["index.example.com"], variables={"PIP_INDEX_URL": "ours"})
    monkeypatch.setattr(indexes, "find", lambda *_, wary: access)
    return access


@pytest.fixture
def use(tmp_path):
    """`use(content, *flags, **settings)` is the config that a command gets, and what was said."""

    def use(content=None, *flags, **settings):
        if content is not None:
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            write(tmp_path / USUAL, data)
        given = []

        @click.command()
        @workspace_option
        @with_devcontainer
        def probe(config, workspace, prompt):
            given.append(config)

        probe.callback = functools.partial(probe.callback, SandboxConfig(**settings), prompt="Go")
        words = ["--workspace", str(tmp_path), *(flags or ["--devcontainer"])]
        done = CliRunner().invoke(probe, words, catch_exceptions=False)
        return given[0], done.stderr

    return use


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def shell(command, **variables):
    run = ["/bin/sh", "-c", command]
    return subprocess.run(run, env={"PATH": os.defpath, **variables}, capture_output=True).stdout


def test_it_is_read_only_when_asked_for(use):
    asked = {"containerEnv": {"A": "1"}}
    assert use(asked, "--") == (SandboxConfig(), "")
    assert use(asked)[0].environment.run_variables == {"A": "1"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_comments_trailing_commas_and_windows_files(use, encoding, newline):
    config, _ = use(AS_PEOPLE_WRITE.replace("\n", newline).encode(encoding))
    assert config.environment.run_variables == {"URL": "http://example.com/*x*/,]", "FACE": "😀é"}
    assert (config.network.publish, config.image) == (("0:3000",), None)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b'{\r\n  "a": 1\r\n  "b": 2}', "line 3, column 3"),
        (b'{"a": \x1b}', r"line 1, column 7: unexpected \"\\x1b"),
        (b"[" * 5000, "nested"),
        (b"[]", "not a JSON object"),
        (b"", "Empty"),
        (b'{"a": "\xe9"}', "UTF-8"),
        (b" " * 2**17, "over 65,536 bytes"),
        (b'{"dockerComposeFile": "compose.yml"}', "Compose.*--image"),
        (b'{"image": "a/../../containers/b"}', "not the name of an image"),
        (b'{"image": "${localEnv:IMAGE}"}', "never filled in from the host"),
        (b'{"dockerFile": "a", "context": "%s"}' % (b"a" * 300), "name too long"),
        (b'{"build": {"dockerfile": "../../Dockerfile"}}', "leaves the workspace"),
        (b'{"build": {"dockerfile": "Dockerfile", "context": "/etc"}}', "leaves the workspace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_says_why(use, tmp_path, data, problem):
    write(tmp_path / ".devcontainer/a", b"FROM scratch")
    with pytest.raises(ConfigError, match=problem):
        use(data)


def test_where_it_is_found(use, tmp_path):
    def chosen(*flags):
        return use(None, *flags)[0].environment.run_variables["FROM"]

    def add(path):
        write(tmp_path / path, json.dumps({"containerEnv": {"FROM": path}}).encode())
        return path

    with pytest.raises(ConfigError, match=r"has no \.devcontainer/"):
        chosen()
    first = add(".devcontainer/a/devcontainer.json")
    assert chosen() == first
    second = add(".devcontainer/b/devcontainer.json")
    with pytest.raises(ConfigError, match=f"{first}, {second}.*--devcontainer-file"):
        chosen()
    assert chosen("--devcontainer-file", second) == second
    assert chosen("--devcontainer-file", str(tmp_path / first)) == first
    assert add(".devcontainer.json") == chosen()
    assert add(USUAL) == chosen()


@pytest.mark.parametrize("link", [USUAL, ".devcontainer"])
def test_no_link_is_followed(use, tmp_path, tmp_path_factory, link):
    outside = tmp_path_factory.mktemp("outside")
    write(outside / USUAL, b'{"containerEnv": {"A": "1"}}')
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(outside / link)
    for flags in [
        (),
        ("--devcontainer-file", USUAL),
        ("--devcontainer-file", f"{outside}/{USUAL}"),
    ]:
        with pytest.raises(ConfigError):
            use(None, *flags)
    (tmp_path / link).unlink()
    (outside / link).rename(tmp_path / link)
    assert use()[0].environment.run_variables == {"A": "1"}


def test_what_would_weaken_the_sandbox_is_named_and_does_nothing(use, tmp_path):
    marker = tmp_path / "ran"
    asked = {
        "mounts": ["source=/,target=/host,type=bind"],
        "workspaceMount": "source=/,target=/workspace,type=bind",
        "privileged": True,
        "capAdd": ["SYS_ADMIN"],
        "securityOpt": ["seccomp=unconfined"],
        "runArgs": ["--network=host"],
        "initializeCommand": f"touch {marker}",
        "remoteUser": "root",
        "features": {"example.com/docker-in-docker": {}},
        "network": {"mode": "proxy", "allow": ["*"]},
    }
    config, said = use(asked | {"build": {"options": ["--pull"]}, "\x1b[2J\nnew": 1})
    assert config == SandboxConfig()
    assert not marker.exists()
    assert [key for key in [*asked, "build.options", r"\x1b[2J\nnew"] if key not in said] == []


def test_variables(use):
    config, said = use(
        {
            "containerEnv": {"TOOLS": "${containerWorkspaceFolder}/bin", "GONE": "1", "N": 1},
            "remoteEnv": {
                "PATH": "${containerEnv:PATH}:${containerEnv:TOOLS}",
                "SOURCE": "/workspaces/${localWorkspaceFolderBasename}/src",
                "GONE": None,
                "MINE": "theirs",
            },
        },
        environment={"variables": {"MINE": "mine"}},
    )
    assert config.environment.run_variables == {
        "TOOLS": "/workspace/bin",
        "N": "1",
        "PATH": "${PATH}:/workspace/bin",
        "SOURCE": "/workspace/src",
    }
    assert config.environment.variables == {"MINE": "mine"}
    assert "Left out MINE: your own" in said


@pytest.mark.parametrize("value", ["${localEnv:TOKEN}", "a${env:TOKEN}", "${localWorkspaceFolder}"])
def test_nothing_is_filled_in_from_the_host(use, monkeypatch, value):
    monkeypatch.setenv("TOKEN", "secret")
    config, said = use({"remoteEnv": {"A": value}, "postCreateCommand": ["echo", value]})
    assert config == SandboxConfig()
    assert "remoteEnv.A, postCreateCommand" in said


def test_a_default_stands_for_the_hosts_value(use, monkeypatch):
    monkeypatch.setenv("TZ", "secret")
    config, said = use({"containerEnv": {"TZ": "${localEnv:TZ:UTC}"}})
    assert config.environment.run_variables == {"TZ": "UTC"}
    assert "the host's TZ in containerEnv.TZ" in said


def test_a_variable_that_steers_or_does_not_fit_is_named_and_the_rest_are_kept(use):
    steering = "CLAUDE_CODE_SHELL_PREFIX ANTHROPIC_MODEL LD_PRELOAD BUN_OPTIONS BASH_ENV no_proxy"
    refused = dict.fromkeys([*steering.split(), "HOME", "https_proxy", "a b"], "x")
    refused |= {"NUL": "\0", "LONG": "x" * 9000, "LIST": [], "HALF": "\ud800"}
    config, said = use({"containerEnv": refused | {"PYTHONPATH": "src"}})
    assert config.environment.run_variables == {"PYTHONPATH": "src"}
    assert [name for name in refused if f"containerEnv.{name}" not in said] == []


def test_variables_cannot_multiply_each_other(use):
    laughs = {"A": "x" * 8000, "B": "$A" * 200, "C": "${B}" * 200, "D": "$A/bin"}
    config, said = use({"containerEnv": laughs})
    assert [*config.environment.run_variables] == ["A", "B", "D"]
    assert "Left out C: the variables repeat" in said


def test_create_commands_follow_the_users_steps_in_the_specifications_order(
    use, index, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    index.commands.append("echo scopes")
    config, _ = use(
        {
            "postCreateCommand": {"one": "echo 3 ${HOME}", "two": ["echo", "4"], "none": ""},
            "updateContentCommand": ["printf", "%s|", "$A; b", "", "'${containerEnv:A}'"],
            "onCreateCommand": "echo 1 && echo ${containerEnv:A}",
        },
        environment={"setup": [{"run": "echo 0"}]},
    )
    steps = config.environment.setup
    printed = b"".join(shell(step.run, A="x  y", HOME="home") for step in steps)
    assert printed == b"0\nscopes\n1\nx y\n$A; b||'x  y'|3 home\n4\n"
    assert [step.inputs for step in steps] == [(), ("**",)]


@pytest.mark.parametrize(("mode", "mine"), [("none", ()), ("proxy", ("mine.example.com",))])
def test_create_commands_reach_only_what_the_host_names(use, mode, mine):
    asked = {"onCreateCommand": "true", "containerEnv": {"PIP_INDEX_URL": "http://a.example.com"}}
    network = {"mode": mode, "allow": ["mine.example.com"]}
    config, _ = use(asked, network=network)
    (step,) = config.environment.setup
    assert (step.allow, step.variables["PIP_INDEX_URL"]) == (mine, "ours")
    assert [(r.host, r.methods) for r in step.rules] == [("index.example.com", ("GET", "HEAD"))]
    assert config.network == SandboxConfig(network=network).network


@pytest.mark.parametrize(
    ("users", "rules"),
    [
        ({"rules": [{"host": "*.example.com", "methods": "HEAD"}]}, "*.example.com HEAD"),
        ({"allow": "*.example.com:8443"}, "index.example.com GET HEAD, index.example.com:8443"),
    ],
)
def test_the_users_word_on_an_index_holds_for_create_commands(use, users, rules):
    config, _ = use({"onCreateCommand": "true"}, network={"mode": "proxy", **users})
    (step,) = config.environment.setup
    assert ", ".join(" ".join([r.host, *(r.methods or ())]) for r in step.rules) == rules


def test_the_start_command_gives_way_to_the_users(use):
    asked = {"postStartCommand": {"a": "echo a # first", "b": "echo b; false", "c": "echo c"}}
    assert shell(use(asked)[0].task.setup) == b"a\nb\n"
    config, said = use(asked, task={"setup": "mine"})
    assert config.task.setup == "mine"
    assert "Left out postStartCommand" in said


def test_ports_never_choose_the_hosts(use):
    asked = {
        "forwardPorts": [3000, "3001", "localhost:3002", 3000, 80, "db:5432", 17701, 70000, 4000],
        "appPort": ["2222:8010", "0.0.0.0:8000:8011", "5353/udp"],
    }
    config, said = use(asked, network={"publish": [4000]})
    wanted = [f"0:{port}" for port in (3000, 3001, 3002, 8010, 8011)]
    assert config.network.publish == ("4000:4000", *wanted)
    assert all(f"Ports {each}" in said for each in (80, "db:5432", 17701, 70000))
    assert "appPort 5353/udp" in said
    assert len(judge({"forwardPorts": list(range(2000, 3000))}, "").ports) == MAX_PORTS


def test_the_users_forwards_and_services_are_not_published(use):
    config, said = use(
        {"forwardPorts": [3000, 5432, 6379]},
        network={"forwards": [{"port": 5432, "to": "db.example.com:5432"}]},
        environment={"services": [{"name": "cache", "port": 6379, "command": "true"}]},
    )
    assert config.network.publish == ("0:3000",)
    assert "Left out port 5432, port 6379" in said


@pytest.mark.parametrize(
    ("asked", "build"),
    [
        ({"dockerFile": "Dockerfile", "context": ".."}, Build("d/Dockerfile", "", {}, "")),
        (
            {"build": {"dockerfile": "..\\Dockerfile", "target": "dev", "args": {"V": 3}}},
            Build("Dockerfile", "d", {"V": "3"}, "dev"),
        ),
    ],
)
def test_a_builds_paths_start_at_the_files_folder(asked, build):
    assert judge(asked, "d").base == build


@pytest.mark.parametrize("backend", ["docker", "kubernetes"])
def test_the_users_image_wins_and_no_engine_is_asked(use, backend):
    asked = {"dockerComposeFile": "compose.yml", "build": {"dockerfile": "/etc/passwd"}}
    config, said = use(asked, image="mine", backend=backend)
    assert config.image == "mine"
    assert "Left out build: your own" in said


def test_kubernetes_needs_the_users_image(use):
    with pytest.raises(ConfigError, match=r"cannot build.*--image"):
        use({"image": "theirs"}, backend="kubernetes")


KEYS = st.sampled_from(
    [
        *("image", "build", "dockerfile", "dockerFile", "context", "args", "target", "A"),
        *("containerEnv", "remoteEnv", "appPort", "onCreateCommand", "postStartCommand"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES))
def test_any_shape_gives_valid_settings_or_a_denial(asked):
    try:
        taken = judge(asked, ".devcontainer")
    except Denied as denial:
        assert str(denial)
    else:
        config = devcontainer.applied(taken, SandboxConfig())
        untouched = {"environment": True, "task": {"setup"}, "network": {"publish"}}
        assert config.model_dump(exclude=untouched) == SandboxConfig().model_dump(exclude=untouched)
