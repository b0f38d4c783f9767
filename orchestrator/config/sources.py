"""Reads settings from files and variables. Never from the current folder: it may be hostile."""

import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from orchestrator.config.base import MIB, settings_of
from orchestrator.config.paths import user_config_file
from orchestrator.config.spelling import items, nearest, warn
from orchestrator.errors import ConfigError

MAX_FILE_BYTES = 1 * MIB  # room for some 10,000 rules
_PREFIX = "ORCHESTRATOR_"
_PATHS = (("task", "mcp_config"), ("recording", "record"), ("recording", "replay"))

Model = TypeVar("Model", bound=BaseModel)
Settings = dict[str, Any]


def load(
    model: type[Model],
    path: str | os.PathLike[str] | None,
    overrides: Settings,
    inherited: Settings | None = None,
) -> Model:
    """`inherited` is weaker than all but the user's own file."""
    layers = [*_users_own(), ("the settings of the run that is resumed", inherited or {})]
    if named := path or os.environ.get("ORCHESTRATOR_CONFIG"):
        layers.append((str(file := Path(named).expanduser()), _read(file)))
    return _validated(model, [*layers, *_variables(model), ("settings", overrides)])


def any_given(path: str | os.PathLike[str] | None) -> bool:
    """Whether `load` may have a file or a variable to read."""
    variables = {name for name in os.environ if name.startswith(_PREFIX)} - {"ORCHESTRATOR_HOME"}
    return bool(path or variables or user_config_file().exists())


def usual(model: type[Model]) -> Model:
    """From the user's own file alone. If that is not whole by itself, the defaults."""
    with suppress(ConfigError):
        return _validated(model, [*_users_own(), ("settings", {})])
    return model()


def nested(key: str, value: Any) -> Settings:
    """`limits.memory` as a table in a table."""
    section, _, rest = key.partition(".")
    return {section: nested(rest, value) if rest else value}


def _users_own() -> list[tuple[str, Settings]]:
    return [(str(file), _read(file))] if (file := user_config_file()).exists() else []


def _validated(model: type[Model], layers: list[tuple[str, Settings]]) -> Model:
    try:
        return model.model_validate(reduce(merge, (settings for _, settings in layers)))
    except ValidationError as error:
        raise ConfigError(f"{_blame(model, layers, error)}: {explain(error)}") from None


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, each behind the key that it is about."""
    findings = []
    for found in error.errors():
        key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in found["loc"])
        message = found["msg"].removeprefix("Value error, ")
        if found["type"] == "tuple_type" and isinstance(found["input"], dict):
            message = f"this is a list, so head each of its tables [[{key.lstrip('.')}]]"
        findings.append(f"{key.lstrip('.')}: {message}" if key else message)
    return "; ".join(findings)


def _read(file: Path) -> Settings:
    try:
        with file.open("rb") as handle:
            data = handle.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than the 1 MiB that a config file may be.")
        text = data.decode("utf-8-sig")
        return _with_whole_paths(tomllib.loads(text), file.absolute().parent)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config file {file}: {error.strerror}. `orchestrator init` writes one."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.{_look_alike(text, error)}") from None


def _with_whole_paths(settings: Settings, folder: Path) -> Settings:
    for section, name in _PATHS:
        if isinstance(table := settings.get(section), dict) and isinstance(table.get(name), str):
            table[name] = folder / os.path.expanduser(table[name])
    return settings


def _look_alike(text: str, error: Exception) -> str:
    """Pasted text brings curly quotes and no-break spaces, which the eye takes for plain ones."""
    if "Unescaped '\\'" in str(error):
        return " Put text with backslashes in 'single quotes'."
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            return f" The character there is {unicodedata.name(character, 'not ASCII')}."
    return ""


def _variables(model: type[BaseModel]) -> Iterator[tuple[str, Settings]]:
    """`ORCHESTRATOR_LIMITS_MEMORY` sets `limits.memory`."""
    known = {key.replace(".", "_").upper(): (key, field) for key, field in settings_of(model)}
    for name in os.environ:
        rest = name.removeprefix(_PREFIX)
        if name != rest and rest not in known and (near := nearest(rest, known, 0.9)):
            warn(f"The variable {name} sets nothing. Did you mean {_PREFIX}{near}?")
    for name, (key, field) in known.items():
        if text := os.environ.get(_PREFIX + name):
            value: Any = _list(text) if get_origin(field.annotation) is tuple else text
            yield _PREFIX + name, nested(key, value)


def _list(text: str) -> object:
    """A JSON array, or items with commas between them."""
    with suppress(ValueError):
        if re.match(r'\s*\[\s*["{]', text):
            return json.loads(text)
    return items(text)


def merge(weaker: Settings, stronger: Settings) -> Settings:
    """Tables merge key by key. Any other value, a list too, is replaced whole."""
    merged = dict(weaker)
    for key, value in stronger.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _blame(
    model: type[BaseModel], layers: list[tuple[str, Settings]], error: ValidationError
) -> str:
    """Name the layer that brought in the first of the errors."""
    first = error.errors(include_input=False, include_context=False)[0]
    merged: Settings = {}
    for name, settings in layers[:-1]:
        merged = merge(merged, settings)
        try:
            model.model_validate(merged)
        except ValidationError as earlier:
            if first in earlier.errors(include_input=False, include_context=False):
                return name
    return layers[-1][0]
