"""The headers that the host adds to model requests, and which parts of them are secret. No I/O."""

import re
from collections.abc import Mapping

from orchestrator.config.gateway import checked_header
from orchestrator.egress.http import Headers
from orchestrator.errors import ConfigError

VARIABLE = "ANTHROPIC_CUSTOM_HEADERS"

_BETA = "anthropic-beta"
_CREDENTIAL = re.compile(r"auth|cookie|credential|jwt|key|passw|secret|signature|token")
_ESCAPED_NEWLINE = re.compile(r"\\n[\w-]+:")


def from_variable(text: str) -> dict[str, str]:
    """Read `Name: value` lines. An error quotes nothing from them, as any part may be a secret."""
    headers: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        name, colon, value = line.partition(":")
        try:
            if _ESCAPED_NEWLINE.search(value):
                raise ValueError(r"it has \n in place of a line break; in a shell, write $'A\nB'")
            if colon:
                headers.update([checked_header(name, value)])
            elif line.strip():
                raise ValueError("write each header as Name: value, on a line of its own")
        except ValueError as problem:
            raise ConfigError(f"{VARIABLE}, line {number}: {problem}.") from None
    return headers


def secrets(headers: Mapping[str, str], *, credentials_only: bool = False) -> set[str]:
    """The values, and the token alone of one such as `Bearer TOKEN`."""
    found = set()
    for name, value in headers.items():
        if _CREDENTIAL.search(name):
            found |= {value, value.rpartition(" ")[2]}
        elif name != _BETA and not credentials_only:
            found.add(value)
    return found


def added(sent: Headers, *layers: Mapping[str, str]) -> Headers:
    """`sent` with each layer over it in turn. A header replaces its namesakes; betas add up."""
    for layer in layers:
        for name, value in layer.items():
            key = name.encode()
            betas = [old for other, old in sent if other == key] if name == _BETA else []
            sent = [header for header in sent if header[0] != key]
            sent.append((key, b",".join([*betas, value.encode()])))
    return sent
