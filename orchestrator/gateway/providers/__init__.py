"""The provider seam: all that differs between the places that serve Claude.

Above it every request is a Messages request and every reply is Messages events, so screening, caps
and audit are written once. A provider opens no connection to the model and decides nothing about a
body. To add one, write its file, name it in PROVIDERS, and give tests/gateway/test_providers.py a
stand-in for it.
"""

from collections import ChainMap
from collections.abc import Callable
from typing import Protocol

from orchestrator.config.gateway import GatewaySettings
from orchestrator.gateway.providers.anthropic import Anthropic
from orchestrator.guard.model.known import Json
from orchestrator.guard.model.routes import ModelRoute
from orchestrator.guard.model.screen import Screened

_Headers = list[tuple[bytes, bytes]]


class ReplyDecoder(Protocol):
    """Reads one reply in bounded memory. What it cannot read, it skips."""

    def feed(self, chunk: bytes) -> list[Json]:
        """The Messages events that this piece of a stream completes."""

    def end(self) -> Json | None:
        """The message, count or error as the Messages API has it, or None after a stream."""


class Provider(Protocol):
    def __init__(
        self,
        settings: GatewaySettings,
        variables: ChainMap[str, str],
        conceal: Callable[[str], None],
    ) -> None:
        """`variables` are the program's over the host's. Each secret is concealed before use."""

    @staticmethod
    def environment(port: int) -> dict[str, str]:
        """The variables that send the binary to the gateway in this provider's mode. No secret."""

    def route(self, method: str, target: str) -> ModelRoute:
        """What the binary asks for with this line. Raises Denied for the rest of the API."""

    def as_messages(self, target: str, body: bytes) -> bytes:
        """The binary's request as a Messages body, which is yet to be screened."""

    @property
    def base_url(self) -> str:
        """Where every request goes. The container has no say in it."""

    def outgoing(
        self, route: ModelRoute, headers: _Headers, request: Screened
    ) -> tuple[str, _Headers, bytes]:
        """The path after `base_url`, the headers and the body that ask the provider for this."""

    @property
    def credential_name(self) -> str:
        """The setting or variable to check after a 401."""

    async def sign(self, url: str, body: bytes) -> dict[str, str]:
        """The headers that prove who posts this. Raises ConfigError if there is no credential."""

    def rejected(self) -> None:
        """The provider answered 401, so get the credential anew for the next signature."""

    def decoder(self, content_type: str) -> ReplyDecoder:
        """For a reply of this type."""


PROVIDERS: dict[str, type[Provider]] = {
    "anthropic": Anthropic,
}
IN_USE = "anthropic"


def in_use() -> type[Provider]:
    return PROVIDERS[IN_USE]
