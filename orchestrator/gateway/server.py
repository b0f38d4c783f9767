"""One run's gateway. A request is screened, reserved for and recorded before it is sent."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from orchestrator.config.root import SandboxConfig
from orchestrator.egress import http
from orchestrator.errors import LimitError, OrchestratorError, Status
from orchestrator.gateway.call import Call
from orchestrator.gateway.intake import Intake
from orchestrator.gateway.refusal import Refusal
from orchestrator.gateway.shared import Shared
from orchestrator.guard.model import routes
from orchestrator.records.caps import MICRO
from orchestrator.records.run import Run
from orchestrator.wire.memory import MemoryShare


class Gateway:
    """Serves the Messages API to one container. `on_limit` is told, once, when the run must end."""

    def __init__(
        self,
        config: SandboxConfig,
        run: Run,
        on_limit: Callable[[LimitError], None],
        memory: MemoryShare | None = None,
    ) -> None:
        self._on_limit = on_limit
        self._intake = Intake(config.gateway.request_size, memory or MemoryShare(config.limits))
        self._shared = Shared(config, run)
        self.trouble = self._shared.trouble
        self._numbers = itertools.count(1)
        self._connections: dict[anyio.CancelScope, anyio.Event] = {}
        self._limited = self._closed = False

    @property
    def cost_usd(self) -> float:
        """What the run's finished requests cost. It is final once `aclose` has returned."""
        return self._shared.purse.spent / MICRO

    async def check(self, variables: Mapping[str, str] | None = None) -> None:
        """Raise ConfigError if there is no usable credential, address or CA bundle.

        From now on, `ANTHROPIC_*` values in `variables` are used in place of the host's.
        """
        await self._shared.upstream.check(variables or {})

    async def serve(self, stream: ByteStream) -> None:
        """Answer one connection from the container until it, or the gateway, is closed."""
        if self._closed:
            return
        # A scope, because Task.cancel is lost if it meets a timeout or the end of a dial.
        with anyio.CancelScope() as scope:
            self._connections[scope] = anyio.Event()
            try:
                await http.serve(stream, self._answer, self._malformed)
            finally:
                self._connections.pop(scope).set()

    async def aclose(self) -> None:
        """Cut off the requests in flight, and return when all are settled in the ledger."""
        if self._closed:
            return
        self._closed = True
        with anyio.CancelScope(shield=True):
            for scope in self._connections:
                scope.cancel()
            for ended in list(self._connections.values()):
                await ended.wait()
            await self._shared.aclose()

    async def _answer(self, exchange: http.Exchange) -> None:
        call = Call(self._shared, exchange, next(self._numbers))
        try:
            path = routes.route(exchange.method, exchange.target, exchange.headers)
            async with self._intake.body(exchange) as body:
                await call.make(path, body)
            return
        except Refusal as raised:
            refusal = raised.with_traceback(None)  # which would keep the body in memory
        except OrchestratorError as error:
            refusal = self._failure(error)
        with suppress(OrchestratorError):  # it is refused whether or not that can be written
            call.record_refusal(refusal)
        if not exchange.started:
            await refusal.send(exchange)

    def _malformed(self, reason: str) -> None:
        with suppress(OrchestratorError):
            self._shared.trail.record(
                "model.request", request=next(self._numbers), decision="deny", reason=reason
            )

    def _failure(self, error: OrchestratorError) -> Refusal:
        if isinstance(error, LimitError) and not self._limited:
            self._limited = True
            self._on_limit(error)
        if error.status is Status.BUDGET_REACHED:
            return Refusal(str(error), 429)
        self._shared.warn(str(error))  # it may name the host's files, so it stays on the host
        return Refusal("the host cannot send the request; its log says why.", 502)
