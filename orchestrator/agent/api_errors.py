"""Finds the places where the agent reports a model request that failed for good. No I/O."""

from collections.abc import Callable

from orchestrator.agent.messages import Json, table

_LONGEST = 4096  # the binary's are a few sentences, and rewording must not multiply a forged one


def reword(message: Json, reworded: Callable[[str], str]) -> None:
    """Change those texts in place. What the model itself wrote is never among them."""
    places: list[tuple[Json, str]] = []
    if message.get("type") == "result" and message.get("terminal_reason") == "api_error":
        places = [(message, "result")]
    elif message.get("type") == "assistant" and message.get("error"):
        content = table(message.get("message")).get("content")
        places = [(table(block), "text") for block in content[:1]] if type(content) is list else []
    for holder, key in places:
        if isinstance(text := holder.get(key), str) and len(text) <= _LONGEST:
            holder[key] = reworded(text)
