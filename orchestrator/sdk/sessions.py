"""The SDK's functions for past conversations, on the run store and not on `~/.claude`.

A transcript is a sandbox's claim, so it is never put where the host's own Claude Code would find
it and carry on. Each function also takes `config` and `principal`, and finds only the
conversations of that principal: by default, whoever is logged in.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast

import anyio
import claude_agent_sdk as stock
from claude_agent_sdk import (
    ForkSessionResult,
    SDKSessionInfo,
    SessionKey,
    SessionListSubkeysKey,
    SessionMessage,
    SessionStore,
    SessionStoreEntry,
)

from orchestrator.agent import sdk
from orchestrator.agent.history import side_files, transcripts
from orchestrator.agent.history.transcripts import Conversation
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.guard.gate.protocol import Json
from orchestrator.principal import Principal
from orchestrator.records.audit import has_writer
from orchestrator.records.sessions import SessionCopy, SessionIndex
from orchestrator.tasks import in_thread

__all__ = [
    "delete_session",
    "fork_session",
    "get_session_info",
    "get_session_messages",
    "get_subagent_messages",
    "import_session_to_store",
    "list_sessions",
    "list_subagents",
    "rename_session",
    "tag_session",
]

log = logging.getLogger(__name__)

T = TypeVar("T")


class Whose(TypedDict, total=False):
    config: SandboxConfig | None
    principal: Principal | None


def list_sessions(
    directory: str | None = None,
    limit: int | None = None,
    offset: int = 0,
    include_worktrees: bool = True,
    **whose: Unpack[Whose],
) -> list[SDKSessionInfo]:
    """The conversations of runs whose workspace was `directory`, or of all. Newest first."""
    index = _index(**whose)
    infos = _summaries(index, _within(directory, index.copies(), include_worktrees))
    start = max(offset, 0)
    return list(itertools.islice(infos, start, start + limit if limit and limit > 0 else None))


def get_session_info(
    session_id: str, directory: str | None = None, **whose: Unpack[Whose]
) -> SDKSessionInfo | None:
    """What `list_sessions` says of one conversation."""
    index = _index(**whose)
    return next(_summaries(index, _within(directory, index.copies(session_id))), None)


def get_session_messages(
    session_id: str,
    directory: str | None = None,
    limit: int | None = None,
    offset: int = 0,
    **whose: Unpack[Whose],
) -> list[SessionMessage]:
    """A conversation's messages, oldest first."""
    store = _find(session_id, directory, whose).store
    return _now(stock.get_session_messages_from_store(store, session_id, None, limit, offset))


def list_subagents(
    session_id: str, directory: str | None = None, **whose: Unpack[Whose]
) -> list[str]:
    """The ids of a conversation's subagents."""
    store = _find(session_id, directory, whose).store
    return _now(stock.list_subagents_from_store(store, session_id))


def get_subagent_messages(
    session_id: str,
    agent_id: str,
    directory: str | None = None,
    limit: int | None = None,
    offset: int = 0,
    **whose: Unpack[Whose],
) -> list[SessionMessage]:
    """A subagent's messages, oldest first."""
    asked = _find(session_id, directory, whose).store, session_id, agent_id
    return _now(stock.get_subagent_messages_from_store(*asked, None, limit, offset))


def rename_session(
    session_id: str, title: str, directory: str | None = None, **whose: Unpack[Whose]
) -> None:
    """Give a conversation a title."""
    store = _require(session_id, directory, whose).store
    _now(stock.rename_session_via_store(store, session_id, title))


def tag_session(
    session_id: str, tag: str | None, directory: str | None = None, **whose: Unpack[Whose]
) -> None:
    """Set a conversation's tag, or with None clear it."""
    store = _require(session_id, directory, whose).store
    _now(stock.tag_session_via_store(store, session_id, tag))


def fork_session(
    session_id: str,
    directory: str | None = None,
    up_to_message_id: str | None = None,
    title: str | None = None,
    **whose: Unpack[Whose],
) -> ForkSessionResult:
    """Copy a conversation under a new id. Resuming that brings the same run's files."""
    store = _require(session_id, directory, whose).store
    return _now(stock.fork_session_via_store(store, session_id, None, up_to_message_id, title))


def delete_session(session_id: str, directory: str | None = None, **whose: Unpack[Whose]) -> None:
    """Delete every run's copy of a conversation. Their changes and audit trails stay."""
    index = _require(session_id, directory, whose).index
    folders = [copy.folder() for copy in index.copies(session_id)]
    if live := next(filter(has_writer, folders), None):
        raise ConfigError(f"Run {live.name} is still using that conversation. End it first.")
    for folder in {copy.run_folder for copy in index.copies()}:  # they go along with any resume
        side_files.remove(folder, session_id)
    for folder in reversed(folders):  # the newest last, or an older copy might take its place
        transcripts.remove(folder, session_id)
        index.remove(folder.name, session_id)


async def import_session_to_store(
    session_id: str,
    store: SessionStore,
    *,
    directory: str | None = None,
    include_subagents: bool = True,
    batch_size: int = 500,
    **whose: Unpack[Whose],
) -> None:
    """Copy a conversation into a `session_store`, under the keys that a run would have used."""
    found = await in_thread(_require, session_id, directory, whose)
    size = batch_size if batch_size > 0 else 500
    for file, entries in found.files.items():
        key = SessionKey(project_key=found.project_key, session_id=session_id)
        if subpath := _subpath(file):
            key["subpath"] = subpath
        if include_subagents or not subpath:
            for start in range(0, len(entries), size):
                await store.append(key, cast(Any, entries[start : start + size]))


class _Stored:
    """One conversation as a session store, which is the form that the SDK can read and edit."""

    def __init__(self, index: SessionIndex, copy: SessionCopy | None, files: Conversation) -> None:
        self.store = cast(SessionStore, self)  # the protocol's other methods are optional
        self.index = index
        self.copy = copy
        self.files = files
        self.project_key = stock.project_key_for_directory((copy and copy.workspace) or None)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        name = "/".join(filter(None, [key["session_id"], key.get("subpath")]))
        return cast(list[SessionStoreEntry] | None, self.files.get(f"{name}.jsonl"))

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        return sorted(filter(None, map(_subpath, self.files)))

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        assert self.copy is not None
        folder, session_id = self.copy.run_folder, key["session_id"]
        transcripts.add(folder, f"{session_id}.jsonl", cast(list[Json], entries))
        if session_id != self.copy.session_id:  # a fork
            self.index.add(folder.name, session_id)


def _index(config: SandboxConfig | None = None, principal: Principal | None = None) -> SessionIndex:
    return SessionIndex((config or SandboxConfig.load()).records, principal or Principal.local())


def _find(session_id: str, directory: str | None, whose: Whose) -> _Stored:
    index = _index(**whose)
    copy = next(_within(directory, index.copies(session_id)), None)
    return _Stored(index, copy, transcripts.read(copy.folder(), session_id) if copy else {})


def _summaries(index: SessionIndex, copies: Iterable[SessionCopy]) -> Iterator[SDKSessionInfo]:
    """Of each conversation's newest copy, newest first. A run's transcript is read once."""
    by_run, seen = defaultdict[Path, list[SessionCopy]](list), set[str]()
    for copy in copies:
        if copy.session_id not in seen:
            seen.add(copy.session_id)
            by_run[copy.run_folder].append(copy)
    for folder in sorted(by_run, key=_last_modified, reverse=True):
        try:
            ends = transcripts.ends(by_run[folder][0].folder())
            yield from filter(
                None, [_summary(index, h, ends[h.session_id]) for h in by_run[folder]]
            )
        except (OrchestratorError, OSError) as error:
            log.warning("The conversations of run %s are left out. %s", folder.name, error)


def _summary(
    index: SessionIndex, copy: SessionCopy, ends: transcripts.Ends
) -> SDKSessionInfo | None:
    stored = _Stored(index, copy, transcripts.parse(copy.run_folder, [*ends.head, *ends.tail]))
    info = _now(stock.get_session_info_from_store(stored.store, copy.session_id))
    modified = _last_modified(copy.run_folder)
    # Programs resume in `cwd`, so the container must not get to choose it.
    return info and replace(
        info, cwd=copy.workspace or None, last_modified=modified, file_size=ends.size
    )


def _require(session_id: str, directory: str | None, whose: Whose) -> _Stored:
    """Raises what the SDK's own functions raise."""
    if not transcripts.SESSION_ID.fullmatch(session_id.lower()):
        raise ValueError(f"{session_id!r} is not a session id.")
    found = _find(session_id, directory, whose)
    if not found.files:
        raise FileNotFoundError(f"None of your sandboxed runs holds the session {session_id}.")
    return found


def _within(
    directory: str | None, copies: list[SessionCopy], worktrees: bool = True
) -> Iterator[SessionCopy]:
    """As in the SDK, a conversation with no `cwd` belongs to the current folder."""
    if not directory:
        return iter(copies)
    folders = [directory, *(sdk.worktrees(directory) if worktrees else ())]
    wanted = {Path(folder).resolve() for folder in folders}
    return (copy for copy in copies if Path(copy.workspace).absolute() in wanted)


def _last_modified(run_folder: Path) -> int:
    with suppress(FileNotFoundError):  # the run is being removed
        return (run_folder / transcripts.FILE).stat().st_mtime_ns // 10**6
    return 0


def _subpath(file: str) -> str:
    return file.removesuffix(".jsonl").partition("/")[2]


def _now(work: Coroutine[Any, Any, T]) -> T:
    """These functions block, like the SDK's, and may be called inside a running loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(anyio.run, lambda: work).result()
