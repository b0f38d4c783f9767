"""Squares an earlier conversation with the files that a new sandbox really has.

The agent must not believe in work that is gone. What can be taken out of the conversation is, and
the rest is told to the agent with its next prompt, and to the user at once.
"""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.agent.history import calls, rewind
from orchestrator.agent.history.transcripts import Conversation
from orchestrator.errors import Status
from orchestrator.records.runs import RunRecord
from orchestrator.records.wording import call_in_words, count
from orchestrator.store.saves import Checkpoint, Save
from orchestrator.text import one_line, some
from orchestrator.workspace.delivery.applied import not_applied
from orchestrator.workspace.delivery.sealed import checked_save

log = logging.getLogger(__name__)

_NO_LAST_SAVE = (Status.RUNNING, Status.CRASHED, Status.SANDBOX_FAILED, Status.OUT_OF_MEMORY)
_CALLS_NAMED = 20
_NOT_EXACT = (
    "Other work was going on at the checkpoint, so the files may hold some of what came next, and "
    "that may have undone earlier work."
)
_NEW_SANDBOX = (
    "This conversation goes on in a new sandbox. These did not come along: files that git ignores, "
    "such as installed dependencies and build output; commits, branches and stashes, but for what "
    "was checked out, which is now plain edits; files outside the working folder; and running "
    "processes, whose work may be unfinished."
)


@dataclass
class Resumed:
    conversation: Conversation
    cut_off: bool = False
    """Whether it goes on from a checkpoint, and not from where its run ended."""
    undone: int = 0
    """How many tool calls were taken back."""
    for_agent: list[str] = field(default_factory=list)

    def tell_both(self, text: str) -> None:
        self.for_agent.append(text)
        log.warning("%s", text)


def resume(
    run: RunRecord,
    conversation: Conversation,
    *,
    instead: Path | None,
    files_came: bool,
    foreign: Collection[str],
) -> Resumed:
    """`run` last held the conversation, but for the calls in `foreign`. Blocks.

    Without `files_came`, the sandbox has the user's folder `instead`, or nothing.
    """
    if (save := Save.read(run.folder)) is None:  # it never saved, or else this raises
        save = replace(checked_save(run.folder), checkpoint=Checkpoint([], exact=True))
    resumed = Resumed(conversation, cut_off=save.checkpoint is not None)
    if save.checkpoint:
        _rewind(resumed, run, {*save.checkpoint.calls, *foreign}, save.checkpoint.exact)
        if not save.checkpoint.exact:
            resumed.tell_both(_NOT_EXACT)
    elif save.version == 1 and run.status in _NO_LAST_SAVE:  # it does not say when it was made
        resumed.tell_both(f"Run {run.id} ended badly, so the files may lack its latest work.")
    if run.prompt and not conversation and run.status is not Status.DONE:
        log.warning("Run %s saved no conversation, so its prompt is given again.", run.id)
        resumed.for_agent.append(f"An earlier try was cut off at its start. Its task: {run.prompt}")
    if not files_came and (missing := not_applied(save, instead)):
        resumed.tell_both(
            f"These changes of run {run.id} are not in this workspace: {some(missing)}."
        )
    if save.left_out:
        resumed.tell_both(f"Run {run.id} could not save these: {some(save.left_out)}.")
    if any(any(calls.results(entries)) for entries in resumed.conversation.values()):
        resumed.for_agent.append(_NEW_SANDBOX)
        log.info("The sandbox is new: ignored files, git history and processes stay behind.")
    return resumed


def _rewind(resumed: Resumed, run: RunRecord, saved: set[str], exact: bool) -> None:
    rewound = rewind.rewind(resumed.conversation, saved)
    resumed.conversation, resumed.undone = rewound.conversation, len(rewound.undone)
    kept, lost = count(rewound.kept, "tool call"), count(rewound.undone, "later call")
    log.warning("Run %s was cut off, and goes on from its checkpoint after %s.", run.id, kept)
    if not rewound.undone:
        return
    uses = [(str(use.get("name")), use.get("input")) for use in rewound.undone[:_CALLS_NAMED]]
    named = [one_line(f"{tool} {call_in_words(tool, input)}", 200) for tool, input in uses]
    log.warning(
        "Lost: %s work of %s, starting with %s", "the" if exact else "some or all", lost, named[0]
    )
    resumed.for_agent.append(
        "The earlier sandbox was lost, and the files and this conversation have gone back to a "
        f"checkpoint. After it you had made or begun {lost}: {json.dumps(named)}. Their work on "
        f"files is {'gone' if exact else 'gone in whole or in part, so look before you redo it'}. "
        "What they did outside the sandbox, as through host tools, still stands."
    )
