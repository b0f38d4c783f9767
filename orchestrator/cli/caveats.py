"""What to tell someone who asks for a run's changes, where they are not what one would assume."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import Status
from orchestrator.records.lookup import RunLookup, RunRecord
from orchestrator.records.wording import count
from orchestrator.store.saves import Save
from orchestrator.text import one_line, some
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.checkout.repository import Repository
from orchestrator.workspace.delivery import attributes

_RECENT = 50


def is_whole(record: RunRecord) -> bool:
    """Whether the run has ended and its last save was recorded, so nothing can be missing."""
    return record.status in (Status.DONE, Status.CHECK_FAILED)


def of_ending(record: RunRecord) -> Iterator[str]:
    if record.status is Status.RUNNING:
        yield f"Run {record.id} is still running."
    elif record.status is not Status.DONE:
        how, error = record.status.replace("_", " "), one_line(record.error or "", 300)
        yield f"Run {record.id} did not end well ({how}). {error}".strip()
    save = Save.read(record.folder)
    if not is_whole(record):
        if save and save.changes:
            done = save.checkpoint and count(save.checkpoint.calls, "tool call")
            when = f"its last save, after {done}" if done else "its last save"
            yield f"These are the changes at {when}, so the work may be unfinished."
        else:
            yield "It has saved no changes" + (" yet." if record.status is Status.RUNNING else ".")
    if save and save.left_out:
        yield f"Not saved, and so not among the changes: {some(save.left_out)}."


def of_last(record: RunRecord, changes: Changes, store: RunLookup) -> Iterator[str]:
    """Any command or project may have made the newest run."""
    elsewhere = record.workspace and (
        record.remote or not _overlap(Path(record.workspace), Path.cwd())
    )
    if record.session_id is None:
        yield f"The last run is {record.id}, in which no agent has worked."
    if elsewhere:
        yield f"The workspace of the last run, {record.id}, is {record.workspace}."
    if record.session_id is None or not changes.files:
        for earlier in store.list(user=record.principal.user, limit=_RECENT):
            waiting = earlier.session_id and earlier.changed_files and earlier.folder.is_dir()
            if waiting and earlier.id != record.id:
                if not Changes.load(earlier.folder).applied:
                    yield (
                        f"The last agent to change files was in run {earlier.id}: "
                        f"orchestrator diff {earlier.id}, then orchestrator apply {earlier.id}"
                    )
                return


def of_patch(record: RunRecord, paths: list[str], include_held: bool) -> Iterator[str]:
    """Git takes a patch's paths from the top of the repository, and its lines as stored ones."""
    folder = Path(record.workspace or "")
    if record.remote or not (paths and record.workspace):
        return
    if not (repository := Repository.around(folder)):
        return
    way = repository.way_to(folder)
    rewritten = attributes.rewritten(repository, [way + path for path in paths])
    run = record.id + " --include-held" * include_held
    if rewritten:
        yield (
            f"Git converts {some(rewritten)} when it reads or writes, so `git apply` could fail "
            f"or garble it. Use: orchestrator apply {run}"
        )
    elif way:
        command = ["git", "-C", str(repository.top), "apply", f"--directory={way.rstrip('/')}"]
        yield (
            "The workspace is a subfolder, so a plain `git apply` skips these paths. "
            f"Use: orchestrator diff {run} | {shlex.join(command)}"
        )


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)
