"""A run's conversations: saves them as they go, and finds earlier ones to resume.

A principal finds only their own conversations.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import anyio

from orchestrator.agent.history import calls, transcripts
from orchestrator.agent.history.rewind import as_told, close_turn
from orchestrator.agent.history.side_files import SideFiles
from orchestrator.agent.history.transcripts import Conversation, Transcript
from orchestrator.agent.options.command import Command
from orchestrator.errors import ConfigError, LimitError, OrchestratorError
from orchestrator.guard.gate.protocol import Json, table, text
from orchestrator.records.audit import Source
from orchestrator.records.run import Run
from orchestrator.records.runs import RunRecord, RunStore
from orchestrator.run.plan import Plan, earlier_run
from orchestrator.run.resuming import Resumed, resume
from orchestrator.tasks import in_thread
from orchestrator.text import one_line, some
from orchestrator.wire.guest import Guest

log = logging.getLogger(__name__)

_SIDE_FILES_SECONDS = 30
_MAX_SESSIONS = 1000  # each is a row in the run store, and the container says when one starts

Found = tuple[RunRecord | None, str | None, Resumed]
"""The run that has a conversation's side files, the conversation's id, and the conversation."""


class Conversations:
    def __init__(self, plan: Plan, run: Run, guest: Guest, lineage: Sequence[str]) -> None:
        """`lineage` holds the runs whose files this one started from."""
        self._run, self._guest, self._lineage = run, guest, lineage
        self._config, self._workspace, self._parent = plan.config, plan.folder, plan.parent
        self._origin = plan.origin
        self._transcript = Transcript(run.folder, plan.config.limits.transcript)
        self._side_files = SideFiles(guest, run.folder, plan.config.limits)
        self._saving = anyio.Lock()
        self._warned = self._prompt_stored = False
        self._sessions: list[str] = []
        self._prompt: str | None = None

    @property
    def newest(self) -> str | None:
        return self._sessions[-1] if self._sessions else None

    def note_prompt(self, message: Json, source: Source = "host") -> None:
        content = table(message.get("message")).get("content")
        if isinstance(content, list):
            content = "\n".join(text(table(block).get("text")) for block in content)
        self._run.trail.record("agent.prompt", source=source, prompt=content)
        self._prompt = self._prompt or str(content)

    async def note(self, file: str, entries: list[Json]) -> None:
        await self._transcript.append(file, entries)
        session_id = file.removesuffix(".jsonl").partition("/")[0]
        # The binary writes bookkeeping first, and there is nothing to resume until it has spoken.
        spoke = any("message" in entry for entry in entries)
        if spoke and "/" not in file and session_id in self._sessions[:-1]:  # as after /resume
            self._sessions.remove(session_id)
        if spoke and session_id not in self._sessions:
            if len(self._sessions) == _MAX_SESSIONS:
                raise LimitError(f"A run may hold {_MAX_SESSIONS} conversations. Start another.")
            self._sessions.append(session_id)
            await in_thread(self._run.update, session_id=session_id, prompt=self._prompt)
            self._prompt_stored = self._prompt is not None
        elif self._sessions and self._prompt and not self._prompt_stored:  # it was resumed
            self._prompt_stored = True
            await in_thread(self._run.update, prompt=self._prompt)

    async def secure(self) -> None:
        """Make the transcript so far survive a power cut."""
        await in_thread(self._transcript.secure)

    async def save_side_files(self) -> None:
        """The work and the conversation are whole without them, so a failure only warns."""
        if not self._sessions:
            return
        try:
            async with self._saving:
                with anyio.fail_after(_SIDE_FILES_SECONDS):
                    await self._side_files.save()
        except (OrchestratorError, OSError) as error:
            if self._guest.alive and not self._warned:
                self._warned = True
                log.warning(
                    "Not all of the agent's file backups and long tool outputs were saved, "
                    "so a resumed run will lack some. %s",
                    str(error) or "The sandbox was too slow to hand them over.",
                )

    async def restore(
        self,
        command: Command,
        stored: tuple[str, Conversation] | None,
        inherit: Callable[[Iterable[str]], Awaitable[None]],
    ) -> tuple[str | None, str]:
        """Put the conversation to resume inside. Returns its id, and what the agent must be told.

        No id means a new conversation. `stored` is what the program's own session store holds,
        which goes before our records. `inherit` saves the files as of the given calls.
        """
        if self._sessions and (command.continues or command.resume in self._sessions):
            return command.resume or self._sessions[-1], ""  # it is inside already
        parent, self._parent = self._parent, None
        find = (
            partial(self._from_store, *stored) if stored else partial(self._find, command, parent)
        )
        record, session_id, resumed = await in_thread(find)
        conversation, briefing = resumed.conversation, "\n".join(resumed.for_agent)
        if resumed.undone:
            self._run.trail.record("conversation.rewound", calls_lost=resumed.undone)
        if session_id is None:
            return None, briefing
        await inherit(_results(conversation))
        if record and (damaged := await self._side_files.restore(record.folder)):
            log.warning("Damaged in run %s, and so left out: %s.", record.id, some(damaged))
        for path, data in transcripts.files_inside(conversation).items():
            await self._guest.write_file(path, data)
        for file, entries in conversation.items():  # so that this run stands without that one
            await self.note(file, entries)
        return session_id, briefing

    def _find(self, command: Command, parent: RunRecord | None) -> Found:
        record = None
        if parent and command.resume is None:
            record = self._last_to_speak(parent)
        elif command.resume is not None or (command.continues and not command.mirrors):
            record = earlier_run(self._config, self._run.principal, command, self._origin)
        if record is None:
            if command.resume is None:
                return None, None, Resumed({})
            raise ConfigError(
                f"There is no conversation {one_line(command.resume, 60)!r} to resume among the "
                f"runs of {self._run.principal.user}. `orchestrator runs` lists the runs."
            )
        session_id = command.resume or record.session_id
        conversation = transcripts.read(record.folder, session_id) if session_id else {}
        resumed = self._resume(record, conversation, ())
        if resumed.cut_off:
            resumed.conversation = {f: close_turn(each) for f, each in resumed.conversation.items()}
        return record, session_id, resumed

    def _from_store(self, session_id: str, conversation: Conversation) -> Found:
        """The program's store is only added to, so it also has calls that were once taken back."""
        record = RunStore(self._config.records).latest(self._run.principal, session_id=session_id)
        main = f"{session_id}.jsonl"
        if record:
            ours = transcripts.read(record.folder, session_id)
            foreign = set(_results(conversation)) - set(_results(ours))
            last = list(calls.results(conversation.get(main, [])))[-1:]
            if foreign.isdisjoint(last):  # else it has gone on since, on another host
                return None, session_id, self._resume(record, as_told(conversation, ours), foreign)
        return None, session_id, Resumed(conversation)

    def _resume(
        self, record: RunRecord, conversation: Conversation, foreign: Collection[str]
    ) -> Resumed:
        came, folder = record.id in self._lineage, self._workspace
        return resume(record, conversation, instead=folder, files_came=came, foreign=foreign)

    def _last_to_speak(self, parent: RunRecord) -> RunRecord:
        """A resumed run may have ended before its agent started, as when its set-up fails."""
        record, runs = parent, RunStore(self._config.records)
        with suppress(ConfigError):  # the earlier run has been removed
            while record.session_id is None and record.parent:
                record = runs.find(record.parent)
        return record if record.session_id else parent


def _results(conversation: Conversation) -> Iterator[str]:
    return (call for entries in conversation.values() for call in calls.results(entries))
