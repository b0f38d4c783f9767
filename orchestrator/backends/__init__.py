"""Back ends: where containers run.

Each is a folder here whose backend.py sets `BACKEND` to its subclass of `Backend`. Its name among
the values of the `backend` setting registers it, and only the one that is chosen is imported.
"""

import importlib
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from orchestrator.backends.base import Backend, Container, Launch
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation.wanted import Wanted
from orchestrator.layout import KIT_PYTHON


def chosen(config: SandboxConfig) -> Backend:
    name = config.backend
    try:
        kind: type[Backend] = importlib.import_module(f"{__name__}.{name}.backend").BACKEND
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The {name.capitalize()} back end needs {error.name}. Install the [{name}] extra."
        ) from None
    return kind(config)


def wanted(config: SandboxConfig, what: Launch) -> Wanted:
    """All that a back end is told of a sandbox."""
    sandbox = Wanted(
        command=tuple(what.command),
        lifetime=what.lifetime,
        image=config.image,
        runtime=config.runtime,
        seccomp=config.seccomp,
        limits=config.limits,
        workspace_on_disk=config.workspace.storage == "disk" and not what.service,
        packages=tuple(sorted(set(config.environment.packages))),
    )
    if not (service := what.service):
        return sandbox
    sandbox = replace(sandbox, writable=tuple(dict.fromkeys(["/run", *service.writable])))
    if not service.image:
        return sandbox
    command = (*KIT_PYTHON, *what.command[1:])
    return replace(sandbox, command=command, plain_image=service.image, user=service.user)


def launch(config: SandboxConfig, what: Launch) -> AbstractAsyncContextManager[Container]:
    """A container for the length of a block. See `Backend.launch`."""
    return chosen(config).launch(wanted(config, what), what.layer)
