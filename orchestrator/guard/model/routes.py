"""Decides on a request's line and headers. Only what is listed here reaches the provider."""

import re

from orchestrator.egress.http import Headers
from orchestrator.gateway.refusal import Refusal
from orchestrator.text import quoted

PLACEHOLDER_KEY = "sandbox-placeholder-key"

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

# Matched as whole strings, so that no spelling of a path can mean one thing here and another there.
_TARGETS = {path + query: path for path in (MESSAGES, COUNT_TOKENS) for query in ("", "?beta=true")}
_PASSED = re.compile(rb"(anthropic|x-claude-code|x-stainless)-[a-z0-9-]+|accept|user-agent|x-app")
# Such as anthropic-workspace-id: they choose who is billed, which is the host's to say.
_ACCOUNT = re.compile(rb"anthropic-.*-id")


def environment(port: int) -> dict[str, str]:
    """The variables that send a program in the container to the gateway."""
    return {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}", "ANTHROPIC_API_KEY": PLACEHOLDER_KEY}


def route(method: str, target: str, headers: Headers) -> str:
    """Return MESSAGES or COUNT_TOKENS, or raise a Refusal."""
    if method != "POST" or target not in _TARGETS:
        raise Refusal(
            f"{quoted(f'{method} {target}')} is not served; only POST to {MESSAGES} and "
            f"{COUNT_TOKENS} is.",
            404,
        )
    for name, value in headers:
        # No key from the container is ever passed on. One that looks real is also worth a record.
        if name in (b"x-api-key", b"authorization") and b"sk-ant-" in value:
            raise Refusal("the request has a key of its own; only the host's may be used.", 401)
        if name == b"content-encoding":
            raise Refusal("the body is encoded, so it cannot be checked; send plain JSON.")
    return _TARGETS[target]


def passed_on(headers: Headers) -> Headers:
    """The container's headers that the provider may see, and ours that say how to read the body."""
    kept = [
        (name, value)
        for name, value in headers
        if _PASSED.fullmatch(name) and not _ACCOUNT.fullmatch(name)
    ]
    return [*kept, (b"content-type", b"application/json"), (b"accept-encoding", b"identity")]
