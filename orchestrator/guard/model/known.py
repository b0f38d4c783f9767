"""The parts of the Messages API that this release knows: those that are inert, and the ways out."""

import re
from typing import Any

Json = dict[str, Any]

# `safeguards` is auto mode's check of tool calls. `fallback_credit_token` comes from a refusal,
# holds only for the same prompt, and does no more than make the retry on another model cheaper.
# The two `anthropic_` ones are headers, which Bedrock and Vertex want in the body.
# `billing_policy` and `resumption` are absent on purpose: the first is the host's to say, and the
# second continues a turn that the host cannot see.
FIELDS = frozenset(
    """anthropic_beta anthropic_version cache_control diagnostics fallback_credit_token
    inference_geo max_tokens metadata model output_config output_format safeguards
    server_timeout_minutes service_tier speed stop_sequences stream temperature thinking tool_choice
    top_k top_p""".split()  # noqa: SIM905
)
# On a cloud the host chooses these, by its address and headers.
PLACEMENT = frozenset({"inference_geo", "service_tier"})
BLOCKS = frozenset(
    """document image redacted_thinking search_result text thinking tool_addition tool_reference
    tool_removal tool_result tool_use""".split()  # noqa: SIM905
)
EDITS = frozenset({"clear_thinking", "clear_tool_uses"})
SOURCES = frozenset({"base64", "content", "text"})
SOURCE_KEYS = frozenset({"content", "data", "media_type", "type"})
# Keys whose values belong to a tool or to the user, and mean nothing to the provider's servers.
DATA = frozenset({"classifier_context", "input", "input_examples", "input_schema", "schema"})

# The ways out, each by its word in `gateway.allow`.
FEATURES = frozenset(
    """advisor code_execution compaction container fallbacks file_source mcp_servers thread
    tool_search url_source web_fetch web_search""".split()  # noqa: SIM905
)
_OTHER_NAMES = {
    "bash_code_execution": "code_execution",
    "text_editor_code_execution": "code_execution",
    "container_upload": "code_execution",
    "tool_search_tool_bm25": "tool_search",
    "tool_search_tool_regex": "tool_search",
    "compact": "compaction",
    "fallback": "fallbacks",
    "mcp": "mcp_servers",
    "mcp_tool_listing": "mcp_servers",
    "mcp_tool_use": "mcp_servers",
    "mcp_toolset": "mcp_servers",
}
_VARIANT = re.compile(r"(_\d{8}|_tool_result)$")


def feature(name: str) -> str:
    """Several names on the wire belong to one feature, which one word lets through."""
    word = _VARIANT.sub("", name)
    return _OTHER_NAMES.get(word, word)
