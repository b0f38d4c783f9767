"""Finds the cluster and our credentials for it: a kubeconfig, or else the pod that we run in.

Loading may run a cloud's login program, so all sandboxes of a process share one result, which is
loaded again each minute to pick up a rotated token.
"""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.to_thread import run_sync
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import load_incluster_config, load_kube_config_from_dict

from orchestrator.backends.kubernetes import kubeconfig
from orchestrator.errors import ConfigError
from orchestrator.text import one_line

FRESH_SECONDS = 60
_LOGIN_SECONDS = 30

_loaded: dict["LoginSource", tuple[float, "ClusterLogin"]] = {}
_loading = threading.Lock()  # a thread's, since a process may have several event loops


class ClusterLogin(Configuration):
    impersonation: Sequence[tuple[str, str]] = ()
    """Headers for every request."""


@dataclass(frozen=True)
class LoginSource:
    files: str
    context: str | None

    @classmethod
    def find(cls, context: str | None) -> "LoginSource":
        return cls(os.environ.get("KUBECONFIG") or "~/.kube/config", context)

    async def load(self) -> ClusterLogin:
        if login := self._recent():
            return login
        own = anyio.CapacityLimiter(1)  # a slow login must not take the threads that save work
        return await run_sync(self._load_once, abandon_on_cancel=True, limiter=own)

    def _recent(self) -> ClusterLogin | None:
        expiry, configuration = _loaded.get(self, (0, None))
        return configuration if time.monotonic() < expiry else None

    def _load_once(self) -> ClusterLogin:
        with _loading:
            if not (configuration := self._recent()):
                configuration = anyio.run(self._read)
                _loaded[self] = time.monotonic() + FRESH_SECONDS, configuration
            return configuration

    async def _read(self) -> ClusterLogin:
        listed = [Path(file).expanduser() for file in self.files.split(os.pathsep)]
        found = [file for file in listed if file.is_file()]
        # A kubeconfig or context that was named but is missing must not lead to another cluster.
        named = self.context or os.environ.get("KUBECONFIG")
        if not found and (named or "KUBERNETES_SERVICE_HOST" not in os.environ):
            raise ConfigError(
                f"There is no kubeconfig at {self.files}. Set KUBECONFIG, or run inside the "
                "cluster with a service account."
            )
        configuration = ClusterLogin()
        try:
            if found:
                merged, configuration.impersonation = kubeconfig.read(found, self.context)
                with anyio.fail_after(_LOGIN_SECONDS):
                    await load_kube_config_from_dict(merged, client_configuration=configuration)
            else:
                load_incluster_config(configuration, try_refresh_token=False)
        except Exception as error:  # the library lets out whatever a malformed file causes
            where = self.files if found else "this pod's service account"
            # A YAML error goes on to quote the file, which holds secrets.
            reason = one_line(str(error).partition("\n")[0].rstrip("."), 300) or repr(error)
            raise ConfigError(
                f"Cannot load credentials from {where}: {reason}. "
                "Check kubernetes.context, and that `kubectl get pods` works."
            ) from None
        return configuration
