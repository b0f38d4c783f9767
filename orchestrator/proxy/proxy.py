"""One run's proxy. Once it is closed, it connects to nothing and records nothing."""

import logging
import os
from contextlib import suppress

import anyio
import httpx2
from anyio.abc import ByteStream

from orchestrator.config import SandboxConfig
from orchestrator.config.hosts import Target
from orchestrator.errors import SandboxError
from orchestrator.guard.network.access import Access
from orchestrator.proxy.connection import Connection, Parts
from orchestrator.proxy.dial import Connector, Dialler, Resolver, system_resolver
from orchestrator.proxy.injection import Keyring
from orchestrator.proxy.journal import Blocked, Journal
from orchestrator.proxy.setup import Setup
from orchestrator.records.runs import Run
from orchestrator.wire.guest import Guest

log = logging.getLogger(__name__)


class Proxy:
    def __init__(
        self,
        config: SandboxConfig,
        run: Run,
        setup: Setup,
        guest: Guest | None = None,
        *,
        resolve: Resolver = system_resolver,
        connect: Connector = anyio.connect_tcp,
    ) -> None:
        network = config.network
        access = Access(network)
        self._parts = Parts(
            access,
            Dialler(access, setup, network.company_proxy_resolves, resolve, connect),
            Keyring(network.rules, run.trail.conceal),
            setup.authority,
            Journal(run.trail),
            guest,
        )
        self._serving: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False
        self._warned = False
        self.reserve(config.gateway.base_url or os.environ.get("ANTHROPIC_BASE_URL", ""))

    def reserve(self, model_url: str) -> None:
        """Keep the server at this URL for the gateway: no entry in `network.allow` reaches it."""
        # A host that the proxy cannot read is one that it refuses.
        with suppress(ValueError, httpx2.InvalidURL):
            url = httpx2.URL(model_url)  # as the gateway reads it
            usual_port = 443 if url.scheme == "https" else 80
            self._parts.access.reserve(Target.parse(url.netloc.decode(), usual_port))

    async def serve(self, stream: ByteStream) -> None:
        """Serve one connection from the container. The caller closes the stream afterwards."""
        if self._closed:
            return
        with anyio.CancelScope() as scope:
            self._serving[scope] = anyio.Event()
            try:
                await Connection(self._parts).serve(stream)
            except SandboxError as error:
                if not self._warned:
                    self._warned = True
                    log.warning("The proxy dropped a request that it could not record: %s", error)
            finally:
                self._serving.pop(scope).set()

    def blocked(self) -> list[Blocked]:
        """What was refused, with the flag or config line that would allow each."""
        return self._parts.journal.blocked()

    async def aclose(self) -> None:
        """Cut every connection, and wait until each has let go of its server."""
        self._closed = True
        for scope in self._serving:
            scope.cancel()
        for ended in list(self._serving.values()):
            await ended.wait()
