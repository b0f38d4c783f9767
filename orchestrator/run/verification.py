"""Runs a check on a run's screened patch, in a sandbox that its agent never touched.

That sandbox gets the baseline, cached set-up, fresh services and the patch. No way out is ever
opened for it, so it reaches neither the model nor the network.
"""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from orchestrator.environment import boot, services
from orchestrator.environment.output import Output
from orchestrator.errors import OrchestratorError
from orchestrator.guard import verification
from orchestrator.records.run import Run
from orchestrator.run.container import BootedContainer
from orchestrator.run.furnishing import Order, furnished
from orchestrator.run.plan import Plan
from orchestrator.tasks import in_thread
from orchestrator.text import some
from orchestrator.workspace.changes import Changes, save_behind
from orchestrator.workspace.inbound.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verification:
    """How a check ended. The patched code ran during it, and could have chosen the exit code."""

    passed: bool
    exit_code: int
    output: str
    """The start and the end of what it printed. `orchestrator logs` has more."""
    protected_changes: list[str]
    """The protected paths that the run changed, new ones last. The check saw none of that."""
    patch_sha256: str
    """The patch that this is about, as `Changes.sha256` gives it."""


class Verifier:
    def __init__(self, plan: Plan, record: Run) -> None:
        self._config, self._tenant, self._record = plan.config, plan.principal.tenant, record
        self.ended: list[dict[str, Any]] = []
        """As in the trail. One that was cut short has not passed."""

    async def verify(
        self, changes: Changes, argv: Sequence[str], protect: Sequence[str]
    ) -> Verification:
        trail = self._record.trail
        patch = await in_thread(lambda: changes.sha256)
        facts: dict[str, Any] = {"argv": [*argv], "protect": [*protect], "patch_sha256": patch}
        trail.record("verify.started", **facts)
        facts |= {"passed": False, "exit_code": None}
        try:
            with ExitStack() as claims:
                source, dropped = await in_thread(self._source, changes, protect, claims)
                facts |= {"protected_changes": dropped, "protected_count": len(dropped)}
                output = Output(self._record, "verify", self._config.limits.log)
                async with output.kept(), furnished(self._order(source)) as container:
                    result = container.prepared and container.prepared.result
                    facts["isolation"] = asdict(container.launched.isolation)
                    facts["setup_sha256"] = result and result.sha256
                    code = await self._check(container, argv, output)
            facts |= {"passed": code == 0, "exit_code": code}
        finally:
            self.ended.append(facts)
            trail.record("verify.ended", **facts)
        return Verification(code == 0, code, output.brief, dropped, patch)

    def _source(
        self, changes: Changes, protect: Sequence[str], claims: ExitStack
    ) -> tuple[Source, list[str]]:
        """The files to check, and the protected paths whose changes they are without."""
        save = save_behind(changes)
        source = Source.of_save(save, self._config)
        claims.callback(source.release)
        screened = {path: each for path, each in save.changes.items() if path not in save.held}
        links = save.content.targets(source.baseline.links)
        dropped = verification.protected(protect, screened, links)
        if idle := verification.idle(protect, source.baseline.files):
            log.warning(
                "No file that went in matches %s, which therefore only keeps new ones out. "
                "Globs start at the top: write **/NAME for any folder.",
                some(idle),
            )
        if save.held:
            log.warning("Held, and so not verified: %s.", some(save.held))
        if dropped:
            log.warning("Protected, so verified without the run's changes: %s.", some(dropped))
        given = {path: each for path, each in screened.items() if path not in dropped}
        edits_first = sorted(dropped, key=lambda path: (screened[path].old is None, path))
        return replace(source, earlier=replace(save, changes=given, held={})), edits_first

    def _order(self, source: Source) -> Order:
        async def files() -> Source:
            return source

        async def record() -> Run:
            return self._record

        return Order(self._config, self._tenant, files, record)

    async def _check(self, container: BootedContainer, argv: Sequence[str], output: Output) -> int:
        guest, launched = container.guest, container.launched
        try:
            async with (
                boot.within_limits(launched, guest) as stop,
                services.running(self._config, self._record, guest, stop),
                await guest.spawn(argv) as process,
            ):
                code = await output.follow(process)
        except OrchestratorError as error:
            raise await container.explain(error) from None
        if code == 128 + signal.SIGKILL and (fault := await launched.diagnose()):
            raise fault
        return code
