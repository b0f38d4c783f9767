"""Anthropic's API, and any gateway that speaks the Messages API as it does."""

import json
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.config.gateway import GatewaySettings, ModelCredential
from orchestrator.egress.credentials import Credential
from orchestrator.errors import ConfigError
from orchestrator.guard.model import routes
from orchestrator.guard.model.known import Json
from orchestrator.guard.model.screen import Screened

ADDRESS = "https://api.anthropic.com"
MAX_UNREAD = 16 * 2**20  # one event or one whole reply; only a fetched file comes near it

_USUAL_SOURCES = (  # in the order in which Claude Code tries them
    ModelCredential(env="ANTHROPIC_AUTH_TOKEN", kind="bearer"),
    ModelCredential(env="ANTHROPIC_API_KEY"),
)


@dataclass(repr=False)
class Anthropic:
    settings: GatewaySettings
    variables: ChainMap[str, str]
    conceal: Callable[[str], None]

    @staticmethod
    def environment(port: int) -> dict[str, str]:
        return routes.environment(port)

    def route(self, method: str, target: str) -> routes.ModelRoute:
        return routes.route(method, target)

    def as_messages(self, target: str, body: bytes) -> bytes:
        return body

    @property
    def base_url(self) -> str:
        chosen = self.settings.base_url or self.variables.get("ANTHROPIC_BASE_URL") or ADDRESS
        return chosen.rstrip("/")

    def outgoing(
        self, route: routes.ModelRoute, headers: list[tuple[bytes, bytes]], request: Screened
    ) -> tuple[str, list[tuple[bytes, bytes]], bytes]:
        path = routes.MESSAGES if route.generates else routes.COUNT_TOKENS
        return f"{path}?beta=true" if route.beta else path, headers, request.data

    @property
    def credential_name(self) -> str:
        return self._credential(self._source()).setting

    async def sign(self, url: str, body: bytes) -> dict[str, str]:
        source = self._source()
        secret = await self._credential(source).value()
        if source.kind == "bearer":
            return {"authorization": f"Bearer {secret}"}
        return {"x-api-key": secret}

    def rejected(self) -> None:
        self._credential(self._source()).rejected()

    def decoder(self, content_type: str) -> "MessagesDecoder":
        return MessagesDecoder(streamed=content_type.lower().startswith("text/event-stream"))

    def _source(self) -> ModelCredential:
        if self.settings.credential:
            return self.settings.credential
        for variables in (self.variables.maps[0], self.variables):
            for source in _USUAL_SOURCES:
                if variables.get(str(source.env)):
                    return source
        raise ConfigError(
            "There is no credential for the model. Set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN "
            "on the host, or gateway.credential in the config file."
        )

    def _credential(self, source: ModelCredential) -> Credential:
        name = "gateway.credential" if self.settings.credential else str(source.env)
        return Credential(source, name, self.conceal, self.variables)


class MessagesDecoder:
    """Server-sent events, or one JSON object.

    Not httpx2's reader of events, which takes over the reply: its bytes must pass on as they are.
    """

    def __init__(self, *, streamed: bool) -> None:
        self._streamed = streamed
        self._unread = bytearray()

    def feed(self, chunk: bytes) -> list[Json]:
        lines: list[bytearray] = []
        self._unread += chunk
        if self._streamed and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
        if len(self._unread) > MAX_UNREAD:
            self._unread = bytearray(b":")  # so the rest of it is neither an event nor JSON
        return [_object(line[5:]) for line in lines if line.startswith(b"data:")]

    def end(self) -> Json | None:
        if self._streamed:
            return None
        return {"content": []} if self._unread.startswith(b":") else _object(self._unread)


def _object(data: bytearray) -> Json:
    try:
        return value if isinstance(value := json.loads(data), dict) else {}
    except (ValueError, RecursionError):
        return {}
