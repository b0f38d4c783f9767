"""Decides what a workspace's devcontainer.json may ask for.

Only the keys that are read here take effect, and every other is named. Nothing is filled in from
the host, and nothing that comes out can name a mount, a privilege, a host or a port of the host.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.config.environment import Text, Variables
from orchestrator.config.network import Port
from orchestrator.guard.verdict import Denied
from orchestrator.layout import WORKSPACE
from orchestrator.text import quoted

MAX_PORTS = 32  # each is a listener on the host
MAX_VALUE = 8192  # of one variable, which others may repeat
MAX_REPEATS = 256  # the host fills in each `$NAME`, and a few that name each other make gigabytes
_IMAGE = re.compile(r"(?a)(\w[\w.-]*(:\d+)?/)?[a-z0-9][a-z0-9_./-]*(:[\w.-]+)?(@\w+:[0-9a-f]+)?")

_WHY = {
    key: reason
    for reason, keys in {
        "it would weaken the sandbox": "mounts workspaceMount privileged capAdd securityOpt "
        "runArgs",
        "it would run on the host": "initializeCommand",
        "it would widen what the build can do": "build.options build.cacheFrom",
        "a sandbox has one user, who is not root": "remoteUser containerUser updateRemoteUserUID",
        f"the workspace is always {WORKSPACE}": "workspaceFolder",
        "use environment.packages": "features overrideFeatureInstallOrder",
        "use [[environment.services]]": "dockerComposeFile service runServices",
        "use [limits]": "hostRequirements",
        "it is for an editor": "$schema name customizations extensions settings postAttachCommand "
        "portsAttributes otherPortsAttributes userEnvProbe waitFor shutdownAction",
        "a sandbox has its own first process": "init overrideCommand",
    }.items()
    for key in keys.split()
}
_STEERING = re.compile(
    r"(CLAUDE|ANTHROPIC_|ORCHESTRATOR_|MCP_|MAX_(MCP|THINKING)_).*|API_TIMEOUT_MS|IS_SANDBOX"
    r"|DISABLE_(AUTO|COMPACT|ERROR_REPORTING|PROMPT_CACHING|TELEMETRY).*|USE_BUILTIN_RIPGREP"
    # These load code into the binary, or into each shell or git that it starts.
    r"|(LD_|BUN_(?!INSTALL)|BASH|GIT_CONFIG).*|GCONV_PATH|GLIBC_TUNABLES|NODE_OPTIONS"
    r"|SHELL(OPTS)?|PS4|ZDOTDIR|GIT_EXEC_PATH"
    # These say how the gateway and the proxy are reached.
    r"|(?i:NO_PROXY)|SSL_CERT_(FILE|DIR)|(CURL|REQUESTS)_CA_BUNDLE|NODE_(EXTRA_CA|TLS_).*"
)
_REFERENCE = re.compile(
    r"\$\{(localEnv|env|containerEnv|(?:local|container)WorkspaceFolder(?:Basename)?"
    r"|devcontainerId)(?::([^:}$]*)(?::([^}$]*))?)?\}"
)
_USUAL_FOLDER = re.compile(r"/workspaces/\$\{(local|container)WorkspaceFolderBasename\}")
_PORTS = {
    "forwardPorts": re.compile(r"(?:localhost:|127\.0\.0\.1:)?([0-9]{1,5})"),
    "appPort": re.compile(r"(?:[0-9.]*:){0,2}([0-9]{1,5})(?:/tcp)?"),
}
_TEXT, _VARIABLES, _PORT = TypeAdapter(Text), TypeAdapter(Variables), TypeAdapter(Port)


@dataclass(frozen=True)
class Build:
    """Its paths start at the top of the workspace, and do not leave it."""

    dockerfile: str
    context: str
    arguments: dict[str, str]
    target: str


@dataclass
class DevContainer:
    base: str | Build | None = None
    """What to make the sandbox's image from."""
    variables: dict[str, str] = field(default_factory=dict)
    create: list[str] = field(default_factory=list)
    """Shell commands, in order."""
    start: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    """The sandbox's. Which of the host's they appear at is not the file's to say."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each key with its reason. Both may hold the file's own text."""


def judge(document: Mapping[str, Any], folder: str, *, has_image: bool = False) -> DevContainer:
    """`folder` holds the file. With `has_image` the user chose one. Denied if none can be had."""
    reading = _Reading(document)
    taken = reading.taken
    if has_image:
        for key in filter(document.__contains__, ["image", "build", "dockerFile", "context"]):
            taken.left_out[key] = "your own `image` is used"
            del reading.unread[key]
    else:
        taken.base = reading.base(folder)
    reading.variables("containerEnv")
    reading.variables("remoteEnv")
    reading.bound_repeats()
    for key in ("onCreateCommand", "updateContentCommand", "postCreateCommand"):
        taken.create += reading.commands(key)
    taken.start = reading.commands("postStartCommand")
    for key in _PORTS:
        reading.ports(key)
    taken.left_out |= {key: _WHY.get(key, "it is not a known key") for key in reading.unread}
    return taken


class _Reading:
    """A key leaves `unread` only by being read."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.unread, self.taken = dict(document), DevContainer()

    def base(self, folder: str) -> str | Build | None:
        self.unread |= {f"build.{name}": value for name, value in self._table("build").items()}
        if dockerfile := self._required("build.dockerfile") or self._required("dockerFile"):
            if self.unread.pop("image", None):
                self.taken.left_out["image"] = "the Dockerfile is used"
            context = self._required("build.context") or self._required("context")
            arguments = {}
            for name, value in self._table("build.args").items():
                with self._optional(key := f"build.args.{name}"):
                    arguments[name] = self._fill(key, value)
            target = self._required("build.target")
            return Build(_inside(folder, dockerfile), _inside(folder, context), arguments, target)
        image = self._required("image")
        if image and not is_image(image):
            raise Denied(f"{quoted(image)} is not the name of an image")
        if not image and "dockerComposeFile" in self.unread:
            raise Denied("it leaves the image to Docker Compose, whose files are not read")
        return image or None

    def variables(self, table: str) -> None:
        variables, earlier = self.taken.variables, dict(self.taken.variables)
        for name, value in self._table(table).items():
            with self._optional(key := f"{table}.{name}"):
                if _STEERING.fullmatch(name):
                    raise Denied("it would steer Claude Code, or what it loads or trusts")
                if value is None:
                    variables.pop(name, None)
                    continue
                text = self._fill(key, value, lambda each: earlier.get(each, f"${{{each}}}"))
                if len(text) > MAX_VALUE:
                    raise Denied(f"it is longer than {MAX_VALUE:,} characters")
                variables |= _VARIABLES.validate_python({name: text})

    def bound_repeats(self) -> None:
        copies: dict[str, int] = {}
        for name, text in list(self.taken.variables.items()):
            count = sum(1 + copies.get(each, 0) for each in re.findall(r"\$\{?(\w+)", text))
            if count + sum(copies.values()) > MAX_REPEATS:
                del self.taken.variables[name]
                self.taken.left_out[name] = "the variables repeat each other too often"
            else:
                copies[name] = count

    def commands(self, stage: str) -> list[str]:
        given, found = self.unread.pop(stage, None), []
        named = given.items() if isinstance(given, dict) else [("", given)]
        for name, command in named:
            with self._optional(key := f"{stage}.{name}" if name else stage):
                if isinstance(command, list):
                    words = [self._fill(key, w, '"${{{}}}"'.format, shlex.quote) for w in command]
                    found.append(" ".join(word or "''" for word in words))
                elif isinstance(command, str):
                    found.append(self._fill(key, command, "${{{}}}".format))
                elif command is not None:
                    raise Denied("a command is a string or an array")
        return [command for command in found if command.strip()]

    def ports(self, key: str) -> None:
        given, ports = self.unread.pop(key, None) or [], self.taken.ports
        for entry in given if isinstance(given, list) else [given]:
            with self._optional(f"{key} {entry}"):
                if not (found := _PORTS[key].fullmatch(str(entry).strip())):
                    raise Denied("it is not a TCP port of the sandbox itself")
                if (port := _PORT.validate_python(int(found[1]))) not in ports:
                    if len(ports) == MAX_PORTS:
                        raise Denied(f"only {MAX_PORTS} ports are taken")
                    ports.append(port)

    def _table(self, key: str) -> dict[str, Any]:
        if isinstance(table := self.unread.pop(key, None) or {}, dict):
            return table
        self.taken.left_out[key] = "it is not an object"
        return {}

    def _required(self, key: str) -> str:
        """Text without which another image would be built. Empty if it is not given."""
        try:
            return self._fill(key, self.unread.pop(key, None) or "").strip()
        except (Denied, ValidationError) as error:
            raise Denied(f"{key} cannot be used: {_reason(error)}") from None

    @contextmanager
    def _optional(self, key: str) -> Iterator[None]:
        try:
            yield
        except (Denied, ValidationError) as error:
            self.taken.left_out[key] = _reason(error)

    def _fill(
        self,
        key: str,
        value: object,
        variable: Callable[[str], str] | None = None,
        literal: Callable[[str], str] = str,
    ) -> str:
        """`variable` writes a reference to one of the sandbox's own, and `literal` all the rest."""
        text = _USUAL_FOLDER.sub(WORKSPACE, _TEXT.validate_python(value))
        pieces, end = [], 0
        for found in _REFERENCE.finditer(text):
            before, end = text[end : found.start()], found.end()
            pieces.append(before and literal(before))
            match found.groups():
                case "containerWorkspaceFolder", _, _:
                    pieces.append(WORKSPACE)
                case "containerWorkspaceFolderBasename" | "localWorkspaceFolderBasename", _, _:
                    pieces.append(posixpath.basename(WORKSPACE))
                case "containerEnv", str(name), None if variable and name.isidentifier():
                    pieces.append(variable(name))
                case "containerEnv", _, _:
                    raise Denied(f"{found[0]} cannot be filled in here")
                case "localEnv" | "env", name, str(default):
                    self.taken.left_out[f"the host's {name} in {key}"] = "its default is used"
                    pieces.append(literal(default))
                case _:
                    raise Denied(f"{found[0]} is never filled in from the host")
        return "".join([*pieces, text[end:] and literal(text[end:])])


def is_image(name: str) -> bool:
    """It becomes part of an address on the engine."""
    return len(name) < 512 and ".." not in name and bool(_IMAGE.fullmatch(name))


def _inside(folder: str, path: str) -> str:
    whole = posixpath.normpath(posixpath.join(folder, path.replace("\\", "/")))
    if whole.partition("/")[0] in ("", ".."):
        raise Denied(f"the build's path {quoted(path)} leaves the workspace")
    return "" if whole == "." else whole


def _reason(error: Denied | ValidationError) -> str:
    if isinstance(error, Denied):
        return str(error)
    first = error.errors()[0]
    return str(first.get("ctx", {}).get("error") or "it is not a value that fits there")
