"""The `[[forges]]` tables: instances of GitHub and GitLab on which pull requests may be opened."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from orchestrator.config.base import Section
from orchestrator.config.credential import CredentialSource
from orchestrator.config.hosts import Target, address_of
from orchestrator.config.spelling import tidy

_ADDRESS = re.compile(r"(https?)://([^/@]+)((?:/[\w~-][\w.~-]*)*)/?", re.ASCII)


def web_address(text: str) -> str:
    """The one spelling of an address that a token may be sent to. Or ValueError."""
    if not (found := _ADDRESS.fullmatch(text)):
        raise ValueError("write https://HOST[:PORT][/PATH], with no user name, password or query")
    scheme, authority, path = found.groups()
    target = Target.parse(authority, usual_port := 443 if scheme == "https" else 80)
    address = address_of(target.host)
    if scheme == "http" and not (target.host == "localhost" or (address and address.is_loopback)):
        raise ValueError("plain http would show the token to the network; use https")
    return f"{scheme}://{target.host if target.port == usual_port else target}{path}"


WebAddress = Annotated[str, AfterValidator(lambda text: web_address(tidy(text)))]


class ForgeSettings(Section):
    """One instance of GitHub or GitLab."""

    url: WebAddress
    """Its front page, such as "https://git.example.com"."""
    kind: Literal["github", "gitlab"]
    """Which API it has."""
    api: WebAddress | None = None
    """Where its API is. Unset: the usual place, such as /api/v3 or /api/v4 under `url`."""
    credential: CredentialSource | None = None
    """Its token. Unset: a variable that belongs to it, or else git's credential helper."""
