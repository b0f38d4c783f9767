"""Sends one run's requests to the provider, with the host's credential and headers.

Each run has its own connections, so none waits for another's.
"""

import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import lru_cache

import httpx2

from orchestrator.config.gateway import GatewaySettings, ModelCredential
from orchestrator.egress.credentials import Credential
from orchestrator.egress.echo import Mask
from orchestrator.egress.http import Headers
from orchestrator.errors import ConfigError
from orchestrator.gateway import headers
from orchestrator.gateway.transport import proxy_login, transport_to

ANTHROPIC = "https://api.anthropic.com"
# A shorter key is a stand-in for a server that wants none, such as "test". Masking it would
# rewrite that word in the code that the model writes.
MIN_MASKED = 12

# A reply that is not streamed says nothing until it is done, and may take ten minutes.
_TIMEOUTS = {"connect": 30.0, "write": 120.0, "read": 15 * 60.0, "pool": None}
_USUAL_SOURCES = (  # in the order in which Claude Code tries them
    ModelCredential(env="ANTHROPIC_AUTH_TOKEN", kind="bearer"),
    ModelCredential(env="ANTHROPIC_API_KEY"),
)

_url = lru_cache(maxsize=64)(httpx2.URL)


async def prepare(settings: GatewaySettings) -> None:
    """Do ahead of any run what would slow the first one. Raises ConfigError as `check` would."""
    upstream = Upstream(settings, conceal=lambda secret: None)
    await upstream.check({})
    await upstream.aclose()


class Upstream:
    def __init__(self, settings: GatewaySettings, conceal: Callable[[str], None]) -> None:
        self._settings = settings
        self._conceal = conceal
        self._given: dict[str, str] = {}
        self._variables = ChainMap(self._given, os.environ)
        self._custom: dict[str, dict[str, str]] = {}  # by the variable's text, old ones too
        self._credentials: dict[ModelCredential, Credential] = {}
        self._transports: dict[str, httpx2.AsyncHTTPTransport] = {}
        self._proxy_logins: set[str] = set()

    async def check(self, variables: Mapping[str, str]) -> None:
        """Prefer `variables` to the host's from now on. Raise ConfigError if none would work."""
        self._custom_headers(ChainMap(dict(variables), self._variables))
        self._given.update(variables)
        await self._credential(self._source()).value()
        await self._transport(self.base_url)

    @property
    def credential_name(self) -> str:
        return "gateway.credential" if self._settings.credential else str(self._source().env)

    def mask(self, *, model_output: bool = False) -> Mask:
        """A header may hold a plain word, such as a project's name, that the model writes too."""
        used = {secret for each in self._credentials.values() for secret in each.used}
        for custom in self._custom.values():
            used |= headers.secrets(custom, credentials_only=model_output)
        used |= headers.secrets(self._settings.headers, credentials_only=True)
        long = {secret for secret in used if len(secret) >= MIN_MASKED}
        return Mask(map(str.encode, long if model_output else long | self._proxy_logins))

    async def post(self, target: str, sent: Headers, body: bytes) -> httpx2.Response:
        """Send a request and return once the reply's head is in. The caller closes the reply."""
        base_url, source = self.base_url, self._source()
        credential, transport = self._credential(source), await self._transport(base_url)
        custom = self._custom_headers(self._variables)

        async def send(secret: str) -> httpx2.Response:
            proof = {"x-api-key": secret}
            if source.kind == "bearer":
                proof = {"authorization": f"Bearer {secret}"}
            # Settings win over variables. Among variables a header wins, as in Anthropic's SDKs.
            layers = (custom, proof) if self._settings.credential else (proof, custom)
            request = httpx2.Request(
                "POST",
                _url(base_url + target),
                headers=headers.added(sent, *layers, self._settings.headers),
                content=body,
                extensions={"timeout": _TIMEOUTS},
            )
            return await transport.handle_async_request(request)

        reply = await send(secret := await credential.value())
        if reply.status_code != 401:
            return reply
        await reply.aread()  # which frees the connection, whatever happens next
        credential.rejected()
        fresh = await credential.value()
        return reply if fresh == secret else await send(fresh)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    @property
    def base_url(self) -> str:
        chosen = self._settings.base_url or self._variables.get("ANTHROPIC_BASE_URL") or ANTHROPIC
        return chosen.rstrip("/")

    @property
    def address(self) -> str:
        """The provider, to show to people. Some gateways have a secret in their path."""
        url = _url(self.base_url)
        return f"{url.scheme}://{url.netloc.decode()}"

    def _custom_headers(self, variables: Mapping[str, str]) -> dict[str, str]:
        text = variables.get(headers.VARIABLE, "")
        if text not in self._custom:
            custom = self._custom[text] = headers.from_variable(text)
            long = {secret for secret in headers.secrets(custom) if len(secret) >= MIN_MASKED}
            for secret in long | headers.secrets(custom, credentials_only=True):
                self._conceal(secret)
        return self._custom[text]

    def _source(self) -> ModelCredential:
        if self._settings.credential:
            return self._settings.credential
        for variables in (self._given, self._variables):
            for source in _USUAL_SOURCES:
                if variables.get(str(source.env)):
                    return source
        raise ConfigError(
            "There is no credential for the model. Set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN "
            "on the host, or gateway.credential in the config file."
        )

    def _credential(self, source: ModelCredential) -> Credential:
        new = Credential(source, self.credential_name, self._conceal, self._variables)
        return self._credentials.setdefault(source, new)

    async def _transport(self, base_url: str) -> httpx2.AsyncHTTPTransport:
        if base_url not in self._transports:
            self._proxy_logins |= proxy_login(base_url)
            new = await transport_to(base_url)
            self._transports.setdefault(base_url, new)
        return self._transports[base_url]
