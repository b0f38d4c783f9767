"""Sends one run's requests to the provider, through the host's proxy and with the host's headers.

It learns each secret that goes out, so that it can mask an echo. Each run has its own connections,
so none waits for another's.
"""

import base64
import os
import re
import ssl
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing, suppress
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import quote

import anyio
import httpcore2  # noqa: F401  (httpx2 would import it during the first request)
import httpx2

from orchestrator.config.gateway import checked_header
from orchestrator.config.root import SandboxConfig
from orchestrator.egress import trust
from orchestrator.egress.company import proxy_for
from orchestrator.egress.echo import Mask
from orchestrator.egress.http import Headers
from orchestrator.egress.login import Login
from orchestrator.egress.provider_choice import choose
from orchestrator.errors import ConfigError
from orchestrator.gateway import providers
from orchestrator.gateway.intake import Intake
from orchestrator.gateway.providers.base import Provider
from orchestrator.guard.model.routes import ModelRoute
from orchestrator.guard.model.screen import Screened
from orchestrator.script.tape import settings_for
from orchestrator.tasks import in_thread

# A shorter key is a stand-in for a server that wants none, such as "test". Masking it would
# rewrite that word in the code that the model writes.
MIN_MASKED = 12

# A reply that is not streamed says nothing until it is done, and may take ten minutes.
_TIMEOUTS = {"connect": 30.0, "write": 120.0, "read": 15 * 60.0, "pool": None}
_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=8, keepalive_expiry=30)
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

_CUSTOM, _BETA = "ANTHROPIC_CUSTOM_HEADERS", "anthropic-beta"
_CREDENTIAL = re.compile(r"auth|cookie|credential|jwt|key|passw|secret|signature|token")
_ESCAPED_NEWLINE = re.compile(r"\\n[\w-]+:")

_url = lru_cache(maxsize=64)(httpx2.URL)


async def prepare(
    config: SandboxConfig,
    variables: Mapping[str, str] | None = None,
    workspaces: Collection[Path | None] = (),
    *,
    wait: bool = True,
) -> None:
    """Do ahead of any run what would slow the first one. Raises ConfigError as `check` would."""
    async with aclosing(Upstream(config, lambda secret: None, workspaces)) as upstream:
        await upstream.check(variables or {}, wait=wait)


class Upstream:
    def __init__(
        self,
        config: SandboxConfig,
        conceal: Callable[[str], None],
        workspaces: Collection[Path | None] = (),
    ) -> None:
        self._config, self._settings, self._conceal = config, config.gateway, conceal
        self._workspaces = workspaces
        self._program: dict[str, str] = {}
        self._provider: Provider | None = None  # a run that asks no model needs none
        self._in_use: str | None = None
        self._transports: dict[str, httpx2.AsyncHTTPTransport] = {}
        self._secrets: set[str] = set()  # old ones too, which a server may still echo
        # Such as a project's name in a header: a plain word, which the model may write too.
        self._private: set[str] = set()
        for secret in _credentials_in(self._settings.headers):
            if len(secret) >= MIN_MASKED:
                self._learn(secret)

    @property
    def provider(self) -> Provider:
        self._provider = self._provider or self._provider_for(self._program)
        return self._provider

    async def check(self, variables: Mapping[str, str], *, wait: bool = True) -> None:
        """Prefer `variables` to the host's from now on. Raise ConfigError if none would work.

        Unless it is to `wait`, the fetch of a login is only begun, and a later check tells its end.
        """
        chosen = choose(self._config, variables, self._workspaces)
        wanted = chosen.provider
        if self._in_use not in (None, wanted):
            raise ConfigError(
                f"This sandbox's provider is {self._in_use}, and these options ask for {wanted}. "
                "Set gateway.provider, or use a sandbox for each."
            )
        if (merged := {**self._program, **variables}) != variables:  # an earlier program gave more
            chosen = choose(self._config, merged, self._workspaces)
        provider = providers.make(self._settings, chosen, self._learn)
        if not settings_for(self._config).offline:
            self._added(provider)
            await self._transport(provider.base_url())
            with anyio.move_on_after(None if wait else 0):
                await provider.login()
        self._program.update(variables)
        self._provider, self._in_use = provider, wanted

    @property
    def address(self) -> str:
        """The provider, to show to people. Some gateways have a secret in their path."""
        url = _url(self.provider.base_url())
        return f"{url.scheme}://{url.netloc.decode()}"

    def surcharge(self, provider: Provider, model: str) -> Decimal:
        return provider.surcharge(model, self._added(provider) | self._settings.headers)

    def mask(self, *, model_output: bool = False) -> Mask:
        long = {each for each in self._secrets if len(each) >= MIN_MASKED}
        return Mask(map(str.encode, long if model_output else long | self._private))

    async def post(
        self,
        provider: Provider,
        route: ModelRoute,
        sent: Headers,
        request: Screened,
        intake: Intake,
    ) -> httpx2.Response:
        """Send a request and return once the reply's head is in. The caller closes the reply."""
        base_url, added = provider.base_url(request.model), self._added(provider)
        transport = await self._transport(base_url)

        def signed(login: Login) -> httpx2.Request:
            path, body = provider.outgoing(route, request, login)
            url, unsigned = base_url + path, _layered(sent, added, self._settings.headers)
            proof = provider.sign(login, request.model, url, unsigned, body)
            # Settings win over variables. Among variables a header wins, as in Anthropic's SDKs.
            layers = (added, proof) if self._settings.credential else (proof, added)
            headers = _layered(sent, *layers, self._settings.headers)
            timeouts = {"timeout": _TIMEOUTS}
            return httpx2.Request(
                "POST", _url(url), headers=headers, content=body, extensions=timeouts
            )

        async def send(login: Login) -> httpx2.Response:
            work = len(request.data) if provider.rewrites else 0
            outgoing = await intake.parse(work, partial(signed, login))
            return await transport.handle_async_request(outgoing)

        reply = await send(login := await provider.login())
        if reply.status_code not in provider.rejections:
            return reply
        async with aclosing(reply):  # which frees the connection, whatever happens next
            await reply.aread()
        provider.rejected()
        return reply if (fresh := await provider.login()) == login else await send(fresh)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()  # which shields itself

    def _provider_for(self, program: Mapping[str, str]) -> Provider:
        chosen = choose(self._config, program, self._workspaces)
        return providers.make(self._settings, chosen, self._learn)

    def _learn(self, secret: str) -> None:
        if secret not in self._secrets:
            self._conceal(secret)
            self._secrets.add(secret)

    def _keep_private(self, value: str) -> None:
        if value not in self._private:
            self._conceal(value)
            self._private.add(value)

    def _added(self, provider: Provider) -> dict[str, str]:
        """The headers that variables ask for."""
        custom = _parsed(provider.variables.get(_CUSTOM, ""))
        for secret in _credentials_in(custom):
            self._learn(secret)
        for name, value in custom.items():
            if name != _BETA and len(value) >= MIN_MASKED:
                self._keep_private(value)
        return provider.headers() | custom

    async def _transport(self, base_url: str) -> httpx2.AsyncHTTPTransport:
        """A bare transport: unlike a client, it knows nothing of redirects, cookies or .netrc."""
        if known := self._transports.get(base_url):
            return known
        url = _checked(base_url)
        proxy, tls = proxy_for(url), _NO_TRUST
        if proxy and proxy.userinfo:  # its error pages quote the request, in these spellings
            pair = f"{proxy.username}:{proxy.password}".encode()
            login = base64.b64encode(pair).decode().rstrip("=")
            for spelling in (login, quote(login), quote(login, safe="")):
                self._keep_private(spelling)
        if "https" in (url.scheme, proxy and proxy.scheme):
            tls = await in_thread(_context, *map(os.environ.get, trust.VARIABLES))
        via = proxy and httpx2.Proxy(proxy, ssl_context=tls if proxy.scheme == "https" else None)
        new = httpx2.AsyncHTTPTransport(verify=tls, proxy=via, limits=_POOL)
        return self._transports.setdefault(base_url, new)


def _parsed(text: str) -> dict[str, str]:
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
            raise ConfigError(f"{_CUSTOM}, line {number}: {problem}.") from None
    return headers


def _credentials_in(headers: Mapping[str, str]) -> set[str]:
    """The values of those named like one, and the token alone of one such as `Bearer TOKEN`."""
    values = {value for name, value in headers.items() if _CREDENTIAL.search(name)}
    return values | {value.rpartition(" ")[2] for value in values}


def _layered(sent: Headers, *layers: Mapping[str, str]) -> Headers:
    """`sent` with each layer over it in turn. A header replaces its namesakes; betas add up."""
    for layer in layers:
        for name, value in layer.items():
            key = name.encode()
            betas = [old for other, old in sent if other == key] if name == _BETA else []
            sent = [header for header in sent if header[0] != key]
            sent.append((key, b",".join([*betas, value.encode()])))
    return sent


def _checked(base: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(base)
        plain = not url.userinfo and not {"?", "#"} & set(base) and (url.port or 0) < 2**16
        if url.scheme in ("http", "https") and url.host and plain:
            return url
    raise ConfigError(
        "gateway.base_url, or else ANTHROPIC_BASE_URL or its like for a cloud, must look like "
        "https://HOST[:PORT][/PATH], with no user name, password or query."
    )


@lru_cache(maxsize=1)
def _context(*chosen: str | None) -> ssl.SSLContext:
    """Reading the bundles would slow every warm start, so it is done again only for new ones."""
    return trust.client_context(trust.host_certificates())
