"""One answer for each tool call: the stricter of the rules' and the decision service's.

"allow" means that the policy has no objection. The SDK's own permissions still apply.
"""

import logging
import os
from contextlib import suppress

import anyio

from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import warn
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.policy.rules import Rulebook
from orchestrator.guard.policy.service import stricter
from orchestrator.guard.verdict import Verdict
from orchestrator.policy import doubts
from orchestrator.policy.built_in import BuiltInRules
from orchestrator.principal import Principal

log = logging.getLogger(__name__)

# Past this many characters, the worst input could hold the event loop for tens of milliseconds.
_QUICK_WORK = 2_500_000


class Policy:
    """The policy of one run. Raises ConfigError if the decision service's secret is not set."""

    def __init__(self, settings: PolicySettings, principal: Principal) -> None:
        for doubt in doubts.of_rules(settings, principal):
            warn(doubt)
        self.rules = Rulebook(settings, principal, BuiltInRules)
        self._settings = settings
        self._one_thread = anyio.CapacityLimiter(1)  # a run's huge calls delay only itself
        self._service = None
        if settings.pdp_url:
            from orchestrator.policy.service import DecisionService  # an HTTP stack: load if used

            self._service = DecisionService(settings.pdp_url, settings, principal)

    def may_wait(self, call: ToolCall) -> bool:
        """Whether `decide` needs a task of its own, which costs more than most decisions do."""
        with suppress(Exception):  # `decide` meets it again, and denies
            return self._service is not None or self.rules.work(call) > _QUICK_WORK
        return False

    async def decide(self, call: ToolCall) -> Verdict:
        """Never raises: a call that cannot be judged is denied."""
        try:
            by_rules = await self._by_rules(call)
            if by_rules.decision == "deny" or self._service is None:
                return by_rules
            by_service = await self._service.decide(call)
        except Exception as error:
            log.warning("The policy failed on a tool call and denied it: %s", type(error).__name__)
            return Verdict("deny", "The policy could not judge this call.", "failure")
        if by_service.by == "failure":
            log.warning("%s Check policy.pdp_url.", by_service.reason)
        return stricter(by_rules, by_service)

    def note_tools(self, tools: doubts.Tools) -> None:
        """Warn of rules that miss what a host's MCP server has just listed."""
        for doubt in doubts.of_catalogue(self._settings, tools):
            warn(doubt)

    async def aclose(self) -> None:
        if self._service:
            await self._service.aclose()

    async def _by_rules(self, call: ToolCall) -> Verdict:
        if self.rules.work(call) <= _QUICK_WORK:
            return self.rules.decide(call)
        return await anyio.to_thread.run_sync(self.rules.decide, call, limiter=self._one_thread)


def redactor_for(settings: PolicySettings) -> Redactor:
    """The redactor of one run, which knows the secrets in the host's variables."""
    for doubt in doubts.of_redaction(settings.redact, os.environ):
        warn(doubt)
    return Redactor(settings, os.environ)
