"""One answer for each tool call: the stricter of the rules' and the decision service's.

"allow" means that the policy has no objection. The SDK's own permissions still apply.
"""

import asyncio
import logging

from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import warn
from orchestrator.guard.policy.rules import Rules
from orchestrator.policy import catalogue
from orchestrator.policy.doubts import doubts
from orchestrator.policy.verdict import ToolCall, Verdict
from orchestrator.principal import Principal

log = logging.getLogger(__name__)

# Past this many characters, the worst input could hold the event loop for tens of milliseconds.
_QUICK_WORK = 2_500_000


class Policy:
    """The policy of one run. Raises ConfigError if the decision service's secret is not set."""

    def __init__(self, settings: PolicySettings, principal: Principal) -> None:
        for doubt in doubts(settings, principal):
            warn(doubt)
        self._settings = settings
        self._rules = Rules(settings, principal)
        self._one_thread = asyncio.Lock()  # a run that sends huge calls delays only itself
        self._service = None
        if settings.pdp_url:
            from orchestrator.policy.service import DecisionService  # an HTTP stack: load if used

            self._service = DecisionService(settings.pdp_url, settings, principal)

    async def decide(self, call: ToolCall) -> Verdict:
        """Never raises: a call that cannot be judged is denied."""
        try:
            local = await self._by_rules(call)
            if local.decision == "deny" or self._service is None:
                return local
            remote = await self._service.decide(call)
        except Exception as error:
            log.warning("The policy failed on a tool call and denied it: %s", type(error).__name__)
            return Verdict("deny", "The policy could not judge this call.", "failure")
        if remote.by == "failure":
            log.warning("%s Check policy.pdp_url.", remote.reason)
        return local if (local.decision, remote.decision) == ("ask", "allow") else remote

    def note_tools(self, tools: catalogue.Tools) -> None:
        """Warn of rules that miss what a host's MCP server has just listed."""
        for miss in catalogue.misses(self._settings, tools):
            warn(miss)

    async def aclose(self) -> None:
        if self._service:
            await self._service.aclose()

    async def _by_rules(self, call: ToolCall) -> Verdict:
        if self._rules.work(call) <= _QUICK_WORK:
            return self._rules.decide(call)
        async with self._one_thread:
            return await asyncio.to_thread(self._rules.decide, call)
