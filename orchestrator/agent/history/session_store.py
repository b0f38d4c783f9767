"""Loads a conversation from the program's `session_store`, which the SDK skips for a transport."""

from contextlib import suppress
from pathlib import Path
from typing import cast

import anyio
from claude_agent_sdk import ClaudeAgentOptions, SessionKey, SessionStore, project_key_for_directory

from orchestrator.agent.history.transcripts import SESSION_ID, Conversation
from orchestrator.errors import OrchestratorError
from orchestrator.guard.gate.protocol import Json


async def load(
    options: ClaudeAgentOptions, workspace: Path | None
) -> tuple[str, Conversation] | None:
    """The session that the options resume or continue, if they have a store that holds it."""
    store, project = options.session_store, project_key_for_directory(workspace)
    if store is None or not (options.resume or options.continue_conversation):
        return None
    try:
        with anyio.fail_after(options.load_timeout_ms / 1000):
            candidates = [options.resume] if options.resume else await _newest_first(store, project)
            for session_id in filter(SESSION_ID.fullmatch, candidates):
                key = SessionKey(project_key=project, session_id=session_id)
                entries = await _entries(store, key)
                if entries and (options.resume or not entries[0].get("isSidechain")):
                    conversation = await _subagents(store, key)
                    return session_id, {f"{session_id}.jsonl": entries, **conversation}
    except TimeoutError:
        raise OrchestratorError(
            f"The session_store did not answer within {options.load_timeout_ms} ms. "
            "Check it, or raise load_timeout_ms."
        ) from None
    return None


async def _newest_first(store: SessionStore, project: str) -> list[str]:
    sessions = await store.list_sessions(project)
    return [each["session_id"] for each in sorted(sessions, key=lambda s: s["mtime"], reverse=True)]


async def _subagents(store: SessionStore, key: SessionKey) -> Conversation:
    subpaths: list[str] = []
    if hasattr(store, "list_subkeys"):  # optional, and the protocol's own version raises
        with suppress(NotImplementedError):
            subpaths = await store.list_subkeys(key)
    return {
        f"{key['session_id']}/{subpath}.jsonl": await _entries(store, {**key, "subpath": subpath})
        for subpath in subpaths
    }


async def _entries(store: SessionStore, key: SessionKey) -> list[Json]:
    return cast(list[Json], await store.load(key) or [])
