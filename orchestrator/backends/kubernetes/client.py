"""The library's client, sending over a session that reaches the API server as kubectl does.

The library's own session verifies certificates by other rules, ignores whom a kubeconfig says to
act as, and never renews a token. Its helper for exec drops the kubeconfig's proxy and TLS name.
"""

import json
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import aiohttp
import anyio
from aiohttp import ClientWebSocketResponse
from kubernetes_asyncio.client import ApiClient

from orchestrator import tls
from orchestrator.backends.kubernetes.login import ClusterLogin, LoginSource
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation.wanted import Json

_PROTOCOL = "v5.channel.k8s.io"  # the first with half-close
_REQUEST_SECONDS = 30  # the longest that an admission webhook may take
_LARGEST_OBJECT = 2**21  # a watch sends each as one line


class ClusterRefused(Exception):
    def __init__(self, status: int, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.status, self.message = status, message
        self.retry_after = min(int(retry_after), 10) if retry_after.isdecimal() else 0


class ClusterClient(ApiClient):
    def __init__(self, source: LoginSource, login: ClusterLogin) -> None:
        try:
            context = tls.client_context(login.ssl_ca_cert, login.cert_file, login.key_file)
            super().__init__(login)
        except OSError as error:
            raise ConfigError(
                f"A certificate or key in {source.files} is unusable: {error}. "
                "Check that `kubectl get pods` works."
            ) from None
        if not login.verify_ssl:  # insecure-skip-tls-verify
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self._source, self._login, self._keys = source, login, login.api_key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=context),
            headers=[("User-Agent", str(self.user_agent)), *login.impersonation],
            timeout=aiohttp.ClientTimeout(_REQUEST_SECONDS),
            trust_env=True,
            read_bufsize=_LARGEST_OBJECT,
        )

    async def request(self, method: str, url: str, *_: Any, **parts: Any) -> Any:
        """Every call of the library ends here."""
        url += f"?{urlencode(parts['query_params'] or ())}"
        options = await self._options()
        response = await self._session.request(method, url, json=parts["body"], **options)
        if response.ok:
            return response
        async with response:
            message = await response.text(errors="replace")
        with suppress(ValueError, KeyError, TypeError):  # a throttle or a proxy answers in text
            message = str(json.loads(message)["message"])
        raise ClusterRefused(response.status, message, response.headers.get("Retry-After", ""))

    async def execute(self, path: str, query: list[tuple[str, str]]) -> ClientWebSocketResponse:
        url, options = f"{self._login.host}{path}", await self._options()
        try:
            with anyio.fail_after(_REQUEST_SECONDS):
                session: ClientWebSocketResponse = await self._session.ws_connect(
                    url, params=query, protocols=[_PROTOCOL], **options
                )
        except aiohttp.WSServerHandshakeError as error:
            # aiohttp does not keep the body of a refused upgrade.
            forbidden = error.status == 403
            reason = "this account cannot use pods/exec" if forbidden else f"HTTP {error.status}"
            raise ClusterRefused(error.status, reason) from None
        return session

    async def close(self) -> None:
        await self._session.close()
        await super().close()

    async def _options(self) -> Json:
        login, latest = self._login, await self._source.load()
        if latest.host == login.host:  # the user may have switched to another cluster
            self._keys = latest.api_key
        token = self._keys.get("BearerToken")
        headers = {"Authorization": token} if token else {}
        return {"headers": headers, "proxy": login.proxy, "server_hostname": login.tls_server_name}
