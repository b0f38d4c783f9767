"""The question put to the policy, and its answer."""

from orchestrator.guard.policy.call import ToolCall as ToolCall
from orchestrator.guard.verdict import STRICTEST_FIRST as STRICTEST_FIRST
from orchestrator.guard.verdict import Verdict as Verdict
