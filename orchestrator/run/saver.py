"""Saves a run's work on the host as checkpoints: files and conversation as of the same tool call.

When a call ends, one task looks at the files while the model thinks, and the next call waits for
that if it must. Another task stores the picture once the transcript has come as far.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import anyio

from orchestrator.agent.history import calls
from orchestrator.environment.boot import GRACE_SECONDS
from orchestrator.errors import LimitError, OrchestratorError, SandboxError
from orchestrator.guard.files.tree import decode
from orchestrator.guard.gate.protocol import Json
from orchestrator.records.run import Run
from orchestrator.run.conversations import Conversations
from orchestrator.run.plan import Plan
from orchestrator.store.saves import Checkpoint
from orchestrator.tasks import Signal, background
from orchestrator.text import some
from orchestrator.wire.guest import Guest
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.inbound.loading import Workspace, put
from orchestrator.workspace.outbound.picture import Picture

log = logging.getLogger(__name__)

_SAVE_SECONDS = GRACE_SECONDS - 60  # a container that answers slowly cannot put off its end
_FIRST_SAVE_SECONDS = 2  # there is nothing to resume before it, but it must not slow the start
_CALL_WAITS_SECONDS = 0.5  # after that it goes ahead, and the checkpoint is not exact
_TRANSCRIPT_SECONDS = 1  # the binary writes every tenth of a second, if it writes at all
_REST_SECONDS = 0.5  # between two stores, each of which flushes the disk
_SIDE_FILES_SECONDS = 5
# In these, even what the agent adds is not its own writing.
_FIND_INSTALLED = r"""
find . -name .git -prune -o -name node_modules -prune -print0 -o -name pyvenv.cfg -printf '%h\0'
"""


@dataclass(frozen=True)
class _Moment:
    number: int
    picture: Picture
    checkpoint: Checkpoint


class Saver:
    def __init__(
        self, plan: Plan, run: Run, guest: Guest, files: Workspace, conversations: Conversations
    ) -> None:
        self._run, self._guest, self._conversations = run, guest, conversations
        self._every = plan.config.workspace.save_every
        self._keeper = files.keeper(run.folder, lambda: run.trail.redactor)
        self._calls = calls.Calls()
        self._numbers = itertools.count(1)
        self._newest: _Moment | None = None
        self._stored = 0  # the number of the moment that is on disk
        self._storing = anyio.Lock()
        self._look_due = self._store_due = self._calls_wait = self._looks_are_slow = False
        self._changed = Signal()  # any of those, or the transcript
        self._complaint = ""

    @property
    def changes(self) -> Changes:
        """As of the last save."""
        return self._keeper.changes

    def note_change(self) -> None:
        """Something may have written."""
        self._look_due, self._calls_wait = True, not self._looks_are_slow
        self._changed.notify()

    def note_results(self, entries: list[Json], *, transcribed: bool) -> None:
        if self._calls.end(calls.results(entries), transcribed=transcribed):
            self.note_change()
        self._changed.notify()

    async def inherit(self, earlier_calls: Iterable[str]) -> None:
        """Save before a resumed conversation is recorded, so that it is never without its files."""
        self._calls.end(earlier_calls, transcribed=True)
        await self._store(await self._look(afresh=False), False)

    async def hold(self, *, for_good: bool) -> None:
        """What happens to the files from now on is not the agent's work, so it is not saved."""
        with _in_time():
            await self._keeper.hold(thorough=for_good)
        self.note_change()

    async def release(self) -> None:
        """Save changes again, but not those made since `hold`. An earlier agent's are put back."""
        with _in_time():
            finder = await self._guest.spawn_script(_FIND_INSTALLED)
            found = decode((await finder.communicate(limit=2**24)).stdout).split("\0")
            put_back = partial(put, self._guest, self._keeper.save.content)
            await self._keeper.release((path.removeprefix("./") for path in found), put_back)
        self.note_change()

    async def before_call(self, call: str) -> None:
        if not self._calls.begun:
            self.note_change()
        await self._wait(_CALL_WAITS_SECONDS, lambda: not self._calls_wait)
        self._calls.begin(call)

    async def follow(self, stop: Callable[[OrchestratorError], None]) -> None:
        """Make checkpoints until cancelled."""
        try:
            async with background(self._keep_looking):
                await self._keep_storing()
        except Exception as error:
            stop(SandboxError(f"No more checkpoints could be made: {error!r}"))

    async def save(self, *, last: bool = False) -> Changes:
        """Save now. If not all of it fits, what fits is saved and then the limit is raised."""
        moment = await self._save(afresh=True, last=last)
        if no_room := moment.picture.no_room:
            raise LimitError(
                f"Not all of the sandbox's changes fit. Left out: {some(no_room)}. The rest is "
                "saved. Put generated files in .gitignore or workspace.exclude, or raise the limit."
            )
        return self.changes

    async def save_or_warn(self) -> None:
        """The agent may yet undo what stands in the way, so only the last save must succeed."""
        try:
            await self._save(afresh=False, last=False)
        except OrchestratorError as error:
            self._complain(error)

    async def salvage(self) -> None:
        """Unless the last save was made, store what the host has seen, and say what is lost."""
        newest = self._newest
        if newest and (not self._stored or self._calls.transcribed(newest.checkpoint.calls)):
            await self._offer(newest)
        checkpoint = self._keeper.save.checkpoint
        if self._calls.begun and checkpoint:
            saved, made = len(checkpoint.calls), len(self._calls.ended) + len(self._calls.under_way)
            log.warning(
                "The work of %d of %d tool calls is saved. To go on: orchestrator resume %s PROMPT",
                *(saved, made, self._run.id),
            )
            self._run.trail.record("checkpoint.last", calls_saved=saved, calls_made=made)

    async def _save(self, *, afresh: bool, last: bool) -> _Moment:
        moment = await self._look(afresh=afresh, thorough=last)
        await self._store(moment, last)
        await self._keeper.tidy()
        await self._conversations.save_side_files()
        return moment

    async def _look(self, *, afresh: bool, thorough: bool = False) -> _Moment:
        ended, begun, idle = list(self._calls.ended), self._calls.begun, not self._calls.under_way
        with _in_time():
            picture = await self._keeper.look(afresh=afresh, thorough=thorough)
        checkpoint = Checkpoint(ended, exact=idle and begun == self._calls.begun)
        self._newest = _Moment(next(self._numbers), picture, checkpoint)
        return self._newest

    async def _store(self, moment: _Moment, last: bool) -> None:
        async with self._storing:
            if moment.number <= self._stored:
                return
            ended, exact = moment.checkpoint
            checkpoint = Checkpoint(ended, exact and self._calls.transcribed(ended))
            await self._conversations.secure()
            await self._keeper.keep(moment.picture, None if last else checkpoint)
            if not self._stored:  # from now on, a missing save is damage
                self._run.trail.record("workspace.saved")
            self._stored = moment.number

    async def _keep_looking(self) -> None:
        whole_at = time.monotonic() + min(self._every, _FIRST_SAVE_SECONDS)
        while True:
            await self._wait(whole_at - time.monotonic(), lambda: self._look_due)
            self._look_due = False
            began = time.monotonic()
            afresh = began >= whole_at or self._newest is None
            try:
                await self._look(afresh=afresh)
                self._store_due = True
            except OrchestratorError as error:
                self._complain(error)
            took = time.monotonic() - began
            whole_at = began + took + self._every if afresh else whole_at
            self._looks_are_slow = took > _CALL_WAITS_SECONDS and not afresh
            if self._looks_are_slow or not self._look_due:
                self._calls_wait = False
            self._changed.notify()
            if self._looks_are_slow:  # leave the sandbox at least half of its time
                await anyio.sleep(took)

    async def _keep_storing(self) -> None:
        side_files_at = -math.inf
        while True:
            await self._changed.until(lambda: self._store_due)
            self._store_due, moment = False, self._newest
            assert moment is not None
            transcribed = partial(self._calls.transcribed, moment.checkpoint.calls)
            await self._wait(_TRANSCRIPT_SECONDS, transcribed)
            began = time.monotonic()
            try:
                await self._offer(moment)
            except OrchestratorError as error:
                self._complain(error)
            rest = max(_REST_SECONDS, 3 * (time.monotonic() - began))  # a save lists every change
            if moment.checkpoint.calls and time.monotonic() > side_files_at:
                await self._conversations.save_side_files()
                side_files_at = time.monotonic() + _SIDE_FILES_SECONDS
            await anyio.sleep(rest)

    async def _offer(self, moment: _Moment) -> None:
        """In the middle of a call, as after its `git stash`, a look must not take work back."""
        save, (ended, exact) = self._keeper.save, moment.checkpoint
        midway = not exact and save.checkpoint is not None and save.checkpoint.calls == ended
        if not midway or save.changes.keys() <= moment.picture.changes.keys():
            await self._store(moment, False)

    async def _wait(self, seconds: float, condition: Callable[[], bool]) -> None:
        with anyio.move_on_after(seconds):
            await self._changed.until(condition)

    def _complain(self, error: OrchestratorError) -> None:
        if self._guest.alive and str(error) != self._complaint:
            self._complaint = str(error)
            log.warning("The changes so far could not be saved. %s", error)


@contextmanager
def _in_time() -> Iterator[None]:
    try:
        with anyio.fail_after(_SAVE_SECONDS):
            yield
    except TimeoutError:
        raise SandboxError(
            f"The sandbox did not hand over its changes within {_SAVE_SECONDS} s. "
            "The last save that finished is kept."
        ) from None
