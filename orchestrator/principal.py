"""Whom a run is for. The host binds it, and nothing in the container can change it.

`Principal.local` asks the system who is logged in, so guard/ does not import this file. It takes
a principal as plain data.
"""

import getpass
import os
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError

from orchestrator.errors import ConfigError


def _printable(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("it holds a control character, or starts or ends with a space")
    return name


Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]


class Principal(BaseModel):
    """A user, as your program has authenticated them. Rules, budgets and records name it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    user: Name
    tenant: Name | None = None
    attributes: dict[str, JsonValue] = Field(default_factory=dict)

    @classmethod
    def local(cls, user: str | None = None, tenant: str | None = None) -> Self:
        """The given user, or else whoever is logged in."""
        try:
            return cls(user=user or _login(), tenant=tenant or None)
        except ValidationError as error:
            faults = "; ".join(
                f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}"
                for fault in error.errors()
            )
            raise ConfigError(f"That is not a usable name. {faults}.") from None

    def __hash__(self) -> int:
        return hash((self.user, self.tenant))

    def __str__(self) -> str:
        return f"{self.user} ({self.tenant})" if self.tenant else self.user


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # CI containers often run as a uid that has no name
        return f"uid-{os.getuid()}"
