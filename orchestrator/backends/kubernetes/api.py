"""The few calls that we make to the API server, with their retries.

Objects stay plain JSON, because the client's models would drop a field that is newer than they
are, and the admission check must see every field.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self, TypeVar

import aiohttp
import anyio
import tenacity
from anyio.lowlevel import checkpoint_if_cancelled
from kubernetes_asyncio.client import CoreV1Api

from orchestrator.backends.kubernetes import faults, login
from orchestrator.backends.kubernetes.client import ClusterClient, ClusterRefused
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.errors import SandboxError
from orchestrator.guard.isolation.pod_request import CONTAINER
from orchestrator.guard.isolation.wanted import Json
from orchestrator.tasks import shielded, task_group

T = TypeVar("T")

LABELS = {"app.kubernetes.io/managed-by": "sandbox-orchestrator"}
THROTTLED_SECONDS = 60  # how long to go on trying when told to slow down
FAULTY_SECONDS = 4  # and after any other passing fault
_LAST_ANSWER_SECONDS = 4  # how long a cancelled create waits to learn whether it made a pod
_WATCH_SECONDS = 20  # a watch is begun afresh this often, so a dead one cannot stall a start
_PAGE = 200

_UNANSWERED = (aiohttp.ClientError, OSError)  # TimeoutError is an OSError


class Api:
    """The pods of one namespace. Raises only `orchestrator.errors` types."""

    def __init__(self, client: ClusterClient, namespace: str) -> None:
        self.may_have_made_pod = False
        """False until `create` has sent a request that was not plainly refused."""
        self._client, self._namespace = client, namespace

    @classmethod
    async def connect(cls, settings: KubernetesSettings) -> Self:
        source = login.LoginSource.find(settings.context)
        return cls(ClusterClient(source, await source.load()), settings.namespace)

    async def aclose(self) -> None:
        with shielded():
            await self._client.close()

    async def create(self, pod: Json) -> Json:
        """Make the pod once. After an attempt of unknown outcome, look before trying again."""

        async def attempt() -> Any:
            in_doubt = self.may_have_made_pod
            if in_doubt and (made := await self._call("read", name=pod["metadata"]["name"])):
                return made
            self.may_have_made_pod = True
            try:
                return await _see_through(self._call("create", body=pod))
            except ClusterRefused as refusal:
                self.may_have_made_pod = in_doubt or refusal.status >= 500
                raise
            except aiohttp.ClientConnectorError:
                self.may_have_made_pod = in_doubt
                raise

        made: Json = await self._persist("create a pod", attempt)
        return made

    async def get(self, name: str) -> Json | None:
        pod: Json | None = await self._persist("read a pod", self._call, "read", name=name)
        return pod

    async def delete(self, name: str) -> None:
        """Returns at once; the kubelet kills what still runs. A pod that is gone is no error."""
        await self._persist("delete a pod", self._call, "delete", name=name, grace_period_seconds=0)

    async def ours(self) -> list[Json]:
        return await self._list("pod", label_selector=",".join(map("=".join, LABELS.items())))

    async def warnings(self, name: str) -> list[Json]:
        return await self._list("event", field_selector=f"involvedObject.name={name},type=Warning")

    async def now(self) -> datetime:
        """By the server's clock, which is the one that dates its pods."""
        async with await self._persist("list pods", self._open, "list", limit=1) as reply:
            return parsedate_to_datetime(reply.headers["Date"])

    async def follow(self, name: str) -> AsyncGenerator[Json | None, None]:
        """The pod now and after each change, for as long as the caller reads. None: it is gone."""
        while pod := await self.get(name):
            yield pod
            watch = await self._persist(
                "watch a pod",
                self._open,
                "list",
                watch=True,
                field_selector=f"metadata.name={name}",
                resource_version=pod["metadata"]["resourceVersion"],
                timeout_seconds=_WATCH_SECONDS,
            )
            with suppress(*_UNANSWERED):
                async with watch:
                    async for line in watch.content:
                        if (event := json.loads(line))["type"] == "ERROR":
                            break
                        yield event["object"]
            await anyio.sleep(0.2)
        yield None

    async def execute(self, name: str, command: Sequence[str]) -> aiohttp.ClientWebSocketResponse:
        path = f"/api/v1/namespaces/{self._namespace}/pods/{name}/exec"
        query = [("container", CONTAINER), *(("command", word) for word in command)]
        query += [(channel, "true") for channel in ("stdin", "stdout", "stderr")]
        return await self._persist("exec in a pod", self._client.execute, path, query)

    async def _list(self, kind: str, **query: object) -> list[Json]:
        items: list[Json] = []
        while True:
            page = await self._persist(
                f"list {kind}s", self._call, "list", kind, limit=_PAGE, **query
            )
            items += page["items"]
            if not (more := page["metadata"].get("continue")):
                return items
            query["_continue"] = more

    async def _call(self, verb: str, kind: str = "pod", **arguments: object) -> Any:
        """The answer's JSON, or None for a pod that is not there."""
        try:
            async with await self._open(verb, kind, **arguments) as response:
                return await response.json()
        except ClusterRefused as refusal:
            if refusal.status == 404 and "name" in arguments:
                return None
            raise

    async def _open(self, verb: str, kind: str = "pod", **arguments: object) -> Any:
        method = getattr(CoreV1Api(self._client), f"{verb}_namespaced_{kind}")
        return await method(namespace=self._namespace, _preload_content=False, **arguments)

    async def _persist(
        self, action: str, attempt: Callable[..., Awaitable[T]], *args: object, **kwargs: object
    ) -> T:
        retrying = tenacity.AsyncRetrying(stop=_give_up, wait=_pause, reraise=True)
        try:
            return await retrying(attempt, *args, **kwargs)
        except ClusterRefused as refusal:
            raise faults.refused(action, self._namespace, refusal.status, refusal.message) from None
        except _UNANSWERED as error:
            raise SandboxError(
                f"Cannot {action}: no usable answer from {self._client.configuration.host} "
                f"({faults.quote(str(error) or 'timed out')}). Check that `kubectl get pods` works."
            ) from None


def _patience(error: BaseException | None) -> float:
    """For how many seconds a call that fails like this is worth repeating."""
    if isinstance(error, ClusterRefused):
        if error.status == 429:
            return THROTTLED_SECONDS
        # A quota learns of a deleted pod a moment late, and creates that race on it conflict.
        on_quota = error.status == 409 or faults.is_quota(error.status, error.message)
        return FAULTY_SECONDS if on_quota or error.status >= 500 else 0
    passing = isinstance(error, _UNANSWERED) and not isinstance(error, aiohttp.ClientSSLError)
    return FAULTY_SECONDS if passing else 0


def _give_up(state: tenacity.RetryCallState) -> bool:
    assert state.outcome and state.seconds_since_start is not None
    return state.seconds_since_start >= _patience(state.outcome.exception())


def _pause(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    asked: int = getattr(state.outcome.exception(), "retry_after", 0)
    return asked + tenacity.wait_random_exponential(multiplier=0.1, max=2)(state)


async def _see_through(call: Awaitable[Json]) -> Json:
    """If cancelled, wait for the answer first: else the clean-up's delete could overtake it."""
    patience = shielded()

    async def ask() -> Json:
        with patience:
            return await call
        return {}

    try:
        async with task_group() as tasks:
            answer = tasks.create_task(ask())
            try:
                await answer.wait()
            finally:
                patience.deadline = anyio.current_time() + _LAST_ANSWER_SECONDS
    finally:
        await checkpoint_if_cancelled()  # which comes before whatever the answer was
    return answer.return_value
