"""Where things live on the host."""

from pathlib import Path

import platformdirs

from orchestrator.errors import ConfigError
from orchestrator.state_folder import APP, state_folder

_PACKAGE = Path(__file__).parents[1]


def home() -> Path:
    """The folder for runs and keys, made on first use so that only its owner can enter it."""
    folder = state_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot make the state folder {folder}: {error.strerror}. Set ORCHESTRATOR_HOME."
        ) from None
    return folder


def runs_folder() -> Path:
    return home() / "runs"


def user_config_file() -> Path:
    return platformdirs.user_config_path(APP) / "config.toml"


def shipped(name: str) -> Path:
    """A top-level folder of the project, such as `seccomp`, in a wheel or in a checkout."""
    in_wheel = _PACKAGE / "_data" / name
    return in_wheel if in_wheel.exists() else _PACKAGE.parent / name
