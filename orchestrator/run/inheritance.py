"""The settings that were particular to a run, kept in its folder for the run that resumes it.

They are a copy, not the name of a file: that may be in the workspace, and have changed on `apply`.
What came from the user's own config file is left out, so that a change there still takes effect.
"""

import logging
from functools import reduce
from operator import getitem
from pathlib import Path

from orchestrator.config import SandboxConfig
from orchestrator.config.base import settings_of
from orchestrator.config.sources import Settings, merge, nested
from orchestrator.records.runs import RunRecord
from orchestrator.store import versioned

log = logging.getLogger(__name__)

_FILE = "settings.json"
# The rest say where sandboxes, records and the model are, or are secrets.
_OF_THE_HOST = ("version", "backend", "gateway.", "records.", "kubernetes.", "policy.redact.values")


def particular(config: SandboxConfig, usual: SandboxConfig) -> Settings:
    ours, theirs = (each.model_dump(mode="json") for each in (config, usual))
    found: Settings = {}
    for key, _ in settings_of(SandboxConfig):
        value, other = (reduce(getitem, key.split("."), each) for each in (ours, theirs))
        if value != other and not key.startswith(_OF_THE_HOST):
            found = merge(found, nested(key, value))
    if found.get("network", {}).keys() & {"allow", "rules"}:  # which need the mode beside them
        found["network"]["mode"] = config.network.mode
    return found


def keep(run_folder: Path, config: SandboxConfig, usual: SandboxConfig) -> None:
    """Blocks."""
    if settings := particular(config, usual):
        secrets = config.policy.redact.values != usual.policy.redact.values
        versioned.write(run_folder / _FILE, {"settings": settings, "had_secrets": secrets})


def of(run: RunRecord) -> Settings:
    """Blocks."""
    record = versioned.read(run.folder / _FILE) or {"settings": {}, "had_secrets": False}
    if record["settings"] and not run.ours:  # a setting can name a command to run on this host
        log.warning("Run %s is from another host, so name its settings with --config.", run.id)
        return {}
    if record["had_secrets"]:
        log.warning("Run %s had policy.redact.values, which are never stored.", run.id)
    return dict(record["settings"])
