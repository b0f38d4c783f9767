"""Describes the settings from their own models: as a commented file, and as a JSON Schema."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from orchestrator.config.base import in_units
from orchestrator.config.root import SandboxConfig

# For the settings that have no default to show.
_EXAMPLES: dict[str, Any] = {
    "runtime": "runsc",
    "image": "registry.example.com/agent:1",
    "limits.host_memory": "1g",
    "gateway.base_url": "https://llm.example.com",
    "budget.run_usd": 5,
    "budget.user_usd_per_day": 20,
    "budget.user_usd_per_month": 200,
    "budget.tenant_usd_per_day": 200,
    "budget.tenant_usd_per_month": 2000,
    "budget.group": "nightly",
    "budget.group_usd": 50,
    "policy.pdp_url": "https://policy.example.com/decide",
    "records.url": "postgresql://orchestrator@db.example.com/runs",
    "kubernetes.context": "agents",
    "kubernetes.seccomp_profile": "orchestrator/default.json",
}
_TABLES = {
    "gateway.credential": '{ command = ["vault-key", "anthropic"], refresh = "5m" }',
    "gateway.headers": '{ anthropic-workspace-id = "wrkspc_01" }',
    "budget.prices": "{ my-model = { input = 3, output = 15 } }",
    "network.rules": '[{ host = "git.example.com", methods = ["GET"], paths = ["/acme/*"] }]',
    "policy.rules": '[{ tool = "Bash", match = { command = "git push*" }, decision = "ask" }]',
    "policy.pdp_auth": '{ env = "POLICY_TOKEN" }',
}


@dataclass(frozen=True)
class Setting:
    key: str
    """With its section: `limits.memory`."""
    description: str
    default: str | None
    """In TOML. None if it is unset, or must be given."""
    parts: "list[Setting]"
    """The keys of its table, or of each of its tables."""


def settings(model: type[BaseModel] = SandboxConfig, prefix: str = "") -> Iterator[Setting]:
    for name, field in model.model_fields.items():
        key = prefix + name
        if isinstance(field.default, BaseModel):
            yield from settings(type(field.default), f"{key}.")
            continue
        options = get_args(field.annotation) if get_origin(field.annotation) else ()
        tables = [
            each for each in options if isinstance(each, type) and issubclass(each, BaseModel)
        ]
        parts = [part for table in tables for part in settings(table, f"{key}.")]
        yield Setting(key, " ".join((field.description or "").split()), _default(field), parts)


def template() -> str:
    """A config file that changes nothing until a line is uncommented."""
    lines = [
        "# Settings for sandbox-orchestrator. Each line shows the default or, if there is none, an",
        "# example. `orchestrator init --schema` prints a JSON Schema for your editor.",
    ]
    current = ""
    for setting in settings():
        section, _, name = setting.key.rpartition(".")
        if section != current:
            lines += ["", f"[{section}]"]
            current = section
        value = _TABLES.get(setting.key) or setting.default or json.dumps(_EXAMPLES[setting.key])
        comment = textwrap.wrap(setting.description, 97)
        lines += ["", *(f"## {line}" for line in comment), f"# {name} = {value}"]
    return "\n".join(lines).replace("# version = ", "version = ") + "\n"


def schema() -> str:
    described = SandboxConfig.model_json_schema()
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | described, indent=2) + "\n"


def _default(field: FieldInfo) -> str | None:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if value is None:
        return None
    return json.dumps(in_units(value, field))
