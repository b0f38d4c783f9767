"""Where the state folder is. Every command asks at once, so this loads none of `config`."""

import os
from pathlib import Path

import platformdirs

APP = "orchestrator"


def state_folder() -> Path:
    """It may not exist. `config.paths.home` makes it."""
    chosen = os.environ.get("ORCHESTRATOR_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_state_path(APP)
