"""The settings that were particular to a run, kept in its folder for the run that resumes it.

They are a copy, not the name of a file: that may be in the workspace, and have changed on `apply`.
What came from the user's own config file is left out, so that a change there still takes effect.
"""

import hashlib
import logging
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from orchestrator.config import SandboxConfig, sources
from orchestrator.config.base import settings_of
from orchestrator.config.budget import BATCH_GROUP
from orchestrator.config.sources import Settings, merge, nested
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.records.runs import RunRecord
from orchestrator.store import versioned
from orchestrator.text import some

log = logging.getLogger(__name__)

_FILE = "settings.json"
_KEYS = [key for key, _ in settings_of(SandboxConfig)]
# These say where sandboxes, records and the model are.
_OF_THE_HOST = ("version", "backend", "gateway.", "records.", "kubernetes.")


def keep(run_folder: Path, config: SandboxConfig, redactor: Redactor) -> None:
    """Blocks."""
    usual = sources.usual(SandboxConfig)
    found = _particular(config, usual)
    secrets = _take_secrets(found, redactor)
    if found.keys() & {"network.allow", "network.rules"}:  # which need the mode beside them
        found["network.mode"] = config.network.mode
    if found or secrets:
        record = {
            "settings": found,
            "secrets": secrets,
            "own_hosts": usual.network.allow,
            "mcp_sha256": _digest(found.get("task.mcp_config")),
        }
        versioned.write(run_folder / _FILE, record)


def of(run: RunRecord) -> Settings:
    """Blocks."""
    if not (record := versioned.read(run.folder / _FILE)):
        return {}
    if not run.ours:  # a setting can name a command to run on this host
        log.warning("Run %s is from another host, so name its settings with --config.", run.id)
        return {}
    found = dict(record["settings"])
    if secrets := record["secrets"]:
        log.warning("Secrets are never stored, so give these again: %s.", some(secrets))
    if _digest(found.get("task.mcp_config")) != record["mcp_sha256"]:
        file = found.pop("task.mcp_config")
        log.warning("%s has changed. Read it, and name it again with --mcp-config.", some([file]))
    if hosts := found.get("network.allow"):
        revoked = {*record["own_hosts"]} - {*sources.usual(SandboxConfig).network.allow}
        found["network.allow"] = [host for host in hosts if host not in revoked]
    return reduce(merge, (nested(key, value) for key, value in found.items()), {})


def had_environment(run: RunRecord) -> bool:
    """Blocks."""
    record = versioned.read(run.folder / _FILE) or {"settings": {}}
    return any(key.startswith("environment.") for key in record["settings"])


def _particular(config: SandboxConfig, usual: SandboxConfig) -> dict[str, Any]:
    """By whole key. A default that nobody chose must not undo the user's own, stricter setting."""
    chosen = config.model_dump(mode="json", exclude_unset=True)
    theirs = usual.model_dump(mode="json")
    in_batch = (config.budget.group or "").startswith(BATCH_GROUP)
    passed_over = _OF_THE_HOST + ("budget.group",) * in_batch
    found = {key: _at(chosen, key) for key in _KEYS if not key.startswith(passed_over)}
    if config.policy.redact.values != usual.policy.redact.values:  # their dumps are all alike
        theirs = merge(theirs, nested("policy.redact.values", None))
    return {key: value for key, value in found.items() if value not in (None, _at(theirs, key))}


def _take_secrets(found: dict[str, Any], redactor: Redactor) -> list[str]:
    """Remove them, and return their names."""
    names = ["policy.redact.values"] if found.pop("policy.redact.values", None) else []
    for name, value in dict(variables := found.get("environment.variables", {})).items():
        if redactor.redact(value) != value:
            del variables[name]
            names.append(name)
    for key, value in dict(found).items():
        if key.startswith(("environment.", "task.")) and redactor.redact(value) != value:
            del found[key]
            names.append(key)
    return names


def _at(settings: Settings, key: str) -> Any:
    *sections, name = key.split(".")
    return reduce(lambda table, section: table.get(section, {}), sections, settings).get(name)


def _digest(file: str | None) -> str | None:
    with suppress(OSError):
        if file and Path(file).is_file():
            return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return None
