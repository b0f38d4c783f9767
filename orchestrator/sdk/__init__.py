"""Every public name of `claude_agent_sdk`, so that a program changes only the word in its import.

Those that start an agent, or read and edit past conversations, are the sandbox's own.
"""

# ruff: noqa: F403, I001
# mypy: disable-error-code="assignment, no-redef"

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mypy keeps the first meaning of a name, and Python the last
    from orchestrator.run.entry import ClaudeSDKClient as ClaudeSDKClient, query as query
    from orchestrator.sdk.sessions import *

from claude_agent_sdk import *
from claude_agent_sdk import __all__ as __all__

from orchestrator.run.entry import ClaudeSDKClient as ClaudeSDKClient, query as query
from orchestrator.sdk.sessions import *
