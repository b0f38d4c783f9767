"""Finds and reads a workspace's devcontainer.json, and puts what it may ask for into settings."""

import json
import logging
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import json5

from orchestrator.config import SandboxConfig
from orchestrator.config.hosts import HostPattern, patterns_for
from orchestrator.config.network import Network
from orchestrator.errors import ConfigError
from orchestrator.guard import strict_json
from orchestrator.guard.devcontainer import DevContainer, judge
from orchestrator.guard.files import withholding
from orchestrator.guard.files.tree import parent
from orchestrator.guard.verdict import Denied
from orchestrator.project import indexes
from orchestrator.text import one_line, some
from orchestrator.workspace.nofollow import Root

log = logging.getLogger(__name__)

MAX_SIZE = 2**16
OWN_IMAGE = "make an image with `orchestrator image build --base IMAGE` and pass it as --image"

_USUAL = (".devcontainer/devcontainer.json", ".devcontainer.json")


def find(root: Root) -> str:
    """The file's path in the workspace, by the specification's order."""
    if usual := next(filter(root.stat, _USUAL), None):
        return usual
    try:
        names = root.names(".devcontainer")
    except OSError:
        names = []
    found = [path for name in names if root.stat(path := f".devcontainer/{name}/devcontainer.json")]
    if not found:
        raise ConfigError(
            f"The workspace has no {' or '.join(_USUAL)}, and links are not followed. "
            "Name the file with --devcontainer-file, or leave --devcontainer out."
        )
    if len(found) > 1:
        raise ConfigError(
            f"The workspace has several dev containers: {some(found)}. "
            "Choose one with --devcontainer-file."
        )
    return found[0]


def named(root: Root, workspace: Path, file: str) -> str:
    """The path in the workspace of a file that is given from there, or from the current folder."""
    top = os.path.abspath(workspace)
    for whole in map(Path, map(os.path.abspath, [os.path.join(top, file), file])):
        if whole.is_relative_to(top) and root.stat(path := str(whole.relative_to(top))):
            return path
    raise ConfigError(
        f"The workspace has no {one_line(file)}. Give --devcontainer-file a path inside it."
    )


def content(root: Root, path: str, limit: int = MAX_SIZE) -> bytes:
    """Never a secret, since an error may quote a part of it."""
    try:
        with root.open(path) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {one_line(path, 200)}: {error.strerror}. "
            "It must be a regular file in the workspace, with no link on the way."
        ) from None
    if len(data) > limit:
        raise ConfigError(f"{one_line(path, 200)} is over {limit:,} bytes. Shorten it.")
    for verdict in (withholding.by_name(path), withholding.by_content(path, data)):
        if not verdict.allowed:
            raise ConfigError(f"{one_line(path, 200)} looks like {verdict.reason}. Name another.")
    return data


def read(root: Root, path: str, *, has_image: bool = False) -> DevContainer:
    data = content(root, path)
    try:
        # By way of plain JSON, whose reader bounds the depth and joins escaped surrogates.
        plain = json.dumps(json5.loads(data.decode(json.detect_encoding(data))))
        return judge(strict_json.parse_object(plain.encode()), parent(path), has_image=has_image)
    except RecursionError:
        problem = "it is nested too deeply. Mend it"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text. Save it as UTF-8"
    except ValueError as error:
        placed = r"line \1, column \3: unexpected \2"
        problem = re.sub(
            r"(?s)^<string>:(\d+) Unexpected (.*) at column (\d+)$", placed, str(error)
        )
        problem += ". Mend it"
    except Denied as denial:
        problem = f"{denial}. Mend it, or {OWN_IMAGE}"
    raise ConfigError(one_line(f"Cannot use {path}: {problem}."))


def overridden(taken: DevContainer, config: SandboxConfig) -> list[str]:
    """What `applied` passes over, because the user has set it."""
    names = [name for name in taken.variables if name in _users_variables(config)]
    names += [f"port {port}" for port in taken.ports if port in _users_ports(config)]
    return names + ["postStartCommand"] * bool(taken.start and config.task.setup is not None)


def applied(taken: DevContainer, config: SandboxConfig) -> SandboxConfig:
    """The user's settings win, and their steps come first, out of the file's reach."""
    variables = {k: v for k, v in taken.variables.items() if k not in _users_variables(config)}
    steps = [_step(taken.create, variables, config.network)] if taken.create else []
    if variables or steps:
        setup = [*config.environment.setup, *steps]
        variables |= config.environment.run_variables
        config = config.changed(environment={"run_variables": variables, "setup": setup})
    if taken.start and config.task.setup is None:
        config = config.changed(task={"setup": _in_turn(taken.start)})
    if ports := [f"0:{port}" for port in taken.ports if port not in _users_ports(config)]:
        config = config.changed(network={"publish": [*config.network.publish, *ports]})
    return config


def _users_variables(config: SandboxConfig) -> set[str]:
    return {*config.environment.variables, *config.environment.run_variables}


def _users_ports(config: SandboxConfig) -> set[int]:
    """The file must not offer the user's database to all who share the host."""
    return {
        *(int(pair.partition(":")[2]) for pair in config.network.publish),
        *(forward.port for forward in config.network.forwards),
        *(service.port for service in config.environment.services),
    }


def _step(commands: list[str], variables: dict[str, str], network: Network) -> dict[str, object]:
    """One for all the commands, since each step gets a container and a time limit of its own."""
    found = indexes.find("pip", "npm", wary=True)
    for warning in found.warnings:
        log.warning("%s", warning)
    users = network if network.mode == "proxy" else Network()
    rules = _index_rules(found, users)
    return {
        # Set-up has no repository, and installers of git hooks fail without one.
        "run": " && ".join(["git init -q", *found.commands, _in_turn(commands)]),
        "inputs": ["**"],
        "allow": users.allow,
        "rules": [*users.rules, *rules],
        "variables": variables | found.variables | {"npm_config_audit": "false"},
    }


def _index_rules(found: indexes.Access, users: Network) -> list[dict[str, object]]:
    """Nobody has read the step, so it may only download, unless the user has said otherwise."""

    def covering(patterns: Iterable[str], host: str) -> list[HostPattern]:
        return [p for p in map(HostPattern.parse, patterns) if p.host in patterns_for(host)]

    rules = [
        rule
        for rule in [*found.rules, *map(indexes.read_only, found.allow)]
        if not covering((own.host for own in users.rules), HostPattern.parse(rule["host"]).host)
    ]
    hosts = list(dict.fromkeys(HostPattern.parse(rule["host"]).host for rule in rules))
    if hosts:
        log.info("Create commands may download from %s.", some(hosts))
    # A host with rules is judged by them alone, so what the user allows there needs one too.
    allowed = (HostPattern(host, p.port) for host in hosts for p in covering(users.allow, host))
    return [*rules, *({"host": str(pattern)} for pattern in allowed)]


def _in_turn(commands: list[str]) -> str:
    return " && ".join(shlex.join(["/bin/sh", "-c", command]) for command in commands)
