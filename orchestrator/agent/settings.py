"""Translates Claude Code's settings, whether they come as JSON, as a file or in a request."""

import json
import re
from pathlib import Path

from orchestrator.agent import variables
from orchestrator.agent.messages import Json, table
from orchestrator.agent.paths import Paths
from orchestrator.errors import ConfigError
from orchestrator.guard.gate.permissions import BEHAVIOURS

# The check would call Anthropic's site directly. The proxy's allowlist stands in its place.
DEFAULTS = {"skipWebFetchPreflight": True}


def from_argument(value: str, paths: Paths) -> Json:
    file = None if _is_json(value) else value
    return translate(json_or_file(value, "settings", paths), paths, file)


def translate(settings: Json, paths: Paths, file: str | None = None) -> Json:
    settings = dict(settings)
    if table(settings.get("sandbox")).get("enabled"):
        raise ConfigError(
            "sandbox: Claude Code's own sandbox needs namespaces, which the container forbids. "
            "Remove the option, and use network.allow for the hosts that it allowed."
        )
    if settings.get("apiKeyHelper"):
        raise ConfigError("settings: apiKeyHelper would run inside. Use gateway.credential.")
    if environment := table(settings.get("env")):
        if held := environment.keys() & variables.FOR_GATEWAY:
            raise ConfigError(f"settings: {min(held)} must stay on the host. Move it to env.")
        settings["env"] = variables.for_container(environment)
    if permissions := table(settings.get("permissions")):
        source = paths.find(file, "settings") if file else None
        settings["permissions"] = _permissions(permissions, paths, source)
    return settings


def json_or_file(value: str, option: str, paths: Paths) -> Json:
    try:
        parsed = json.loads(value if _is_json(value) else paths.read(value, option))
    except ValueError as error:
        raise ConfigError(f"{option} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{option} must hold a JSON object.")
    return parsed


def _permissions(permissions: Json, paths: Paths, file: Path | None) -> Json:
    inside = dict(permissions)
    for key in permissions.keys() & {*BEHAVIOURS, "additionalDirectories"}:
        texts = permissions[key]
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"settings: permissions.{key} must be a list of strings.")
        if key in BEHAVIOURS:
            inside[key] = [paths.in_rules(_anchored(rule, file)) for rule in texts]
        else:
            inside[key] = [_folder(text, paths, file) for text in texts]
    return inside


def _folder(text: str, paths: Paths, file: Path | None) -> str:
    # The workspace is untrusted, and a file there must not choose what the host hands over.
    if file and paths.in_workspace(file) and not paths.has(paths.find(text, "settings")):
        raise ConfigError(
            f"settings: {file} is part of the workspace, so it cannot add the host's folder "
            f"{text!r}. If the agent should have that folder, name it in add_dirs."
        )
    return paths.bring(text, "settings")


def _anchored(rule: str, file: Path | None) -> str:
    """In a settings file, `Edit(/path)` starts at that file's folder."""
    if file and re.match(r"(Read|Edit)\(/(?!/)", rule):
        return rule.replace("(", f"(/{file.parent}", 1)
    return rule


def _is_json(value: str) -> bool:
    return value.lstrip().startswith("{")
