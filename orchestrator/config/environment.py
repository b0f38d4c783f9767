"""The `[environment]` section: what a project needs around its files."""

import posixpath
import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.base import GIB, Duration, Names, OneOrMore, Section, Size
from orchestrator.config.network import Host, NetworkRule, Port
from orchestrator.config.workspace import Glob

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_WAYS_OUT = re.compile(r"(?i:(HTTPS?|ALL)_PROXY)")
_FOR_THE_GATEWAY = re.compile(
    r"ANTHROPIC_(API_KEY|AUTH_TOKEN|BASE_URL|CUSTOM_HEADERS)|CLAUDE_CODE_(OAUTH_TOKEN|USE_\w+)"
)


def _variable(name: str) -> str:
    if not _VARIABLE.fullmatch(name):
        raise ValueError("a variable's name holds only letters, digits and underscores")
    return name


def _not_the_sandboxes_own(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if _FOR_THE_GATEWAY.fullmatch(name):
            raise ValueError(f"{name} stays on the host; set it there, or in [gateway]")
        if _WAYS_OUT.fullmatch(name):
            raise ValueError(f"{name} is the sandbox's own; the host's is used on the way out")
        if name in ("HOME", "CLAUDE_CONFIG_DIR"):
            raise ValueError(f"{name} is the sandbox's own, and cannot be moved")
    return variables


def _as_typed(value: object) -> object:
    """People leave the quotes off `true` and `1`. Of 3.10, TOML would hand us only 3.1."""
    if isinstance(value, float):
        raise ValueError("put a number with a point in quotes")
    return str(value).lower() if isinstance(value, int) else value


def _package(name: str) -> str:
    # As Debian's policy has it, so it can be neither an option of apt's nor a file.
    if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](:[a-z0-9]+)?(=[\w.+~:-]+)?", name):
        raise ValueError(f'{name!r} is not a Debian package; list each like "libpq-dev"')
    return name


def _words(value: object) -> object:
    return ["/bin/sh", "-c", value] if isinstance(value, str) else value


def _folder(path: str) -> str:
    path = posixpath.normpath(path)
    if not re.fullmatch(r"(/[\w.@+-]+)+", path) or path.split("/")[1] in ("proc", "sys", "dev"):
        raise ValueError('give a folder by its whole path, such as "/var/lib/redis"')
    return path


Text = Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(_as_typed)]
VariableName = Annotated[str, AfterValidator(_variable)]
AnyVariables = dict[VariableName, Text]
Variables = Annotated[AnyVariables, AfterValidator(_not_the_sandboxes_own)]
Package = Annotated[str, AfterValidator(_package)]


class SetupStep(Section):
    """A command that runs once, in a sandbox of its own. Later runs start from what it leaves."""

    run: Text = Field(min_length=1)
    """A shell command. It starts in /workspace, with what the earlier steps left."""
    inputs: Annotated[tuple[Glob, ...], OneOrMore] = ()
    """Globs of the only files of the project that it sees. If one changes, it runs again."""
    allow: Annotated[tuple[Host, ...], Names] = ()
    """The hosts that this step alone can reach, written as in `network.allow`."""
    rules: tuple[NetworkRule, ...] = ()
    """As `network.rules`, for this step alone: a package index with its credential, say."""
    variables: Variables = Field(default_factory=dict)
    """For this step alone, on top of `environment.variables`."""


class Service(Section):
    """A server in a sandbox of its own, which the run sees at localhost."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")
    """What its log is called."""
    port: Port
    """Where it listens, and where the run finds it."""
    image: str | None = Field(default=None, min_length=1)
    """Any image, as it is. Unset: the run's own, with `environment.packages`."""
    command: Annotated[tuple[Text, ...], BeforeValidator(_words)] = ()
    """Its arguments, or one shell command. As in Docker, they follow the image's entry point."""
    entrypoint: Annotated[tuple[Text, ...], OneOrMore] | None = None
    """In place of the image's entry point. Kubernetes cannot read an image's own."""
    variables: AnyVariables = Field(default_factory=dict)
    """On top of the image's own. `environment.variables` do not reach a service."""
    user: Text | None = None
    """A user of `image`, by name or id. Unset: the image's own or, if that is root, id 1000."""
    writable: Annotated[tuple[Annotated[str, AfterValidator(_folder)], ...], OneOrMore] = ()
    """Empty folders in memory, besides /tmp, /run, the home folder and the image's volumes."""
    start_timeout: Duration = 60
    """How long it may take to accept a connection."""

    @model_validator(mode="after")
    def _runs_something(self) -> Self:
        if not (self.image or self.command or self.entrypoint):
            raise ValueError("give it a command, an image or both")
        if self.user and not self.image:
            raise ValueError("the run's own image has one user; leave `user` out")
        return self


class Environment(Section):
    """What a project needs around its files."""

    packages: Annotated[tuple[Package, ...], Names] = ()
    """Debian packages to add to the image. That is done once."""
    variables: Variables = Field(default_factory=dict)
    """For set-up, the agent, commands and checks. `$NAME` is the sandbox's own value of NAME."""
    run_variables: Variables = Field(default_factory=dict)
    """As `variables`, which win, but not for set-up. So a change here installs nothing."""
    setup: tuple[SetupStep, ...] = ()
    """Steps that run once, in order."""
    services: tuple[Service, ...] = ()
    """Servers that start with each run and end with it."""
    cache_size: Size = 20 * GIB
    """What the host keeps of all set-up. Past it, what was used longest ago goes."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [service.name for service in self.services]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two services are called {twice[0]}")
        return self
